//! `gpuwrap status`.

use std::fs;

use gpusim::Process;
use serde_json::{Value, json};

use crate::rig::shared::{Terminal, each};
use crate::rig::{Job, Rig, cards};

#[test]
fn the_table_shows_gpus_holders_and_the_queue() {
    let mut machine = cards(4);
    machine.gpus[0].utilization = 97;
    machine.gpus[3].lost = Some(15);
    let rig = Rig::new(machine);
    let _whole = rig.victim("", "--alloc 40000");
    let _sharing = [0; 2].map(|_| rig.hold("--share --mem 10G", "1"));
    let _waiter = rig.queue("-n 3");
    let text = rig.run("status").stdout;
    // Users, ages and ids differ from run to run.
    let masked = |line: &str| match line.len() {
        80 => format!("{}USER     {}", &line[..45], &line[54..64]),
        _ if line.starts_with("1      ") => {
            format!("{}USER     {}AGE     {}", &line[..7], &line[16..33], &line[41..])
        }
        _ => line.into(),
    };
    let lines: Vec<String> = text.lines().map(|line| masked(line).trim_end().into()).collect();
    let expected = "\
GPU  MODEL           MEMORY, GiB       UTIL  USER     PROGRAM    FOR    LEASE
0    H100 80GB HBM3  ####.... 40/80     97%  USER     victim
1    H100 80GB HBM3  ........ 0/80       0%  USER     sh
                                             USER     sh
                                             shared, 22 GiB in budgets
2    H100 80GB HBM3  ........ 0/80       0%  free
3                    -                    -  lost

QUEUE  USER     PROGRAM          WAITED  WANTS
1      USER     sh               AGE     3 GPUs";
    assert_eq!(lines.join("\n"), expected, "\n{text}");
}

#[test]
fn the_json_names_gpus_leases_and_waiters() {
    let rig = Rig::new(cards(2));
    let (running, waiter) = (rig.hold("-d 1", "1"), rig.queue("-n 2"));
    let status = rig.json("status");
    assert_eq!((&status["schema"], each(&status["gpus"], "index")), (&json!(1), json!([0, 1])));
    let (gpu, lease) = (&status["gpus"][1], &status["leases"][0]);
    assert_eq!((&gpu["uuid"], &gpu["name"]), (&json!(rig.uuid(1)), &json!("NVIDIA H100 80GB HBM3")));
    assert_eq!(gpu["memory_free"], (81_559_u64 - 616) << 20);
    assert_eq!((&lease["pid"], &lease["uuids"]), (&json!(running.pid()), &json!([rig.uuid(1)])));
    assert!(lease["id"].is_string() && lease["user"].is_string());
    assert_eq!((each(&status["queue"], "pid"), &status["problems"]), (json!([waiter.pid()]), &json!([])));
}

#[test]
fn whatever_looks_wrong_is_named_within_80_columns() {
    let mut machine = cards(7);
    machine.gpus[1].processes.push(Process::hidden(9000));
    machine.gpus[6].name = "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition".into();
    let rig = Rig::new(machine);
    let mut outsider = Job::spawn(rig.command("victim").arg("--hold").env("CUDA_VISIBLE_DEVICES", "0"));
    outsider.line();
    let _greedy = rig.victim("-d 2 --share --mem 1G", "--alloc 5000");
    let mut stray = Job::spawn(&mut rig.gpuwrap("-d 3 env CUDA_VISIBLE_DEVICES=4 victim --hold"));
    stray.line();
    let mut orphan = Job::spawn(rig.gpuwrap("-d 5 sh -c").arg("exec 3<&0; (read line <&3) &"));
    orphan.wait();
    let idle = rig.hold("-d 6", "6");
    for path in rig.files("lease").iter().map(|name| rig.path("state").join(name)) {
        let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        if record["process"]["pid"] == idle.pid() {
            record["since"] = (record["since"].as_u64().unwrap() - 3_600_000_000).into();
            fs::write(path, record.to_string()).unwrap();
        }
    }

    let kinds = each(&rig.json("status")["problems"], "kind");
    assert_eq!(kinds, json!(["outside", "outside", "over-budget", "strayed", "unused", "orphaned"]));
    let text = rig.run("status").stdout;
    assert!(text.contains(&format!("! GPU 0: process {} (", outsider.pid())), "{text}");
    assert!(text.lines().all(|line| line.len() <= 80) && text.matches("\n! ").count() == 6, "{text}");
}

#[test]
fn colour_is_only_for_a_terminal_that_wants_it() {
    let rig = Rig::new(cards(1));
    let is_coloured = |script| Terminal::run(&rig, script).finish().1.contains("\x1b[");
    assert!(is_coloured("gpuwrap status") && is_coloured("NO_COLOR= gpuwrap status"));
    for plain in ["NO_COLOR=1 gpuwrap status", "gpuwrap status | cat", "gpuwrap status --json"] {
        assert!(!is_coloured(plain), "{plain}");
    }
}
