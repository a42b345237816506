//! What `--measure` sees of a job.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use gpusim::{Fault, Process};
use serde_json::json;

use super::*;
use crate::rig::cards;
use crate::rig::shared::eventually;

const LOADS: &str = "sampled nvmlDeviceGetUtilizationRates";

#[test]
fn a_job_gets_one_line_and_one_record() {
    let mut machine = cards(4);
    machine.gpus[3].utilization = 61;
    let rig = rig(machine);
    let outcome = rig.run("--measure -d 3 train 22400");
    let line = outcome.stderr.lines().last().unwrap();
    assert!(line.starts_with("gpuwrap: train took "), "{outcome:?}");
    assert!(line.ends_with("s on GPU 3, peaked at 22.4 GiB, and kept it 61% busy"), "{outcome:?}");
    assert_eq!(rig.run("--measure -q --name quiet -d 3 false").stderr, "");

    let history = rig.json("status --history");
    let record = &history["history"][0];
    assert_eq!((&record["name"], &record["devices"]), (&json!("train"), &json!([3])));
    assert_eq!((&record["peak_memory"], &record["busy"]), (&json!((22400 + CONTEXT) * MIB), &json!(61)));
    assert_eq!(each(&history["history"], "exit"), json!([0, 1]));
    assert!(rig.no_driver_child_is_left());
}

#[test]
fn the_record_has_the_lease_and_the_start_that_status_showed() {
    let rig = rig(cards(1));
    let job = rig.hold("--measure", "0");
    let lease = &rig.json("status")["leases"][0];
    assert_eq!(lease["pid"], job.pid());
    job.finish().ok();
    assert_eq!((&recorded(&rig, "lease")[0], &recorded(&rig, "started")[0]), (&lease["id"], &lease["since"]));
}

#[test]
fn the_peak_is_the_sum_of_the_jobs_processes_on_its_fullest_gpu() {
    let rig = rig(cards(2));
    let script = "CUDA_VISIBLE_DEVICES=1 train 3000 env CUDA_VISIBLE_DEVICES=0,1 train 1000; train 2000";
    start(&rig, "--measure -n 2", script).finish().ok();
    assert_eq!(recorded(&rig, "peak_memory"), json!([(4000 + 2 * CONTEXT) * MIB]));
}

#[test]
fn a_worker_that_has_left_its_parent_and_its_environment_still_counts() {
    let rig = rig(cards(1));
    let worker = "(env -u GPUWRAP_LEASE setsid victim --hold --alloc 700 <&3 &)";
    let mut job =
        start(&rig, "--measure --share --mem 5G", &format!("exec 3<&0; {worker} | head -n 1; sampled"));
    job.says("peaked at 1.2 GiB");
    assert_eq!(job.wait(), 0);
    // It has the lock, so the lease stands as it would without a parent.
    assert_eq!(each(&rig.json("status")["problems"], "kind"), json!(["orphaned"]));
    job.finish();
}

#[test]
fn a_sharing_job_is_given_only_its_own_memory_and_load() {
    let mut machine = cards(1);
    machine.gpus[0].utilization = 80;
    let rig = rig(machine);
    let _neighbour = rig.victim("--share --mem 20G", "--alloc 9000");
    rig.run(&format!("--measure --share --mem 5G train 1000 {LOADS}")).ok();
    assert_eq!(recorded(&rig, "peak_memory"), json!([(1000 + CONTEXT) * MIB]));
    // Its part is 0 until it has a context, and 40 from then on.
    assert!((10..=40).contains(&recorded(&rig, "busy")[0].as_u64().unwrap()));
}

#[test]
fn the_load_of_an_unlisted_neighbour_is_not_the_jobs() {
    let mut machine = cards(1);
    machine.gpus[0].utilization = 80;
    machine.gpus[0].processes.push(Process { hidden: true, ..Process::compute(9000) });
    let rig = rig(machine);
    rig.run(&format!("--measure --share --mem 5G train 1000 {LOADS}")).ok();
    assert!(recorded(&rig, "busy")[0].as_u64() <= Some(40));
}

#[test]
fn an_mps_client_counts_once_and_the_servers_load_is_not_called_its_own() {
    let mut machine = cards(1);
    machine.gpus[0].utilization = 80;
    let rig = rig(machine);
    let neighbour = rig.victim("--mps --share --mem 20G", "--mps");
    rig.run(&format!("--measure --mps --share --mem 5G train 1000 {LOADS}")).ok();
    assert_eq!(recorded(&rig, "peak_memory"), json!([(1000 + CONTEXT) * MIB]));
    assert_eq!(recorded(&rig, "busy"), json!([null]));
    neighbour.finish();
    crate::mps::await_nothing_left(&rig);
}

#[test]
fn where_processes_are_hidden_the_rise_stands_in_on_a_whole_gpu_only() {
    for hide in
        [|it: &mut Machine| it.hide_processes = true, |it: &mut Machine| it.hide_process_memory = true]
    {
        let mut machine = cards(1);
        machine.gpus[0].processes.push(Process { hidden: true, ..Process::compute(300) });
        hide(&mut machine);
        let rig = rig(machine);
        rig.run("--measure train 5000").ok();
        rig.run("--measure --share --mem 9G train 5000").says("its peak memory is unknown").ok();
        assert_eq!(recorded(&rig, "peak_memory"), json!([(5000 + CONTEXT) * MIB, null]));
    }
}

#[test]
fn what_cannot_be_seen_is_unknown_and_what_is_seen_to_be_nothing_is_0() {
    let mut rig = rig(cards(1));
    rig.run("--measure sampled").says("was not seen to hold memory, and kept it 0% busy").ok();
    rig.change(|machine| _ = machine.faults.insert("nvmlDeviceGetUtilizationRates".into(), Fault::Code(3)));
    rig.run("--measure train 100").says("its GPU utilisation is unknown").ok();
    rig.run("--measure -n 0 true").says("on no GPU").ok();
    assert_eq!(recorded(&rig, "peak_memory"), json!([0, (100 + CONTEXT) * MIB, null]));
    assert_eq!(recorded(&rig, "busy"), json!([0, null, null]));

    rig.run("--measure --machine dgx1 true").says("its peak memory is unknown").ok();
    assert_eq!(each(&rig.json("status --history --machine dgx1")["history"], "peak_memory"), json!([null]));
}

#[test]
fn a_mig_instance_is_measured_by_itself() {
    let mut machine = cards(1);
    machine.split(0, 2, 9984);
    let rig = rig(machine);
    let _other = rig.victim("", "--alloc 5000");
    rig.run("--measure train 1000").says("on GPU 0:1, peaked at 1.5 GiB").ok();
}

#[test]
fn a_job_that_has_held_memory_for_an_hour_without_work_is_a_problem() {
    let mut rig = rig(cards(2));
    let (_holds_nothing, _idler) = (rig.hold("--measure", "0"), rig.victim("--measure --name kernel", ""));
    eventually(|| !rig.files("idle.").is_empty());
    assert_eq!(rig.json("status")["problems"], json!([]));

    let mark = rig.path("state").join(rig.files("idle.").remove(0));
    File::open(&mark).unwrap().set_modified(SystemTime::now() - Duration::from_secs(3700)).unwrap();
    let problems = &rig.json("status")["problems"];
    assert_eq!(each(problems, "kind"), json!(["idle"]));
    let detail = problems[0]["detail"].as_str().unwrap();
    assert!(detail.ends_with("(kernel) holds memory, and has done no work on its GPUs for 1h1m"), "{detail}");

    rig.change(|machine| machine.gpus[1].utilization = 5);
    eventually(|| fs::metadata(&mark).is_err());
    assert_eq!((rig.files("idle.").len(), &rig.json("status")["problems"]), (0, &json!([])));
}

#[test]
fn a_sharing_job_that_fails_names_an_outside_process_and_never_a_neighbour() {
    for has_outsider in [false, true] {
        let mut rig = rig(cards(1));
        let script = "echo started; read line; train 1; exit 9";
        let mut job = start(&rig, "--measure --share --mem 1G", script);
        assert_eq!(job.line(), "started");
        let mut neighbour = start(&rig, "--share --mem 1G", "victim --hold");
        neighbour.line();
        if has_outsider {
            // Its pid is the test's own, so that it can be told from the job in any PID namespace.
            let outsider = Process { pid: std::process::id(), ..Process::compute(70_000) };
            rig.change(|machine| machine.gpus[0].processes.push(outsider));
        }
        job.tell("");
        let outcome = job.finish();
        let named = outcome.stderr.lines().last().unwrap().split_once("appeared on its GPU: pid ");
        let pid = named.map(|(_, rest)| rest.split(' ').next().unwrap().parse().unwrap());
        assert_eq!((outcome.status, pid), (9, has_outsider.then(std::process::id)), "{outcome:?}");
    }
}
