//! What only a parent could get wrong. `transparency.rs` runs all of its cases under `--measure` too.

use crate::rig::shared::lives;
use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal;
use serde_json::json;

use super::*;
use crate::rig::cards;
use crate::rig::parallel::CONTAINER;
use crate::rig::shared::{Terminal, await_state, eventually, may_unshare};

/// Prints its pid, and then the name of each of these signals that it gets, until it reads a line.
const LISTENER: &str = r#"#!/usr/bin/perl
$| = 1;
for my $name (qw(INT QUIT HUP TERM USR1 WINCH ALRM RTMAX)) { $SIG{$name} = sub { print "got $name\n" } }
print "pid $$.\n";
1 until select(my $input = "\1", undef, undef, 0.05) > 0;
chomp(my $line = <STDIN>);
print "read $line.\n";
"#;

fn with_listener() -> Rig {
    let rig = rig(cards(1));
    rig.script("bin/listener", LISTENER);
    rig
}

fn pid_in(text: &str) -> u32 {
    text.rsplit_once("pid ").map_or(text, |(_, rest)| rest).trim_end_matches('.').parse().unwrap()
}

#[test]
fn it_ends_by_the_commands_signal_and_leaves_no_core_of_its_own() {
    let rig = rig(cards(1));
    for signal in [libc::SIGTERM, libc::SIGSEGV, libc::SIGKILL, libc::SIGPIPE, libc::SIGRTMIN() + 2] {
        let command = format!("env --default-signal sh -c 'ulimit -c 0; kill -{signal} $$'");
        let script =
            format!("ulimit -c unlimited; exec env --ignore-signal=PIPE gpuwrap -q --measure {command}");
        let status = rig.command("sh").args(["-c", &script]).status().unwrap();
        assert_eq!((status.signal(), status.core_dumped()), (Some(signal), false));
        assert_eq!(recorded(&rig, "exit").as_array().unwrap().last().unwrap(), 128 + signal);
    }
    let status = rig.gpuwrap("-q --measure sh -c").arg("exit 143").status().unwrap();
    assert_eq!(status.code(), Some(143));
}

#[test]
fn a_signal_to_gpuwrap_reaches_the_command_once() {
    let rig = with_listener();
    let mut job =
        Job::spawn(rig.command("env").args(["--default-signal", "gpuwrap", "--measure", "listener"]));
    job.line();
    for name in ["INT", "QUIT", "HUP", "TERM", "USR1", "WINCH", "ALRM", "RTMAX"] {
        rig.shell(&format!("bash -c 'kill -s {name} {}'", job.pid())).ok();
        assert_eq!(job.line(), format!("got {name}"));
    }
    job.tell("all");
    assert_eq!(job.finish().ok(), "read all.");
}

#[test]
fn if_gpuwrap_is_killed_the_command_and_the_sampler_die_too() {
    let rig = rig(cards(1));
    let mut job = start(&rig, "--measure", "echo $$ $(sampler); read line");
    let pids = job.line();
    job.signal(Signal::SIGKILL);
    assert_eq!(job.wait(), 137);
    eventually(|| !pids.split(' ').any(lives));
    assert_eq!(rig.mask("--no-wait").ok(), "0");
}

#[test]
fn ctrl_c_reaches_the_command_once() {
    let rig = with_listener();
    let mut terminal = Terminal::run(&rig, "exec gpuwrap -q --measure listener");
    terminal.shows("pid ");
    for _ in 0..20 {
        terminal.press("\x03");
        terminal.shows("got INT");
    }
    terminal.press("all\n");
    let (status, rest) = terminal.finish();
    assert!(status == 0 && !rest.contains("got"), "{status} {rest}");
}

#[test]
fn ctrl_c_ends_the_job_also_if_the_command_has_made_a_group_of_its_own() {
    for between in ["", "timeout 1h"] {
        let rig = rig(cards(1));
        let script =
            format!("exec gpuwrap -q --retry --share --mem 1G {between} sh -c 'echo ready; exec sleep 600'");
        let mut terminal = Terminal::run(&rig, &script);
        terminal.shows("ready");
        terminal.press("\x03");
        assert_eq!((terminal.finish().0, recorded(&rig, "exit")), (130, json!([130])));
    }
}

#[test]
fn ctrl_z_suspends_the_job_and_fg_resumes_it() {
    let rig = with_listener();
    let script = "gpuwrap -q --measure listener; echo status $?.; read line; fg; echo status $?.";
    let mut terminal = Terminal::run(&rig, &format!("exec env --default-signal bash -mc '{script}'"));
    terminal.shows("pid ");
    let command = pid_in(&terminal.shows("."));
    terminal.press("\x1a");
    terminal.shows("status 148.");
    await_state(command, 'T');
    terminal.press("go\nmore\n");
    terminal.shows("read more.");
    terminal.shows("status 0.");
}

#[test]
fn an_interactive_shell_can_suspend_itself_and_be_resumed() {
    let rig = rig(cards(1));
    let script = "gpuwrap -q --measure bash --norc -i; echo stopped.; read line; fg; echo status $?.";
    let mut terminal = Terminal::run(&rig, &format!("exec env --default-signal bash -mc '{script}'"));
    terminal.press("suspend\n");
    terminal.shows("stopped.");
    terminal.press("go\nexit 7\n");
    terminal.shows("status 7.");
}

#[test]
fn a_command_that_is_suspended_and_resumed_alone_still_ends_its_job() {
    let rig = with_listener();
    let mut job = Job::spawn(&mut rig.gpuwrap("--measure listener"));
    let command = pid_in(&job.line());
    rig.shell(&format!("kill -STOP {command}")).ok();
    await_state(command, 'T');
    rig.shell(&format!("kill -CONT {command}")).ok();
    job.tell("on");
    assert_eq!(job.finish().ok(), "read on.");
}

#[test]
fn a_suspension_that_the_command_ignored_does_not_strand_the_job_later() {
    let rig = with_listener();
    let mut job = start(&rig, "--measure", "trap '' TSTP; exec listener");
    let command = pid_in(&job.line());
    job.signal(Signal::SIGTSTP);
    rig.shell(&format!("kill -STOP {command}")).ok();
    await_state(command, 'T');
    await_state(job.pid(), 'T');
    rig.shell(&format!("kill -CONT {command}")).ok();
    job.tell("on");
    assert_eq!(job.finish().ok(), "read on.");
}

#[test]
fn a_suspended_job_ends_when_its_command_is_killed() {
    let rig = with_listener();
    let mut job =
        Job::spawn(rig.command("env").args(["--default-signal", "gpuwrap", "--measure", "listener"]));
    let command = pid_in(&job.line());
    job.signal(Signal::SIGTSTP);
    await_state(job.pid(), 'T');
    rig.shell(&format!("kill -KILL {command}")).ok();
    assert_eq!(job.finish().status, 137);
}

#[test]
fn under_nohup_a_hang_up_neither_ends_the_job_nor_counts_as_stopping_it() {
    let rig = rig(cards(1));
    rig.write("job", "echo ready; read line <&7; [ $line = good ]");
    let mut job = rig.start_shell("exec nohup gpuwrap --retry --share --mem 1G sh job 7<&0 </dev/null");
    job.line();
    job.signal(Signal::SIGHUP);
    job.tell("bad");
    job.line();
    job.tell("good");
    job.finish().says("running it again").ok();
}

#[test]
fn a_terminal_that_hangs_up_ends_a_job_that_leads_its_session() {
    let rig = rig(cards(1));
    let job = "gpuwrap -q --measure sh -c 'echo ready; exec sleep 600'";
    let mut terminal = Terminal::run(&rig, &format!("exec env --default-signal=HUP {job}"));
    terminal.shows("ready");
    assert_eq!((terminal.hang_up(), recorded(&rig, "exit")), (129, json!([129])));
}

#[test]
fn a_pipe_closes_when_the_command_closes_it() {
    let rig = rig(cards(1));
    let mut job = rig.start_shell("gpuwrap -q --measure sh -c 'exec >&-; read line' | { cat; echo closed; }");
    assert_eq!(job.line(), "closed");
    job.finish();
}

#[test]
fn as_pid_1_it_reaps_orphans_and_gives_the_commands_status() {
    if !may_unshare("gpuwrap as pid 1") {
        return;
    }
    let rig = rig(cards(1));
    let orphan = "pid=$(sh -c 'true & echo $!'); while [ -e /proc/$pid ]; do sleep 0.01; done; echo $PPID";
    rig.write("job", format!("{orphan}; train 1000; kill -TERM 1; exec sleep 600"));
    let outcome = rig.shell(&format!("exec {CONTAINER} gpuwrap --measure sh job"));
    assert_eq!((outcome.says("peaked at 1.5 GiB").status, outcome.stdout.as_str()), (143, "1\n"));
}
