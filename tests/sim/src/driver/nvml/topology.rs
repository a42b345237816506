//! Links to other GPUs and to CPUs.

use std::ffi::c_ulong;
use std::iter::repeat_n;
use std::slice;

use super::identity::PciInfo;
use super::{Handle, INVALID_ARGUMENT, NOT_SUPPORTED, on_gpu, put};
use crate::driver::call::Call;
use crate::driver::device::Device;
use crate::driver::{Out, Reply};
use crate::machine::{Level, P2p};

const MAX_NVLINKS: u32 = 18;
const SWITCH_BUS: u32 = 0xf0;

/// The far end of an NVLink.
#[derive(Clone, Copy)]
enum Remote {
    Gpu { bus: u32 },
    Switch,
}

fn remote(call: &Call, device: Device, link: u32) -> Reply<Remote> {
    if link >= MAX_NVLINKS {
        return Err(INVALID_ARGUMENT);
    }
    let others = Device::whole(&call.machine).filter(|other| other.id != device.id);
    let direct = others.flat_map(|other| {
        let count = call.machine.between(device.id.gpu, other.id.gpu).nvlinks;
        let bus = other.gpu.pci_bus.unwrap_or_default();
        repeat_n(Remote::Gpu { bus }, count as usize)
    });
    let switched = repeat_n(Remote::Switch, device.gpu.nvswitch_links as usize);
    switched.chain(direct).nth(link as usize).ok_or(NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTopologyCommonAncestor(a: Handle, b: Handle, out: Out<u32>) -> u32 {
    on_gpu("nvmlDeviceGetTopologyCommonAncestor", a, |call, a| {
        let (a, b) = (a.id.gpu, b.device(call)?.id.gpu);
        let level = if a == b { Level::Board } else { call.machine.between(a, b).level };
        put(out, level as u32)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetP2PStatus(a: Handle, b: Handle, capability: u32, out: Out<u32>) -> u32 {
    const NVLINK: u32 = 2;
    const ATOMICS: u32 = 3;
    const PCI: u32 = 4;
    on_gpu("nvmlDeviceGetP2PStatus", a, |call, a| {
        let (a, b) = (a.id.gpu, b.device(call)?.id.gpu);
        let link = call.machine.between(a, b);
        let nvlink = link.nvlinks > 0 || call.machine.switched(a, b);
        let status = match capability {
            _ if capability > PCI => return Err(INVALID_ARGUMENT),
            _ if a == b => P2p::Ok,
            NVLINK | ATOMICS if !nvlink => P2p::Unsupported,
            _ => link.p2p,
        };
        put(out, status as u32)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkState(handle: Handle, link: u32, out: Out<u32>) -> u32 {
    on_gpu("nvmlDeviceGetNvLinkState", handle, |call, device| {
        remote(call, device, link)?;
        put(out, 1)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkRemotePciInfo_v2(handle: Handle, link: u32, out: Out<PciInfo>) -> u32 {
    on_gpu("nvmlDeviceGetNvLinkRemotePciInfo_v2", handle, |call, device| {
        let bus = match remote(call, device, link)? {
            Remote::Gpu { bus } => bus,
            Remote::Switch => SWITCH_BUS + link % 4,
        };
        put(out, PciInfo::on_bus(bus))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkRemoteDeviceType(handle: Handle, link: u32, out: Out<u32>) -> u32 {
    on_gpu("nvmlDeviceGetNvLinkRemoteDeviceType", handle, |call, device| match remote(call, device, link)? {
        Remote::Gpu { .. } => put(out, 0),
        Remote::Switch => put(out, 2),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetCpuAffinity(handle: Handle, words: u32, set: *mut c_ulong) -> u32 {
    const BITS: usize = c_ulong::BITS as usize;
    on_gpu("nvmlDeviceGetCpuAffinity", handle, |_, device| {
        if words == 0 || set.is_null() {
            return Err(INVALID_ARGUMENT);
        }
        let mut cpus = device.gpu.cpus.clone();
        if cpus.is_empty() {
            // SAFETY: it takes no pointer.
            let count = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) };
            cpus.extend(0..count.max(1) as usize);
        }
        // SAFETY: the caller gives the array's true length.
        let set = unsafe {
            set.write_bytes(0, words as usize);
            slice::from_raw_parts_mut(set, words as usize)
        };
        for cpu in cpus {
            if let Some(word) = set.get_mut(cpu / BITS) {
                *word |= 1 << (cpu % BITS);
            }
        }
        Ok(())
    })
}
