//! The keeper is a detached process that runs one MPS daemon for as long as jobs need it.
//!
//! A launch publishes its lease before it calls the keeper, and the keeper does one thing at a time. So the
//! keeper either answers the call and then sees the lease, or exits and so hangs up on the caller.

use std::ffi::CStr;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::unistd::geteuid;

use crate::mps::control::Control;
use crate::mps::daemon::Daemon;
use crate::mps::directory;
use crate::mps::directory::Locked;
use crate::mps::process::RetiredDaemon;
use crate::mps::users::{DaemonUsers, InUse};
use crate::mps::variables::key_of_directory;
use crate::sys::poller::{Poller, Wake};

pub const PROCESS_NAME: &CStr = c"gpuwrap-mps";
pub const SOCKET: &str = "keeper";
/// The keeper answers a call with this when the daemon works. Any other answer is the cause of a failure.
pub const READY: &str = "ready";
/// The keeper reads the leases this often, so a job that follows another at once still finds the daemon.
const TICK: Duration = Duration::from_millis(200);

/// This is a pipe directory that this keeper has locked, with its daemon and the socket that launches call.
struct Service {
    daemon: Daemon,
    calls: UnixListener,
    in_use: Option<InUse>,
}

struct DaemonKeeper<'a> {
    control: &'a Control,
    key: &'a str,
    users: &'a DaemonUsers<'a>,
    /// This is `None` after the directory was removed, by this keeper or by a cleaner.
    service: Option<Service>,
    retired: Vec<RetiredDaemon>,
}

/// `first` is the socket to the launch that started the keeper. If the directory already has a keeper, this
/// returns at once, and that launch gets no answer.
pub fn run(control: &Control, key: &str, users: &DaemonUsers, mut first: UnixStream) {
    let mut service = match Service::open(control) {
        Ok(Some(service)) => service,
        Ok(None) => return,
        Err(cause) => {
            let path = control.directory.display();
            return drop(write!(first, "cannot use {path} as the MPS pipe directory: {cause}"));
        }
    };
    service.answer_calls(users, Some(first));
    let mut keeper = DaemonKeeper { control, key, users, service: Some(service), retired: Vec::new() };
    keeper.serve_until_quiet();
    sweep(control, users);
    while keeper.tend_daemons() {
        keeper.serve_until_quiet();
    }
}

impl DaemonKeeper<'_> {
    /// Answers calls until a tick passes without one. Until then there is no need to read the leases.
    fn serve_until_quiet(&mut self) {
        loop {
            let calls = self.service.as_ref().map(|service| service.calls.as_fd());
            let wake = Poller::default().wait(calls.as_slice(), Instant::now() + TICK);
            self.notice_lost_files();
            match (&mut self.service, wake) {
                (Some(service), Ok(Wake::Ready(_))) => service.answer_calls(self.users, None),
                _ => return,
            }
            self.end_retired_daemons();
        }
    }

    fn notice_lost_files(&mut self) {
        let Some(service) = &mut self.service else { return };
        if service.daemon.has_lost_files() {
            service.daemon.retire();
        }
        if !service.daemon.directory.is_in_place() {
            return self.close_service();
        }
        service.daemon.directory.keep_files_fresh();
        if !self.control.directory.join(SOCKET).exists()
            && let Ok(calls) = listen(&self.control.directory)
        {
            service.calls = calls;
        }
    }

    /// Keeps a daemon running while there is a lease, and ends the daemons that nobody uses.
    /// Returns whether the keeper is still needed.
    fn tend_daemons(&mut self) -> bool {
        let is_leased = self.users.is_leased(self.key);
        if is_leased {
            self.keep_daemon_running();
        } else {
            self.end_daemon_if_unused();
        }
        self.end_retired_daemons();
        is_leased || self.service.is_some() || !self.retired.is_empty()
    }

    /// Without a daemon, the next program of a running job would silently run without MPS or a cap.
    fn keep_daemon_running(&mut self) {
        if self.service.is_none() {
            // A later launch may have started another keeper, which then does the work.
            self.service = Service::open(self.control).unwrap_or(None);
        }
        if let Some(service) = &mut self.service
            && service.daemon.needs_attention()
        {
            let _ = service.daemon.ensure_answering(self.users);
        }
    }

    fn end_daemon_if_unused(&mut self) {
        if let Some(service) = &mut self.service
            && service.in_use.as_ref().is_none_or(InUse::may_have_ended)
        {
            match service.daemon.end(self.users) {
                Ok(()) => self.close_service(),
                Err(in_use) => service.in_use = Some(in_use),
            }
        }
    }

    fn close_service(&mut self) {
        if let Some(Service { mut daemon, .. }) = self.service.take() {
            daemon.retire();
            self.retired.append(&mut daemon.retired);
            daemon.directory.remove();
        }
    }

    /// This does not wait for the leases to end, since an idle server blocks a GPU in exclusive-process mode.
    fn end_retired_daemons(&mut self) {
        if let Some(service) = &mut self.service {
            self.retired.append(&mut service.daemon.retired);
        }
        self.retired.retain_mut(|daemon| !daemon.end_if_unused(self.users, &self.control.directory));
    }
}

impl Service {
    /// Returns `None` if the directory has another keeper.
    fn open(control: &Control) -> io::Result<Option<Self>> {
        let Some(directory) = Locked::create(&control.directory)? else { return Ok(None) };
        match listen(&control.directory) {
            Ok(calls) => {
                Ok(Some(Self { daemon: Daemon::new(control.clone(), directory), calls, in_use: None }))
            }
            Err(error) => {
                directory.remove();
                Err(error)
            }
        }
    }

    fn answer_calls(&mut self, users: &DaemonUsers, first: Option<UnixStream>) {
        let outcome = if self.daemon.is_ready() { Ok(()) } else { self.daemon.ensure_answering(users) };
        let answer = match &outcome {
            Ok(()) => READY,
            // A launch that gets no answer calls again, and by then the files are back.
            Err(_) if self.daemon.has_lost_files() => "",
            Err(cause) => cause,
        };
        let waiting = std::iter::from_fn(|| self.calls.accept().ok()).map(|(caller, _)| caller);
        for mut caller in first.into_iter().chain(waiting) {
            let _ = caller.write_all(answer.as_bytes());
        }
    }
}

fn listen(directory: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(directory.join(SOCKET));
    let calls = UnixListener::bind(directory.join(SOCKET))?;
    calls.set_nonblocking(true)?;
    Ok(calls)
}

/// Clears the daemons and directories that the user's killed keepers left, unless they are still in use.
fn sweep(control: &Control, users: &DaemonUsers) {
    for entry in fs::read_dir(directory::parent()).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let Some(key) = key_of_directory(geteuid().as_raw(), &name.to_string_lossy()) else { continue };
        let Ok(Some(directory)) = Locked::take(&entry.path()) else { continue };
        let mut daemon = Daemon::new(control.at(entry.path()), directory);
        let is_unused = daemon.listener().is_none() || !users.is_leased(&key);
        if is_unused && daemon.end(users).is_ok() {
            daemon.directory.remove();
        }
    }
}
