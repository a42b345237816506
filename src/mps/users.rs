//! Answers a keeper's questions about the jobs that use its daemon.

use crate::text::unique;
use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::choose::grant::Grant;
use crate::driver::survey;
use crate::launch::request::Request;
use crate::lease::directory::Location;
use crate::lease::ledger::Ledger;
use crate::lease::record::Lease;
use crate::machine::MPS_SERVER;
use crate::mps::control;
use crate::mps::variables::PIPE_DIRECTORY;
use crate::policy::files::path_in;
use crate::sys;
use crate::sys::poller::Poller;
use crate::sys::processes::{Processes, TICK_MICROS};

/// This is the reason why a daemon cannot be ended yet.
pub enum InUse {
    /// The client's descriptor becomes readable when it exits.
    ByClient(OwnedFd),
    /// There is no client to watch, so the keeper looks again at this time.
    Until(Instant),
}

impl InUse {
    pub fn for_a_while() -> Self {
        // Each look costs several processes, so it is not made at every tick.
        Self::Until(Instant::now() + Duration::from_millis(800))
    }

    /// Succeeds only if the list is known and empty.
    pub fn check(clients: Option<Vec<u32>>) -> Result<(), Self> {
        match clients.as_deref() {
            Some([]) => Ok(()),
            Some([client, ..]) => {
                Err(sys::pidfd(*client).map_or_else(|_| Self::for_a_while(), Self::ByClient))
            }
            None => Err(Self::for_a_while()),
        }
    }

    pub fn may_have_ended(&self) -> bool {
        match self {
            Self::ByClient(process) => sys::is_ready(process, 0),
            Self::Until(time) => Instant::now() >= *time,
        }
    }
}

/// The request and the grant are those of the launch that started the keeper.
pub struct DaemonUsers<'a> {
    pub request: &'a Request,
    pub grant: &'a Grant,
    pub lease_directory: Location,
    /// The keeper can see the leases of every daemon whose key begins with this.
    pub key_prefix: String,
    /// The keeper opens a ledger of its own, since the launch's descriptors are closed there.
    pub ledger: RefCell<Option<Ledger>>,
}

impl DaemonUsers<'_> {
    /// Returns `None` if the lease directory cannot be read.
    fn leases(&self, key: &str) -> Option<Vec<Lease>> {
        let mut ledger = self.ledger.take().or_else(|| Ledger::open(self.lease_directory.clone()).ok())?;
        ledger.renew();
        let mut leases = ledger.read().ok()?.leases;
        self.ledger.replace(Some(ledger));
        leases.retain(|lease| lease.mps.as_deref() == Some(key));
        Some(leases)
    }

    fn own_leases(&self) -> Vec<Lease> {
        self.grant.mps.as_ref().and_then(|key| self.leases(key)).unwrap_or_default()
    }

    /// Returns the user's processes that have loaded CUDA, and that would look for a daemon in this
    /// directory.
    fn cuda_processes(&self, processes: &Processes, directory: &Path) -> Vec<u32> {
        // A process that reserved GPUs for itself set the variable after its exec, which `/proc` does not
        // show.
        let holders: Vec<u32> = self.own_leases().iter().map(|lease| lease.process.pid).collect();
        let is_pointed_here = |pid| {
            holders.contains(&pid)
                || path_in(&processes.environment(pid), PIPE_DIRECTORY).is_some_and(|own| own == directory)
        };
        let is_own = |&pid: &u32| processes.owner(pid) == Some(self.request.uid) && is_pointed_here(pid);
        processes.all().filter(is_own).filter(|&pid| processes.has_loaded(pid, "/libcuda.so")).collect()
    }

    /// Returns the UUIDs of the GPUs that the keeper's own daemon must serve, as a mask. A nested launch has
    /// only some of them, so the other leases add the rest.
    pub fn mask(&self) -> String {
        let leased = self.own_leases().into_iter().flat_map(|lease| lease.uuids);
        unique(self.grant.gpus.iter().map(|gpu| gpu.uuid.clone()).chain(leased)).join(",")
    }

    /// Returns whether a lease uses the daemon with this key. The answer is yes if that cannot be told.
    pub fn is_leased(&self, key: &str) -> bool {
        let can_tell = key.starts_with(&self.key_prefix) || self.grant.mps.as_deref() == Some(key);
        !can_tell || self.leases(key).is_none_or(|leases| !leases.is_empty())
    }

    /// Returns the MPS clients that the driver lists, except those that belong to another directory's daemon.
    /// Returns `None` if the driver does not answer.
    pub fn listed_clients(&self, directory: &Path) -> Option<Vec<u32>> {
        let timeout = self.request.policy.probe_timeout();
        let mut pids = survey::clients(timeout, &mut Poller::default()).ok()?;
        let processes = Processes::new();
        // A process may have changed its variables, so it is ruled out only if they name another live daemon.
        let has_another_daemon = |pid| {
            path_in(&processes.environment(pid), PIPE_DIRECTORY)
                .is_some_and(|own| own != directory && control::listener(&own).is_some())
        };
        pids.retain(|&pid| processes.owner(pid) == Some(self.request.uid) && !has_another_daemon(pid));
        Some(pids)
    }

    /// Returns every process that may be the client of a daemon that cannot be asked. A process that started
    /// after `started_by`, a time from `sys::uptime`, does not count.
    pub fn possible_clients(&self, directory: &Path, started_by: u64) -> Option<Vec<u32>> {
        let processes = Processes::new();
        let mut pids = self.listed_clients(directory)?;
        // The driver's list lacks a client that is still connecting, and may be empty in a container.
        pids.extend(self.cuda_processes(&processes, directory));
        pids.retain(|&pid| {
            processes.stat(pid).is_none_or(|stat| {
                stat.start <= started_by / TICK_MICROS && !stat.name.starts_with(MPS_SERVER)
            })
        });
        Some(pids)
    }
}
