//! Checks `--for`: the time limit, and the GPUs that a short job may fill.

use crate::rig::shared::lives;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::rig::shared::{each, eventually};
use crate::rig::{Job, Rig, cards};

#[test]
fn a_short_job_runs_on_gpus_that_are_kept_and_others_are_told_how() {
    let rig = Rig::new(cards(4));
    let server = rig.hold("", "0");
    let mut large = rig.queue("-n 4");
    eventually(|| rig.json("status")["gpus"][1]["kept_until"].is_u64());
    rig.mask("--no-wait").refused(75, "for another 59m; a launch with --for 15m or less would start now");
    rig.mask("--no-wait --for 16m").refused(75, "kept for an earlier job");
    let first = rig.hold("--for 15m", "1");
    let status = rig.run("status");
    assert!(
        status.ok().contains("for another 59m") && status.ok().contains("14m left (--for)"),
        "{status:?}"
    );
    assert!(rig.json("status")["leases"][1]["until"].is_u64());

    // From now on only a short job is in the large one's way.
    server.finish();
    let refusal = rig.mask("--no-wait --for 1m");
    assert!(refusal.status == 75 && !refusal.stderr.contains("would start now"), "{refusal:?}");
    first.finish();
    assert_eq!(large.line(), "0,1,2,3");
}

#[test]
fn a_reservation_is_never_short() {
    let rig = Rig::new(cards(2));
    let (_server, _large) = (rig.hold("", "0"), rig.queue("-n 2"));
    assert_eq!(rig.run("reserve --no-wait --for 1m").status, 75);
}

#[test]
fn a_job_that_is_overdue_is_no_longer_short() {
    let rig = Rig::new(cards(3));
    let (_overdue, _large) = (rig.hold("--for 1m", "0"), rig.queue("-n 3"));
    assert_eq!(rig.mask("--no-wait --for 1m").status, 75);
    rig.shell(r#"sed -E 's/"short_until":[0-9]+/"short_until":1/' state/lease.* >old; cat old >$(echo state/lease.*)"#).ok();
    assert_eq!(rig.mask("--no-wait --for 1m").ok(), "1");
}

#[test]
fn the_limit_ends_the_command_and_its_workers() {
    let rig = Rig::new(cards(1));
    for rest in ["exec sleep 600", "kill -STOP $$"] {
        let script = format!("setsid sleep 600 >/dev/null 2>&1 & echo $!; {rest}");
        let outcome =
            rig.shell(&format!("gpuwrap --for 1s --retry --share --mem 1G sh -c '{script}' </dev/null"));
        assert_eq!(outcome.says("ended at its time limit (--for 1s)").status, 124, "{rest}");
        assert!(!lives(outcome.stdout.trim()), "{rest}");
    }
    assert_eq!(each(&rig.json("status --history")["history"], "exit"), json!([124, 124]));
    assert_eq!(rig.shell("gpuwrap --for 1h sh -c 'exit 3'").status, 3);
}

#[test]
fn a_daemon_that_the_command_leaves_is_ended_and_does_not_change_the_status() {
    let outcome =
        Rig::new(cards(1)).shell("gpuwrap --for 2s sh -c 'setsid sleep 600 >/dev/null 2>&1 & echo $!'");
    assert!(!lives(outcome.ok()));
}

#[test]
fn an_orphan_of_the_shell_that_became_gpuwrap_is_not_the_jobs() {
    let rig = Rig::new(cards(1));
    let earlier = "mkfifo go done; { read line <go; (sleep 600 >/dev/null 2>&1 & echo $!); echo >done; } &";
    let mut job =
        rig.start_shell(&format!("{earlier} exec gpuwrap --for 1h sh -c 'echo >go; read line <done'"));
    let orphan = job.line();
    assert!(job.wait() == 0 && lives(&orphan));
    rig.shell(&format!("kill {orphan}")).ok();
}

#[test]
fn a_signal_that_the_command_survives_does_not_end_its_workers() {
    let rig = Rig::new(cards(1));
    let script = "mkfifo go; trap 'cat go & trapped=1' USR1; echo; until [ $trapped ]; do sleep 0.01; done";
    let mut job = Job::spawn(rig.gpuwrap("--for 1h sh -c").arg(script));
    job.line();
    job.signal(Signal::SIGUSR1);
    job.says("has left processes behind");
    rig.shell("echo done >go").ok();
    assert_eq!(job.finish().ok(), "done");
}

#[test]
fn the_limit_holds_for_a_suspended_job() {
    let rig = Rig::new(cards(1));
    let mut job = rig.start_shell("exec env --default-signal gpuwrap --for 2s sh -c 'echo; exec sleep 600'");
    job.line();
    job.signal(Signal::SIGTSTP);
    assert_eq!(job.finish().status, 124);
}

#[test]
#[ignore = "takes half a minute"]
fn a_job_that_ignores_the_first_signal_is_killed() {
    let rig = Rig::new(cards(1));
    let outcome =
        rig.shell("gpuwrap --for 1s sh -c \"trap '' TERM; setsid sleep 600 & echo \\$!; sleep 600\"");
    assert!(outcome.status == 124 && !lives(outcome.stdout.trim()), "{outcome:?}");
}

#[test]
fn stopping_a_job_whose_command_has_ended_ends_its_workers() {
    let rig = Rig::new(cards(1));
    let mut job = Job::spawn(rig.gpuwrap("--for 1h sh -c").arg("setsid sleep 600 & echo $!; exit 5"));
    let worker = job.line();
    job.says("has left processes behind");
    job.signal(Signal::SIGTERM);
    assert!(job.finish().status == 5 && !lives(&worker));
}

#[test]
fn a_limit_is_refused_where_it_cannot_be_kept_or_was_not_asked_for() {
    let rig = Rig::new(cards(2));
    rig.run("--for 1m --mps true").refused(125, "does not go with MPS");
    rig.run("--for 0 true").refused(125, "at least 1s");
    let rank = "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=2 gpuwrap --for 1m true";
    rig.shell(rank).refused(125, "wrap the whole job");
    let rig = rig.with_policy("[profile.quick]\nfor = '5m'");
    assert!(rig.run("explain --profile quick").ok().contains("ended after 5m"));
    rig.with_policy("[defaults]\nfor = '5m'").run("true").refused(125, "put it in a profile");
}
