//! Peer access and copies between devices.

use std::collections::BTreeSet;

use super::context::Context;
use super::errors::{
    INVALID_VALUE, PEER_ACCESS_ALREADY_ENABLED, PEER_ACCESS_NOT_ENABLED, PEER_ACCESS_UNSUPPORTED,
    TOO_MANY_PEERS,
};
use super::store::STORE;
use super::{ACCOUNT, device, put, started, update};
use crate::driver::call::{Call, hang};
use crate::driver::device::Device;
use crate::driver::{Out, Reply, broken, ledger, lock};
use crate::machine::{P2p, PeerFault};

const PEER_SLOTS: usize = 8;

fn advertised(call: &Call, a: Device, b: Device) -> bool {
    a.id != b.id
        && a.instance.or(b.instance).is_none()
        && call.machine.between(a.id.gpu, b.id.gpu).p2p == P2p::Ok
}

/// A pair takes one slot at each end, shared by both directions and by every process.
fn check_slots(call: &Call, [a, b]: [usize; 2]) -> Reply {
    if call.machine.switched(a, b) {
        return Ok(());
    }
    let records = ledger::read(call).map_err(broken)?;
    for (gpu, new) in [(a, b), (b, a)] {
        let pairs = records.iter().flat_map(|record| &record.peers);
        let peers: BTreeSet<usize> = pairs
            .filter(|pair| pair.contains(&gpu))
            .map(|&[from, to]| if from == gpu { to } else { from })
            .chain([new])
            .collect();
        if peers.len() > PEER_SLOTS {
            return Err(TOO_MANY_PEERS);
        }
    }
    Ok(())
}

fn enabled(a: usize, b: usize) -> bool {
    let account = lock(&ACCOUNT);
    let mut pairs = account.iter().flat_map(|account| &account.record.peers);
    pairs.any(|pair| *pair == [a, b] || *pair == [b, a])
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(out: Out<i32>, from: i32, to: i32) -> u32 {
    started("cuDeviceCanAccessPeer", |call| {
        put(out, advertised(call, device(call, from)?, device(call, to)?).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(peer: Context, flags: u32) -> u32 {
    started("cuCtxEnablePeerAccess", |call| {
        let (from, to) = (Context::current().device(call)?, peer.device(call)?);
        if flags != 0 {
            return Err(INVALID_VALUE);
        }
        let pair = [from.id.gpu, to.id.gpu];
        let fault = call.machine.between(from.id.gpu, to.id.gpu).fault;
        if !advertised(call, from, to) || fault == Some(PeerFault::Refuse) {
            return Err(PEER_ACCESS_UNSUPPORTED);
        }
        update(call, |record| {
            if record.peers.contains(&pair) {
                return Err(PEER_ACCESS_ALREADY_ENABLED);
            }
            check_slots(call, pair)?;
            record.peers.push(pair);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDisablePeerAccess(peer: Context) -> u32 {
    started("cuCtxDisablePeerAccess", |call| {
        let pair = [Context::current().device(call)?.id.gpu, peer.device(call)?.id.gpu];
        update(call, |record| {
            let position = record.peers.iter().position(|enabled| *enabled == pair);
            record.peers.remove(position.ok_or(PEER_ACCESS_NOT_ENABLED)?);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeer(
    to: u64,
    to_context: Context,
    from: u64,
    from_context: Context,
    length: usize,
) -> u32 {
    started("cuMemcpyPeer", |call| {
        let (a, b) = (from_context.device(call)?.id.gpu, to_context.device(call)?.id.gpu);
        let mut bytes = lock(&STORE).read(from, length)?;
        match call.machine.between(a, b).fault.filter(|_| enabled(a, b)) {
            Some(PeerFault::Hang) => hang(),
            // One byte only: a check must compare them all.
            Some(PeerFault::Corrupt) if length > 0 => bytes[length / 2] ^= 0xff,
            _ => {}
        }
        lock(&STORE).write(to, &bytes)
    })
}
