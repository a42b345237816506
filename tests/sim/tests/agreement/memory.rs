use std::fs;
use std::time::{Duration, Instant};

use gpusim::{ComputeMode, Process};

use crate::rig::{Holder, MIB, Rig, context, h200, handle, inside, outcome};

/// The reserve and the use by the v2 call, then the use by v1, in MiB.
fn usage() -> [u64; 3] {
    let gpu = handle(0).expect("a GPU");
    let (mut v1, mut v2) = ([0; 3], [40 | (2 << 24), 0, 0, 0, 0]);
    assert_eq!(call!(nvmlDeviceGetMemoryInfo(gpu => usize, &mut v1 => *mut [u64; 3])), 0);
    assert_eq!(call!(nvmlDeviceGetMemoryInfo_v2(gpu => usize, &mut v2 => *mut [u64; 5])), 0);
    [v2[2], v2[4], v1[2]].map(|bytes| bytes / MIB)
}

#[test]
fn the_reserve_is_616_mib_and_a_context_518() {
    inside(&h200(1), |_| {
        assert_eq!(usage(), [616, 0, 616]);
        context(0);
        assert_eq!(usage(), [616, 518, 616 + 518]);
        assert_eq!(call!(cuDevicePrimaryCtxRelease_v2(0 => i32)), 0);
        assert_eq!(usage(), [616, 0, 616]);
    });
}

#[test]
fn a_context_fails_in_519_mib_and_fits_in_539() {
    let mut machine = h200(1);
    machine.gpus[0].leave_free(519);
    assert_eq!(Rig::new(&machine).masked("0"), Err(2));
    machine.gpus[0].leave_free(539);
    assert!(Rig::new(&machine).masked("0").is_ok());
}

#[test]
fn processes_are_listed_unless_hidden() {
    let mut machine = h200(1);
    machine.gpus[0].processes = vec![Process::hidden(100), Process::graphics(10)];
    inside(&machine, |_| {
        context(0);
        assert_eq!(usage()[1], 628);
        let gpu = handle(0).expect("a GPU");
        let (mut count, mut info) = (0, [0; 6]);
        for code in [7, 0] {
            let reply = call!(nvmlDeviceGetComputeRunningProcesses_v3(
                gpu => usize, &mut count => *mut u32, (&raw mut info).cast() => *mut u32));
            assert_eq!((reply, count), (code, 1));
        }
        let [pid, bytes, ..]: [u64; 6] = info;
        assert_eq!((pid as u32, bytes), (std::process::id(), 518 * MIB));
    });
}

#[test]
fn sigkill_frees_memory() {
    let rig = Rig::new(&h200(1));
    let holder = Holder::start(rig.victim().arg("--fill"));
    assert_eq!(rig.masked("0"), Err(2));
    drop(holder);
    assert!(rig.masked("0").is_ok());
}

#[test]
fn only_a_killed_process_lingers() {
    let mut machine = h200(1);
    machine.teardown_ms = 3_600_000;
    let rig = Rig::new(&machine);
    assert!(outcome(rig.victim().arg("--fill")).is_ok());
    drop(Holder::start(rig.victim().arg("--fill")));
    assert_eq!(rig.masked("0"), Err(2));

    machine.teardown_ms = 50;
    machine.install(&rig.0);
    let deadline = Instant::now() + Duration::from_secs(30);
    while rig.masked("0").is_err() {
        assert!(Instant::now() < deadline);
    }
}

#[test]
fn one_of_many_gets_an_exclusive_gpu() {
    let mut machine = h200(1);
    machine.gpus[0].compute_mode = ComputeMode::Exclusive;
    let rig = Rig::new(&machine);
    let spawn = |_| Holder::spawn(rig.victim().stderr(std::process::Stdio::null()));
    let mut racers: Vec<_> = (0..8).map(spawn).collect();
    assert_eq!(racers.iter_mut().map(Holder::holds).filter(|won| *won).count(), 1);
    assert_eq!(rig.masked("0"), Err(46));
}

#[test]
fn state_does_not_grow() {
    let rig = Rig::new(&h200(1));
    for _ in 0..50 {
        drop(Holder::start(&mut rig.victim()));
    }
    assert_eq!(fs::read_dir(rig.0.join("ledger")).expect("a ledger").count(), 2);
}
