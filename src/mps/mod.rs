//! Implements `--mps`: finds the daemon that a grant uses, and makes sure that it works before the command
//! runs.

pub(crate) mod clients;
pub(crate) mod control;
pub(crate) mod daemon;
pub(crate) mod directory;
pub(crate) mod in_use;
pub(crate) mod keeper;
pub(crate) mod process;
pub(crate) mod servers;
pub(crate) mod users;
pub(crate) mod variables;

use std::cell::RefCell;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::socket::SockType;
use nix::unistd::geteuid;

use crate::choose::grant::Grant;
use crate::driver::survey;
use crate::error::{Error, Result};
use crate::launch::acquired::Acquired;
use crate::launch::applicant::AcquireContext;
use crate::launch::request::Request;
use crate::lease::directory::Location;
use crate::mps::control::{Control, PROGRAM, Reply};
use crate::mps::in_use::{inherited_directory, own_key_prefix};
use crate::mps::users::DaemonUsers;
use crate::mps::variables::FOREIGN;
use crate::output::errors;
use crate::sys::detach;
use crate::sys::poller::Poller;

/// While a keeper is starting or exiting, a launch waits this long before it calls again.
const PAUSE: Duration = Duration::from_millis(2);

/// Sets `Grant::mps_pipe` if the grant has a daemon, and returns that daemon's key and pipe directory.
pub fn locate(request: &Request, grant: &mut Grant) -> Option<(String, PathBuf)> {
    let key = grant.mps.clone()?;
    let directory = match key.as_str() {
        FOREIGN => inherited_directory(request),
        key => directory::choose(key),
    };
    // A daemon numbers its GPUs from 0, so a mask of indices would name the wrong ones.
    (grant.by_uuid, grant.mps_pipe) = (true, Some(directory.to_string_lossy().into()));
    Some((key, directory))
}

/// Returns once the grant's daemon works. The lease must already be published, since the keeper ends a daemon
/// that has no lease.
pub fn attach(context: &mut AcquireContext, acquired: &mut Acquired) -> Result<()> {
    let Acquired { request, grant, .. } = acquired;
    let Some((key, directory)) = locate(request, grant) else { return Ok(()) };
    if context.hardware.simulated.is_some() {
        return Ok(());
    }
    if key == FOREIGN {
        return check_foreign_daemon(request, &directory, context.poller);
    }
    let leases = &context.ledger.directory;
    // The path must be absolute, since the keeper leaves the working directory.
    let path = std::path::absolute(&leases.location.path).unwrap_or(leases.location.path.clone());
    let users = DaemonUsers {
        request,
        grant,
        lease_directory: Location { path, ..leases.location.clone() },
        key_prefix: own_key_prefix(leases),
        ledger: RefCell::default(),
    };
    join(&key, &directory, &users, context.poller)?;
    check_unlike_gpus(request, grant, &directory, context.poller)
}

fn check_foreign_daemon(request: &Request, directory: &Path, poller: &mut Poller) -> Result<()> {
    let control = Control::find(request, directory);
    let works = match control.map(|control| control.ask(control::SERVERS, poller)).transpose()? {
        Some(Reply::Answer(_)) => true,
        Some(Reply::Silence) => false,
        // A daemon with the v3 interface takes other commands, but its clients connect as usual.
        Some(Reply::Rejection) => {
            match survey::list_as_client(directory, request.policy.probe_timeout(), poller) {
                Ok(_) => control::listener(directory).is_some(),
                Err(Error::Driver(_)) => false,
                Err(error) => return Err(error),
            }
        }
        // A container may have the daemon's socket and not the control program.
        None => control::listener(directory).is_some(),
    };
    let cause = format!("the MPS daemon in {}, which is not gpuwrap's, does not answer", directory.display());
    if works { Ok(()) } else { Err(failure(&cause)) }
}

/// NVIDIA's manual says that a server does not start on "incompatible" GPUs, and does not say which those
/// are. So a daemon on GPUs of different models is tried with a real client.
fn check_unlike_gpus(request: &Request, grant: &Grant, directory: &Path, poller: &mut Poller) -> Result<()> {
    if grant.gpus.iter().all(|gpu| gpu.name == grant.gpus[0].name) {
        return Ok(());
    }
    let problem = match survey::list_as_client(directory, request.policy.probe_timeout(), poller) {
        Ok(listing) => match grant.gpus.iter().find(|gpu| !listing.shows(&gpu.uuid)) {
            Some(missing) => format!("its daemon leaves out GPU {}", missing.label),
            None => return Ok(()),
        },
        Err(Error::Driver(error)) => errors::driver(&error).0,
        Err(error) => return Err(error),
    };
    Err(Error::Mps(format!(
        "MPS does not work on this mix of GPU models: {problem}; choose GPUs of one model with --devices, \
         or launch without --mps"
    )))
}

/// Returns once the daemon has answered, and starts its keeper if it has none.
fn join(key: &str, directory: &Path, users: &DaemonUsers, poller: &mut Poller) -> Result<()> {
    let patience = users.request.policy.probe_timeout();
    let deadline = Instant::now() + patience;
    while Instant::now() < deadline {
        let call = match control::connect(&directory.join(keeper::SOCKET), SockType::Stream) {
            Ok((call, keeper)) if keeper.uid == Some(geteuid().as_raw()) => Some(UnixStream::from(call)),
            // A second keeper could not get the lock, so there is no use in starting one.
            _ if directory::is_locked(directory) => None,
            _ => Some(start_keeper(key, directory, users)?),
        };
        if let Some(call) = call {
            match control::read_all(call, deadline, poller)?.as_deref() {
                Some(keeper::READY) => return Ok(()),
                Some("") | None => {}
                Some(cause) => return Err(failure(cause)),
            }
        }
        poller.wait(&[], Instant::now() + PAUSE)?;
    }
    Err(failure(&control::silence(patience)))
}

/// Returns the socket on which the new keeper answers.
fn start_keeper(key: &str, directory: &Path, users: &DaemonUsers) -> Result<UnixStream> {
    let control = Control::find(users.request, directory)
        .ok_or_else(|| failure(&format!("{PROGRAM}, a part of NVIDIA's driver, is not on PATH")))?;
    detach::spawn(keeper::PROCESS_NAME, |call| keeper::run(&control, key, users, call))
        .map_err(|cause| failure(&format!("cannot start gpuwrap-mps, which runs the MPS daemon: {cause}")))
}

fn failure(cause: &str) -> Error {
    Error::Mps(format!("{cause}; fix that, or launch without --mps"))
}
