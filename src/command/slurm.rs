//! `gpuwrap slurm`: the three hooks. Their errors are printed, and end in status 0.

use std::time::Duration;

use super::acquire::{Tenure, obtain};
use super::site::Site;
use super::{output, verify};
use crate::cli::Hook;
use crate::error::{DriverError, Error, Result, UNHEALTHY};
use crate::input::{launcher, request};
use crate::lease::owners;
use crate::model::devices::{DeviceList, Numbering};
use crate::model::env::{self, Env};
use crate::model::flags::Setting;
use crate::model::lease::{Kind, Lease};
use crate::model::machine::{ComputeMode, Fault, Machine};
use crate::model::options::Verify;
use crate::model::policy::Policy;
use crate::model::request::Request;
use crate::model::scheduler::{STEP_MASK, slurm_scope};
use crate::model::text::printable;
use crate::model::units::show_size;
use crate::plan::environment::Outlook;
use crate::plan::scope::prolog_group;
use crate::probe::inventory::Depth;
use crate::report::{self, refusal};
use crate::sys::vigil::Vigil;

/// Long enough for the step before to end. A task must not hang in its prolog with no word.
const TASK_PATIENCE: Duration = Duration::from_secs(5);

pub fn run(hook: Hook, flags: &[Setting], env: Env, drain: bool) -> Result<u8> {
    if hook == Hook::TaskProlog {
        return task_prolog(flags, env).map(|()| 0);
    }
    let broken = match job_hook(hook, flags, env) {
        Err(error @ Error::Driver(_)) if !matches!(error, Error::Driver(DriverError::NoChild(_))) => {
            output::complain(&error);
            true
        }
        other => other?,
    };
    Ok(if broken && drain { UNHEALTHY } else { 0 })
}

fn task_prolog(flags: &[Setting], env: Env) -> Result<()> {
    let Some((task, pid)) = launcher::coming_task(&env)? else { return Ok(()) };
    let mut request = request::to_claim(flags, Vec::new(), env, |_| Ok(Some(task)))?;
    if request.rank().is_none() || request.job().is_none() {
        return Ok(());
    }
    request.options.timeout =
        Some(request.options.timeout.map_or(TASK_PATIENCE, |timeout| timeout.min(TASK_PATIENCE)));
    // A lock taken here would be gone before the task starts.
    let tenure = Tenure {
        kind: Kind::Reservation,
        pid: Some(pid),
        program: "srun".into(),
        group: prolog_group(&request),
        ..Tenure::default()
    };
    let held = obtain(&mut request, &tenure, &mut Vigil::default())?;
    let mut variables = Outlook::new(&request, &held.grant).variables(Some(held.lease_id()));
    variables.push((STEP_MASK.into(), request.env.text(env::MASK).unwrap_or_default()));
    output::print(&report::shell::task_prolog(&variables))?;
    if let Some(claim) = held.claim {
        claim.leave_standing();
    }
    Ok(())
}

/// The Prolog or the Epilog. Says whether one of the job's GPUs is broken.
fn job_hook(hook: Hook, flags: &[Setting], env: Env) -> Result<bool> {
    let scope = slurm_scope(&env).ok_or_else(|| {
        Error::Misuse("SLURM_JOB_ID is not set; this runs from slurm.conf's Prolog and Epilog".into())
    })?;
    // A bad policy must not leave the job's GPUs open to others, or its lease standing.
    let request = request::to_look(flags, env.clone()).or_else(|error| {
        output::complain(&error);
        request::with_policy(Policy::default(), flags, Vec::new(), env)
    })?;
    let mut vigil = Vigil::default();
    let mut site = Site::open(&request, &mut vigil)?;
    end_job_leases(&mut site, |lease| lease.scope() == scope)?;

    let Some(list) = [env::MASK, "SLURM_JOB_GPUS"].iter().find_map(|name| request.env.text(name)) else {
        return Ok(false);
    };
    let list: DeviceList = list.parse().map_err(Error::Misuse)?;
    if list.is_empty() {
        return Ok(false);
    }
    let mut machine = site.hardware.read(&request, Depth::Everything, site.vigil)?;
    let granted = list.resolve(&machine, Numbering::Node).map_err(Error::Misuse)?;
    if hook == Hook::Prolog {
        lease_to_job(&request, &mut site, &machine, &granted.gpus, scope)?;
    }
    let view = site.ledger.read()?;
    owners::trace(&mut machine, &view, &site.ledger.directory.processes, false);
    report_processes(&request, hook, &machine, &granted.gpus);

    granted
        .missing
        .iter()
        .for_each(|missing| output::say(&format!("GPU {missing} of this job is not on the node")));
    let mut broken = !granted.missing.is_empty();
    for &position in &granted.gpus {
        if let Some(reason) = fault(&request, &mut site, &machine, position)? {
            output::say(&format!("GPU {} of this job: {reason}", machine.gpus[position].label()));
            broken = true;
        }
    }
    Ok(broken)
}

fn end_job_leases(site: &mut Site, which: impl Fn(&Lease) -> bool) -> Result<()> {
    let view = site.ledger.read()?;
    view.leases
        .iter()
        .filter(|lease| lease.kind == Kind::Job && which(lease))
        .try_for_each(|lease| site.ledger.end(&view, lease))
}

/// Slurm has decided, so this lease is published whoever else is there.
fn lease_to_job(
    request: &Request,
    site: &mut Site,
    machine: &Machine,
    positions: &[usize],
    scope: String,
) -> Result<()> {
    let uuids: Vec<String> =
        positions.iter().map(|&at| machine.gpus[at].uuid.clone()).filter(|uuid| !uuid.is_empty()).collect();
    let lease = Lease {
        kind: Kind::Job,
        uid: request.env.number("SLURM_JOB_UID").map_or(request.uid, |uid| uid as u32),
        program: scope.clone(),
        job: Some(scope.clone()),
        uuids: uuids.clone(),
        ..Lease::default()
    };
    site.ledger.directory.publish(lease)?.leave_standing();
    // Slurm gives a whole GPU to one job at a time, so another job's lease on it has missed its Epilog.
    let shared = request.job().is_some_and(|job| job.shared);
    end_job_leases(site, |other| {
        !shared && other.scope() != scope && uuids.iter().any(|uuid| other.holds(uuid))
    })
}

fn report_processes(request: &Request, hook: Hook, machine: &Machine, positions: &[usize]) {
    let what = if hook == Hook::Prolog { "is already" } else { "is left" };
    for gpu in positions.iter().map(|&at| &machine.gpus[at]) {
        for process in gpu.compute_processes().filter(|process| !process.ending) {
            let (program, memory) = (
                printable(process.program.as_deref().unwrap_or("unknown")),
                show_size(process.memory.unwrap_or(0)),
            );
            output::inform(
                request,
                &format!("process {} ({program}, {memory}) {what} on GPU {}", process.pid, gpu.label()),
            );
        }
    }
}

/// What is truly wrong with the GPU. Being busy is not.
fn fault(request: &Request, site: &mut Site, machine: &Machine, position: usize) -> Result<Option<String>> {
    let gpu = &machine.gpus[position];
    if let Some(fault) = gpu.fault {
        return Ok(matches!(fault, Fault::Lost(_) | Fault::NeedsReset).then(|| refusal::fault(fault)));
    }
    let can_try =
        request.options.verify == Verify::Always && !gpu.is_touched() && gpu.mode != ComputeMode::Prohibited;
    if !can_try || verify::context_fits(request, site, machine, position)? {
        return Ok(None);
    }
    Ok(site
        .failures
        .pop()
        .filter(|(_, failure)| !failure.passes())
        .map(|(_, failure)| refusal::context_failure(failure)))
}
