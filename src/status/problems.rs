//! Finds what `status` points out: use that the leases do not explain, and leases that nothing uses.

use std::collections::HashMap;
use std::time::Duration;

use serde::Serialize;

use crate::choose::availability::used_by;
use crate::choose::scope::Scope;
use crate::lease::record::{Lease, LeaseKind};
use crate::machine::{Gpu, GpuProcess, Machine};
use crate::output::viewer::{Viewer, short_id};
use crate::policy::units::{Timestamp, age, show_size};

/// This is longer than a job takes to load its data and make a context.
const UNUSED_AFTER: Duration = Duration::from_secs(600);
const IDLE_AFTER: Duration = Duration::from_secs(3600);

#[derive(Serialize)]
pub struct Problem {
    /// Scripts rely on this name.
    kind: &'static str,
    pub detail: String,
}

/// `orphaned` lists the ids of the leases that only a leftover process keeps alive.
pub fn find(machine: &Machine, leases: &[Lease], orphaned: &[&str], viewer: Viewer) -> Vec<Problem> {
    let by_id: HashMap<&str, &Lease> = leases.iter().map(|lease| (lease.id.as_str(), lease)).collect();
    let outermost = Scope::inside(Vec::new(), leases).outermost();
    // A process that is hidden from here cannot be traced to its lease, and neither can another user's
    // detached worker.
    let may_be_its_own = |lease: &Lease, process: &GpuProcess| {
        process.uid.is_none_or(|uid| uid == lease.uid && orphaned.contains(&lease.id.as_str()))
    };
    let mut found = Vec::new();
    let mut report = |kind, detail| found.push(Problem { kind, detail });
    for gpu in &machine.gpus {
        let label = gpu.label();
        let holders: Vec<&Lease> = outermost.iter().copied().filter(|lease| lease.holds(&gpu.uuid)).collect();
        let is_in_group_here = |lease: &Lease| {
            holders.iter().any(|holder| holder.kind == LeaseKind::Group && lease.is_within(&holder.id))
        };
        for process in gpu.job_processes().filter(|it| !it.ending && !it.is_mps_server()) {
            let start = || format!("GPU {label}: {}", viewer.process(process));
            match process.lease.as_deref().and_then(|id| by_id.get(id)) {
                None if holders.iter().any(|lease| may_be_its_own(lease, process)) => {}
                None => report("outside", format!("{} is outside any lease", start())),
                Some(lease) if lease.holds(&gpu.uuid) || is_in_group_here(lease) => {}
                Some(lease) => {
                    let lease = title(lease, viewer);
                    report("strayed", format!("{} runs outside the GPUs of its {lease}", start()));
                }
            }
        }
        let shows_no_user = holders.is_empty() && gpu.compute_processes().next().is_none();
        if shows_no_user && gpu.is_touched() && gpu.fault.is_none() {
            let memory = show_size(gpu.compute_memory());
            report("outside", format!("GPU {label}: processes that cannot be seen from here use {memory}"));
        }
        for lease in holders.into_iter().filter(|lease| !lease.unreadable) {
            let used = used_by(gpu, lease, &by_id);
            if let Some(budget) = lease.budget(&gpu.uuid).filter(|&budget| used > budget) {
                let excess = format!("{}, over its budget of {}", show_size(used), show_size(budget));
                report("over-budget", format!("GPU {label}: {} uses {excess}", title(lease, viewer)));
            }
            let is_unused = !gpu.is_touched() && used == 0 && gpu.memory.is_some();
            if is_unused && age(lease.since, viewer.now) >= UNUSED_AFTER {
                let (lease, time) = (title(lease, viewer), viewer.age(lease.since));
                report("unused", format!("GPU {label} sits unused; {lease} has held it for {time}"));
            }
        }
    }
    for lease in leases {
        let id = short_id(lease);
        if lease.unreadable {
            let cause = title(lease, viewer) + " cannot be read, so every GPU is treated as taken";
            report("unreadable", format!("{cause}; to end it: gpuwrap release --force {id}"));
        } else if orphaned.contains(&lease.id.as_str()) {
            let cause = "the job has ended, but a process that it started still holds the lease";
            report("orphaned", format!("{}: {cause}; to end it: gpuwrap release {id}", title(lease, viewer)));
        }
    }
    found
}

pub fn suspect(gpu: &Gpu) -> Problem {
    let cause = "it refused a CUDA context, so jobs skip it until a test of it works";
    Problem { kind: "suspect", detail: format!("GPU {}: {cause}", gpu.label()) }
}

/// `since` is when the job's sampler last saw it work, if it now finds it idle.
pub fn idle(lease: &Lease, since: Option<Timestamp>, viewer: Viewer) -> Option<Problem> {
    let time = viewer.age(since.filter(|&since| age(since, viewer.now) >= IDLE_AFTER)?);
    let detail =
        format!("{} holds memory, and has done no work on its GPUs for {time}", title(lease, viewer));
    Some(Problem { kind: "idle", detail })
}

fn title(lease: &Lease, viewer: Viewer) -> String {
    format!("lease {} of {}", short_id(lease), viewer.holder(lease))
}
