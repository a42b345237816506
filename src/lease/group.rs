//! The files by which a job's ranks agree: the leader's seat, and its ruling.
//!
//! The seat only saves work. Should two ranks both lead, the first ruling stands, and the other
//! leader withdraws and joins.

use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::bell::{Answer, Bell};
use super::claim::Claim;
use super::directory::{Directory, since};
use super::liveness::{Life, State};
use super::name::{Name, Origin};
use super::process::Presence;
use crate::error::Result;
use crate::model::grant::{GroupOutcome, Ruling};
use crate::model::lease::{Lease, ProcessId};
use crate::model::text::stable_hash;
use crate::model::units::Timestamp;

/// How long a ruling waits for late ranks when their launcher cannot be seen.
const UNSEEN_LAUNCHER_GRACE: Duration = Duration::from_secs(10);

pub struct Group {
    directory: Rc<Directory>,
    group: u64,
}

pub enum Role {
    Leader(Seat),
    /// The bell breaks when the leader has ruled or died.
    Follower(Bell),
}

pub struct Seat {
    group: Group,
    term: u64,
    fifo: Rc<OwnedFd>,
}

impl Group {
    pub fn new(directory: &Rc<Directory>, key: &str) -> Self {
        Self { directory: directory.clone(), group: stable_hash(key) }
    }

    fn ruling_name(&self) -> Name {
        Name::Ruling { boot: self.directory.boot, group: self.group }
    }

    fn seat_name(&self, term: u64) -> Name {
        Name::Seat { boot: self.directory.boot, group: self.group, term }
    }

    /// The ruling, with the group's lease if it has one. A ruling that no longer holds is removed.
    pub fn ruling(&self) -> Result<Option<(Ruling, Option<Lease>)>> {
        let (directory, name) = (&self.directory, self.ruling_name());
        let Some(found) = directory.stat(name) else { return Ok(None) };
        if let Some(ruling) = directory.read_ruling(name).filter(|_| found.st_uid == directory.uid) {
            let lease = record(&ruling).map(|origin| directory.live_lease(origin)).transpose()?;
            match lease {
                Some(Some(lease)) => return Ok(Some((ruling, Some(lease)))),
                None if directory.launcher_lives(ruling.launcher, ruling.since).is_some() => {
                    return Ok(Some((ruling, None)));
                }
                _ => {}
            }
        }
        // Another rank may have replaced it meanwhile.
        if directory
            .stat(name)
            .is_some_and(|now| (now.st_ino, now.st_mtime_nsec) == (found.st_ino, found.st_mtime_nsec))
        {
            match directory.remove(name) {
                Ok(()) | Err(nix::errno::Errno::ENOENT) => {}
                Err(errno) => return Err(directory.error("remove a stale file from", errno)),
            }
        }
        Ok(None)
    }

    /// Takes the first seat after those whose leaders are dead or stopped, unless one is at work.
    pub fn take_role(&self) -> Result<Role> {
        let mut term = 0;
        loop {
            let name = self.seat_name(term);
            if self.directory.stat(self.seat_name(term + 1)).is_some() {
                term += 1;
            } else if self.directory.stat(name).is_none() {
                let (draft, fifo) = self.directory.draft_fifo()?;
                if draft.publish_if_first(name)? {
                    let group = Self { directory: self.directory.clone(), group: self.group };
                    return Ok(Role::Leader(Seat { group, term, fifo: Rc::new(fifo) }));
                }
            } else if let Answer::Present(bell) = self.directory.knock(name) {
                return Ok(Role::Follower(bell));
            } else {
                term += 1;
            }
        }
    }
}

impl Seat {
    pub fn fifo(&self) -> Weak<OwnedFd> {
        Rc::downgrade(&self.fifo)
    }

    /// An earlier leader died or stopped, perhaps with a lease published.
    pub fn has_predecessor(&self) -> bool {
        self.term > 0
    }

    pub fn is_superseded(&self) -> bool {
        let Self { group, term, .. } = self;
        [group.ruling_name(), group.seat_name(term + 1)]
            .into_iter()
            .any(|name| group.directory.stat(name).is_some())
    }

    /// `false` if another leader has ruled first.
    pub fn rule(&self, ruling: &Ruling) -> Result<bool> {
        let draft = self.group.directory.draft_file(&serde_json::to_vec(ruling).unwrap_or_default())?;
        draft.publish_if_first(self.group.ruling_name())
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        // A successor's followers find its seat by way of this one.
        if self.group.directory.stat(self.group.seat_name(self.term + 1)).is_none() {
            (0..=self.term).for_each(|term| self.group.directory.discard(self.group.seat_name(term)));
        }
    }
}

impl Claim {
    /// How a ruling names it.
    pub fn record_name(&self) -> String {
        Name::Lease(self.origin).to_string()
    }
}

fn record(ruling: &Ruling) -> Option<Origin> {
    let GroupOutcome::Granted { record, .. } = &ruling.outcome else { return None };
    match Name::parse(record.as_ref()?)? {
        Name::Lease(origin) => Some(origin),
        _ => None,
    }
}

impl Directory {
    fn read_ruling(&self, name: Name) -> Option<Ruling> {
        let ruling: Ruling = serde_json::from_slice(&self.open_file(name).ok()??.contents()).ok()?;
        let is_sound = match &ruling.outcome {
            GroupOutcome::Granted { grant, .. } => {
                grant.is_sound() && (grant.gpus.is_empty() || record(&ruling).is_some())
            }
            GroupOutcome::Refused { .. } => true,
        };
        is_sound.then_some(ruling)
    }

    fn live_lease(&self, origin: Origin) -> Result<Option<Lease>> {
        let Some(lease) = self.read_lease(origin)?.filter(|lease| !lease.unreadable) else { return Ok(None) };
        Ok(matches!(self.state(origin, &lease)?, State::Alive(_)).then_some(lease))
    }

    fn launcher_lives(&self, launcher: Option<ProcessId>, ruled: Timestamp) -> Option<Life> {
        match launcher.map_or(Presence::Unknown, |launcher| self.processes.presence(launcher)) {
            Presence::Alive(pid) => Some(Life::Process(pid)),
            Presence::Unknown if since(ruled) < UNSEEN_LAUNCHER_GRACE => Some(Life::Unwatched),
            _ => None,
        }
    }

    /// A group's lease outlives its leader only once a ruling names it.
    pub(super) fn launcher_life(&self, origin: Origin, lease: &Lease) -> Option<Life> {
        let ruling =
            self.read_ruling(Name::Ruling { boot: self.boot, group: stable_hash(lease.group.as_ref()?) })?;
        self.launcher_lives(ruling.launcher, ruling.since).filter(|_| record(&ruling) == Some(origin))
    }

    pub(super) fn ruling_is_spent(&self, name: Name) -> bool {
        self.read_ruling(name).is_some_and(|ruling| match record(&ruling) {
            Some(origin) => self.stat(Name::Lease(origin)).is_none(),
            None => self.launcher_lives(ruling.launcher, ruling.since).is_none(),
        })
    }
}
