//! Finds the lease that each process on a GPU runs under, and the pid that each lease and waiter has in our
//! namespace.

use std::collections::HashMap;

use crate::lease::ledger::LeaseSnapshot;
use crate::lease::name::Origin;
use crate::lease::record::{Lease, LeaseKind, Life, ProcessId};
use crate::lease::workers;
use crate::machine::{GpuProcess, Machine};
use crate::policy::env;
use crate::queue::waiter::Queued;
use crate::sys::processes::{Presence, Processes};

/// Fills in each process's lease, program and user.
pub fn trace(machine: &mut Machine, snapshot: &LeaseSnapshot, processes: &Processes) {
    for gpu in &mut machine.gpus {
        trace_on(&gpu.uuid, &mut gpu.processes, snapshot, processes);
    }
}

/// Does the same for some processes of the GPU with this UUID.
pub fn trace_on(uuid: &str, listed: &mut [GpuProcess], snapshot: &LeaseSnapshot, processes: &Processes) {
    let mut by_pid: HashMap<u32, &Lease> = HashMap::new();
    for (lease, (_, life)) in snapshot.leases.iter().zip(&snapshot.holds) {
        // If one process has several leases, the latest is the innermost.
        if let Life::Process(pid) = life {
            by_pid.insert(*pid, lease);
        }
    }
    for process in listed.iter_mut().filter(|process| process.pid != 0) {
        let Some(stat) = processes.stat(process.pid) else {
            // Under hidepid the ancestors cannot be read, so only a lease's first process can be
            // recognised.
            process.lease = by_pid.get(&process.pid).map(|lease| lease.id.clone());
            continue;
        };
        process.uid = processes.owner(process.pid);
        process.ending = stat.is_exiting();
        let ancestor = || processes.lineage(process.pid).find_map(|stat| by_pid.get(&stat.pid).copied());
        let marked = || {
            let mark = processes.lock_limit(process.pid)?;
            snapshot.leases.iter().rfind(|lease| workers::mark_of(lease.process) == mark)
        };
        // A container's process has neither. Reading its variables can block, so only a budget is worth it.
        let tagged = || {
            snapshot.leases.iter().find_map(|lease| lease.budget(uuid))?;
            let id = processes.environment(process.pid).text(env::LEASE)?;
            snapshot.leases.iter().find(|lease| lease.id == id)
        };
        let is_its_job = |lease: &&Lease| lease.kind == LeaseKind::Job && Some(lease.uid) == process.uid;
        let job = || snapshot.leases.iter().filter(is_its_job).find(|lease| lease.holds(uuid));
        let find = || ancestor().or_else(marked).or_else(tagged).or_else(job);
        let lease = if snapshot.leases.is_empty() { None } else { find() };
        process.lease = lease.map(|lease| lease.id.clone());
        process.program = Some(stat.name);
    }
}

/// Gives each lease and waiter the pid that its process has here, since a container numbers its own from 1.
/// A process that cannot be seen from here gets 0, so that nobody kills another in its place.
pub fn translate_pids(snapshot: &mut LeaseSnapshot, queued: &mut [Queued], processes: &Processes) {
    let pid_here = |process: ProcessId| {
        if process.pid_ns == processes.me.pid_ns {
            return process.pid;
        }
        match processes.presence(process) {
            Presence::Alive(pid) => pid,
            Presence::Gone | Presence::Unknown => 0,
        }
    };
    for lease in &mut snapshot.leases {
        lease.process.pid = pid_here(lease.process);
    }
    let origins: HashMap<u64, Origin> =
        snapshot.waiters.iter().map(|entry| (entry.origin.id, entry.origin)).collect();
    for Queued { waiter, .. } in queued {
        if let Some(origin) = origins.get(&waiter.id) {
            waiter.pid = pid_here(origin.process(processes.me));
        }
    }
}
