//! `doctor --log` on what gpuwrap itself and its jobs print. The table's own examples are unit tests.

use std::io::Write;
use std::process::Stdio;

use crate::mps::{await_nothing_left, install_control};
use crate::rig::{Rig, cards};

/// The names of the failures that `doctor` finds in the output of a shell's script.
fn findings(rig: &Rig, script: &str) -> Vec<String> {
    rig.shell(&format!("({script}) > job.log 2>&1"));
    let report = rig.json("doctor --log job.log");
    let checks = report["checks"].as_array().unwrap().iter();
    let noted = checks.filter(|check| check["status"] != "ok" || !check["unexplained"].is_null());
    noted.map(|check| check["name"].as_str().unwrap().into()).collect()
}

#[test]
fn the_launchs_own_notice_says_why_a_job_ran_out_of_memory() {
    let rig = Rig::for_ranks(cards(1));
    install_control(&rig);
    let capped = "gpuwrap --mps --share --mem 1G -- victim --alloc 4096";
    assert_eq!(findings(&rig, capped), ["memory-cap"]);
    await_nothing_left(&rig);

    let too_large = "victim --alloc 999999";
    assert_eq!(findings(&rig, &format!("gpuwrap --share --mem 1G -- {too_large}")), ["memory-budget"]);
    let after_a_share = format!("gpuwrap --share --mem 1G true; gpuwrap -- {too_large}");
    assert_eq!(findings(&rig, &after_a_share), ["out-of-memory"]);
}

#[test]
fn every_form_of_the_notice_shows_that_a_job_ran_under_gpuwrap() {
    let rig = Rig::new(cards(2));
    for launch in ["env", "gpuwrap", "gpuwrap -n 2", "gpuwrap -n 0"] {
        rig.shell(&format!("{launch} echo No CUDA GPUs are available > job.log 2>&1"));
        let fix = rig.json("doctor --log job.log")["checks"][0]["fix"].as_str().unwrap().to_string();
        assert_eq!(fix.contains("gpuwrap -- COMMAND"), launch == "env", "{launch}: {fix}");
    }
}

#[test]
fn gpuwraps_own_messages_are_not_taken_for_a_jobs_failure() {
    let rig = Rig::new(cards(2));
    let _holder = rig.hold("-d 0", "0");
    for options in ["--share --mem 1G", "-n 2 --no-wait", "-n 2 --timeout 0.1s", "-n 9", "-v"] {
        assert_eq!(findings(&rig, &format!("gpuwrap {options} true")), [""; 0], "{options}");
    }
}

fn peak_memory_in_kib(pid: u32) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let figure = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    figure.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn memory_does_not_grow_with_an_endless_line_of_noise_and_unknown_errors() {
    let rig = Rig::new(cards(1));
    let mut doctor =
        rig.gpuwrap("doctor --log -").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let (mut log, mut random) = (doctor.stdin.take().unwrap(), fastrand::Rng::with_seed(1));
    let mut peak_after_writing = |kib: usize| {
        for _ in 0..kib / 16 {
            let noise: Vec<_> = (0..16 << 10).map(|_| random.u8(b'\r' + 1..)).collect();
            write!(log, " the GPU failed on file {} ", random.u64(..)).unwrap();
            log.write_all(&noise).unwrap();
        }
        peak_memory_in_kib(doctor.id())
    };
    let (early, late) = (peak_after_writing(1024), peak_after_writing(8192));
    drop(log);
    assert!(doctor.wait().unwrap().success());
    // The kernel counts pages lazily, so even a peak may seem to fall.
    assert!(late < early + 4096, "it grew from {early} to {late} KiB");
}
