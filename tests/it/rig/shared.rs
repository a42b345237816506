//! What the tests of a shared machine add to the rig: other users, namespaces and a terminal.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use serde_json::Value;

use super::job::GIVE_UP;
use super::{GPUWRAP, HOLD, Job, Rig, artifacts, is_root};

/// Users that need no account.
pub const USER_A: u32 = 61_001;
pub const USER_B: u32 = 61_002;
pub const USER_C: u32 = 61_003;

/// Says so, if the test cannot run because it may not make mount and PID namespaces.
pub fn may_unshare(test: &str) -> bool {
    let trial = || Command::new("unshare").args(["--pid", "--fork", "--mount-proc", "true"]).output();
    if !is_root(test) {
        return false;
    }
    let may = trial().is_ok_and(|output| output.status.success());
    if !may {
        super::say_skipped(test, "unshare is not permitted");
    }
    may
}

/// For a state that no line of output announces.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + GIVE_UP;
    while !holds() {
        assert!(Instant::now() < deadline, "it never came about");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn lives(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Waits until `/proc` gives the process this state: 'T' for stopped, 'Z' for ended but not reaped.
#[track_caller]
pub fn await_state(pid: u32, state: char) {
    eventually(|| fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(&format!(") {state} ")));
}

/// One field of each object in a JSON array.
pub fn each(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

impl Rig {
    /// Copies the programs and the driver to where any user can run them.
    pub fn for_all_users(self) -> Self {
        let install = |from: &std::path::Path, to: &str| {
            assert!(
                Command::new("install").arg("-D").arg(from).arg(self.path(to)).status().unwrap().success()
            );
        };
        install(GPUWRAP.as_ref(), "bin/gpuwrap");
        install(&artifacts().victim, "bin/victim");
        install(&artifacts().driver.join("libcuda.so"), "lib/libcuda.so");
        for name in ["lib/libcuda.so.1", "lib/libnvidia-ml.so.1"] {
            std::os::unix::fs::symlink("libcuda.so", self.path(name)).unwrap();
        }
        let driver = self.path("lib");
        self.with_env("LD_LIBRARY_PATH", driver.to_str().unwrap())
    }

    /// A user's script, under the umask that closes most. `$HOLD` is a script for `sh -c`.
    pub fn script_of(&self, uid: u32, script: &str) -> Command {
        let mut command = self.command("/bin/sh");
        command.args(["-c", &format!("umask 077; {script}")]).env("HOLD", HOLD).uid(uid).gid(uid);
        command
    }

    /// The same, in a mount namespace of its own that root has first set up.
    pub fn script_after(&self, mounts: &str, uid: u32, script: &str) -> Command {
        let become_user = format!("setpriv --reuid {uid} --regid {uid} --clear-groups");
        let mut command = self.command("unshare");
        command.args([
            "--mount",
            "sh",
            "-c",
            &format!("{mounts} && exec {become_user} sh -c \"$0\""),
            script,
        ]);
        command.env("HOLD", HOLD);
        command
    }

    /// As `start`, for another user.
    pub fn start_as(&self, uid: u32, options: &str) -> Job {
        Job::spawn(&mut self.script_of(uid, &format!("exec gpuwrap {options} sh -c \"$HOLD\"")))
    }

    /// A simulated CUDA program that has allocated, and runs until its standard input closes.
    pub fn victim(&self, options: &str, arguments: &str) -> Job {
        let mut job = Job::spawn(&mut self.gpuwrap(&format!("{options} -- victim --hold {arguments}")));
        job.line();
        job
    }
}

/// A command in the foreground of a terminal of its own.
pub struct Terminal {
    master: PtyMaster,
    child: Child,
    unread: Vec<u8>,
}

impl Terminal {
    pub fn run(rig: &Rig, script: &str) -> Self {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let name = ptsname_r(&master).unwrap();
        let end = || File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(&name).unwrap();
        let mut command = rig.command("setsid");
        // A test run in the background inherits SIGINT ignored.
        command.args(["--ctty", "env", "--default-signal=INT", "sh", "-c", script]);
        let child = command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        Self { master, child, unread: Vec::new() }
    }

    /// `false` once nothing has the terminal open.
    #[track_caller]
    fn read(&mut self) -> bool {
        let mut readable = [PollFd::new(self.master.as_fd(), PollFlags::POLLIN)];
        let count = poll(&mut readable, PollTimeout::try_from(GIVE_UP).unwrap()).unwrap();
        assert_eq!(count, 1, "it hangs after {:?}", String::from_utf8_lossy(&self.unread));
        let mut buffer = [0; 4096];
        let length = self.master.read(&mut buffer).unwrap_or(0);
        self.unread.extend(&buffer[..length]);
        length > 0
    }

    /// Waits for these words, and returns all that was written up to their end.
    #[track_caller]
    pub fn shows(&mut self, words: &str) -> String {
        let deadline = Instant::now() + GIVE_UP;
        loop {
            if let Some(at) = self.unread.windows(words.len()).position(|window| window == words.as_bytes()) {
                return String::from_utf8(self.unread.drain(..at + words.len()).collect()).unwrap();
            }
            let goes_on = self.read() && Instant::now() < deadline;
            assert!(goes_on, "no {words:?} in {:?}", String::from_utf8_lossy(&self.unread));
        }
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Closes the terminal, and returns the status as a shell gives it.
    pub fn hang_up(mut self) -> i32 {
        self.master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        super::job::shell_status(self.child.wait().unwrap())
    }

    /// The status as a shell gives it, and the rest of what was written.
    #[track_caller]
    pub fn finish(mut self) -> (i32, String) {
        while self.read() {}
        let status = super::job::shell_status(self.child.wait().unwrap());
        (status, String::from_utf8_lossy(&self.unread).into())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Only from the first PID namespace can a launch tell that a container has ended.
pub fn may_run_containers() -> bool {
    let test = "containers that end";
    if !may_unshare(test) {
        return false;
    }
    let is_first = std::fs::read_link("/proc/self/ns/pid").unwrap().as_os_str() == "pid:[4026531836]";
    if !is_first {
        super::say_skipped(test, "it needs the first PID namespace");
    }
    is_first
}
