use gpusim::{Machine, PeerFault};

use crate::rig::{Holder, Rig, context, handle, inside, outcome};

#[test]
fn nine_gpus_peer_and_ten_do_not() {
    let run = |machine| outcome(&mut Rig::new(&machine).victim()).map(drop);
    assert_eq!(run(Machine::k80(9)), Ok(()));
    assert_eq!(run(Machine::k80(10)), Err(711));
    assert_eq!(run(Machine::nvswitch(16)), Ok(()));
}

#[test]
fn processes_share_the_slots() {
    let rig = Rig::new(&Machine::k80(10));
    let holder = Holder::start(rig.victim().env("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7,8"));
    assert!(rig.masked("0,1").is_ok());
    assert_eq!(rig.masked("9,0"), Err(711));
    drop(holder);
    assert!(rig.masked("9,0").is_ok());
}

#[test]
fn an_advertised_pair_can_refuse() {
    let mut machine = Machine::k80(3);
    machine.pair(0, 2).fault = Some(PeerFault::Refuse);
    let rig = Rig::new(&machine);
    assert!(rig.masked("0,1").is_ok());
    assert_eq!(rig.masked("2,0"), Err(217));
}

#[test]
fn a_bad_pair_corrupts_only_direct_copies() {
    const SIZE: usize = 100_000;
    let mut machine = Machine::k80(2);
    machine.pair(0, 1).fault = Some(PeerFault::Corrupt);
    inside(&machine, |_| {
        let [(a, from), (b, to)] = [0, 1].map(|ordinal| {
            let (context, mut address) = (context(ordinal), 0);
            assert_eq!(call!(cuMemAlloc_v2(&mut address => *mut u64, 8 << 30 => usize)), 0);
            (context, address + 77)
        });
        let sent: Vec<u8> = (0..SIZE).map(|at| (at % 251) as u8).collect();
        let arrives = || {
            let mut got = vec![0; SIZE];
            let codes = [
                call!(cuMemcpyHtoD_v2(from => u64, sent.as_ptr() => *const u8, SIZE => usize)),
                call!(cuMemcpyPeer(to => u64, b => usize, from => u64, a => usize, SIZE => usize)),
                call!(cuMemcpyDtoH_v2(got.as_mut_ptr() => *mut u8, to => u64, SIZE => usize)),
            ];
            assert_eq!(codes, [0; 3]);
            got == sent
        };
        assert!(arrives());
        let enable = |peer| call!(cuCtxEnablePeerAccess(peer => usize, 0 => u32));
        assert_eq!([b, a, a].map(enable), [217, 0, 704]);
        assert!(!arrives());
    });
}

#[test]
fn nvlinks_lead_to_the_partner() {
    inside(&Machine::nvlink_pairs(4), |_| {
        let [gpu, partner] = [2, 3].map(|index| handle(index).expect("a GPU"));
        let (mut remote, mut own) = ([0; 17], [1; 17]);
        let mut follow = |link| {
            call!(nvmlDeviceGetNvLinkRemotePciInfo_v2(
                gpu => usize, link => u32, &mut remote => *mut [u32; 17]))
        };
        assert_eq!([3, 4, 99].map(&mut follow), [0, 3, 2]);
        call!(nvmlDeviceGetPciInfo_v3(partner => usize, &mut own => *mut [u32; 17]));
        assert_eq!(remote, own);
    });
}
