//! A launch's doorbell: a FIFO that wakes it, and shows others whether it is alive and running.

use std::os::fd::OwnedFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::directory::{Directory, modified, since};
use super::name::Name;
use crate::sys;

/// Nothing tells others of a SIGSTOP, so a ring that stays unanswered this long must.
pub const ANSWER_TIME: Duration = Duration::from_millis(250);

pub(super) enum Answer {
    Gone,
    Silent,
    Present(Bell),
}

/// The ringing end. It polls as broken once the owner has closed the other.
pub struct Bell {
    pub fifo: OwnedFd,
    /// It has been rung, and the answer is not yet overdue.
    pub ringing: bool,
}

impl Bell {
    /// A second ring would renew the FIFO's time, which says how long the first has waited.
    pub fn ring(&mut self) {
        if !self.ringing {
            self.ringing = nix::unistd::write(&self.fifo, b"!").is_ok();
        }
    }
}

impl Directory {
    pub(super) fn knock(&self, name: Name) -> Answer {
        self.knock_patiently(name, || false)
    }

    /// An owner that only waits for a CPU is not silent, however late it is.
    pub(super) fn knock_patiently(&self, name: Name, is_runnable: impl FnOnce() -> bool) -> Answer {
        match self.open_any(name, OFlag::O_WRONLY) {
            Ok((fifo, stat)) if stat.st_mode & libc::S_IFMT == libc::S_IFIFO => {
                let ringing = sys::unread_bytes(&fifo) > 0;
                // The time is read again, since the ring may have come after the first reading.
                let overdue =
                    || nix::sys::stat::fstat(&fifo).is_ok_and(|stat| since(modified(&stat)) > ANSWER_TIME);
                // It may have answered and gone back to sleep before its state was read.
                let is_silent = ringing && overdue() && !is_runnable() && sys::unread_bytes(&fifo) > 0;
                if is_silent { Answer::Silent } else { Answer::Present(Bell { fifo, ringing }) }
            }
            // Our own lack of descriptors says nothing of its owner.
            Err(Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM) => Answer::Silent,
            _ => Answer::Gone,
        }
    }
}
