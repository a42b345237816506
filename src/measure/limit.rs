//! Ends all of a job's processes at its time limit.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nix::libc::{SIGCONT, SIGKILL, SIGTERM};
use nix::unistd::Pid;

use crate::launch::request::GRACE;
use crate::mps::keeper;
use crate::sys;
use crate::sys::parent;
use crate::sys::processes::Processes;

/// A process that outlives SIGKILL for this long is another user's, or is stuck in the kernel.
const DYING_TIME: Duration = Duration::from_secs(5);

pub struct Limit {
    pub deadline: Instant,
    /// These children of gpuwrap are not the job's.
    pub others: Vec<u32>,
    /// If gpuwrap began with children, it adopts their orphans too. Those lack the job's mark, and have this.
    others_mark: Option<u64>,
    terminated_at: Option<Instant>,
}

impl Limit {
    /// This must be called before the command is forked.
    pub fn new(limit: Duration) -> Self {
        let others = Processes::new().children(std::process::id());
        let others_mark = sys::lock_limit(0).ok().filter(|_| !others.is_empty());
        Self { deadline: Instant::now() + limit, others, others_mark, terminated_at: None }
    }

    pub fn has_struck(&self) -> bool {
        self.terminated_at.is_some()
    }

    pub fn next_step(&self) -> Option<Instant> {
        Some(self.terminated_at.map_or(self.deadline, |at| at + GRACE)).filter(|&at| at > Instant::now())
    }

    /// Sends the signals that are due. `command` is `None` once it has ended.
    pub fn enforce(&mut self, command: Option<Pid>) {
        let signals: &[i32] = match self.terminated_at {
            None if self.deadline <= Instant::now() => &[SIGTERM, SIGCONT],
            Some(at) if at.elapsed() >= GRACE => &[SIGKILL],
            _ => return,
        };
        let mut processes = self.processes();
        processes.extend(command.filter(|command| !processes.contains(command)));
        self.terminated_at.get_or_insert_with(Instant::now);
        signals.iter().for_each(|&signal| processes.iter().for_each(|&pid| parent::send(pid, signal)));
    }

    /// gpuwrap must outlast the workers that the command leaves, or nobody would end them.
    pub fn has_workers(&self) -> bool {
        self.terminated_at.is_none_or(|at| at.elapsed() < GRACE + DYING_TIME) && !self.processes().is_empty()
    }

    /// gpuwrap adopts orphans, so the job's processes are all below it.
    fn processes(&self) -> Vec<Pid> {
        let (processes, mut children) = (Processes::new(), HashMap::<u32, Vec<u32>>::new());
        for stat in processes.all().filter_map(|pid| processes.stat(pid)) {
            let is_other = self.others.contains(&stat.pid)
                || self.others_mark.is_some_and(|mark| sys::lock_limit(stat.pid) == Ok(mark));
            // A nested launch may have started the keeper of an MPS daemon, which other jobs use too.
            let is_keeper = stat.name.as_bytes() == keeper::PROCESS_NAME.to_bytes();
            if !stat.has_ended() && !is_keeper && !is_other {
                children.entry(stat.parent).or_default().push(stat.pid);
            }
        }
        let (mut found, mut pending) = (Vec::new(), vec![std::process::id()]);
        while let Some(below) = pending.pop().map(|pid| children.remove(&pid).unwrap_or_default()) {
            found.extend(below.iter().map(|&pid| Pid::from_raw(pid as i32)));
            pending.extend(below);
        }
        found
    }
}
