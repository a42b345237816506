//! A job's ranks on one node: the first to arrive claims for all, and the rest join its claim.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::acquire::{Held, Tenure, acquire};
use super::output;
use super::site::Site;
use crate::error::{Error, Result};
use crate::input::{self, policy, policy::SITE_POLICY};
use crate::lease::bell::{ANSWER_TIME, Bell};
use crate::lease::claim::Claim;
use crate::lease::group::{Group, Role, Seat};
use crate::model::env::{self, Env};
use crate::model::grant::{Grant, GrantedGpu, GroupOutcome, Ruling};
use crate::model::launchers::Task;
use crate::model::lease::{FORMAT, Kind, Lease, ProcessId};
use crate::model::request::Request;
use crate::model::scheduler::STEP_MASK;
use crate::model::text::{self, stable_hash};
use crate::plan::scope::{Scope, prolog_group, task_scope};
use crate::sys;
use crate::sys::vigil::{Vigil, Wake};

/// Followers take turns to ring the leader, so that a large job rings no more often than a small one.
const RING_INTERVAL_PER_RANK: Duration = Duration::from_millis(50);

fn launcher(request: &Request, site: &Site) -> Option<ProcessId> {
    site.ledger.directory.processes.identify(request.task.as_ref()?.launcher_pid?)
}

/// What the tasks of one job have in common.
fn job_key(request: &Request, site: &Site, task: &Task) -> String {
    let process = launcher(request, site)
        .filter(|_| task.launcher.weak_identity)
        .map(|process| (process.pid_ns, process.pid, process.start));
    let identity = task.launcher.identity(&request.env);
    format!(
        "{:016x}",
        stable_hash(format!("{} {} {identity:?} {process:?}", request.uid, task.launcher.name))
    )
}

/// What the ranks that claim together have in common; `None` for a process that claims alone.
pub fn group_key(request: &mut Request, site: &mut Site) -> Result<Option<String>> {
    let Some(task) = &request.task else { return Ok(None) };
    let job = job_key(request, site, task);
    // A launch below a wrapped task has the task's variables, and only divides its lease.
    if request.env.text(env::LEASE).is_some() {
        let view = site.ledger.read()?;
        let is_this_tasks = |parent: &Lease| {
            task.local_size == 1
                || parent.group.as_ref().is_some_and(|key| key.starts_with(&job))
                || task_scope(request).is_some_and(|scope| parent.is_within(&scope))
        };
        match Scope::of(request, &view.leases).parent {
            Some(parent) if parent.group.is_some() && parent.group == prolog_group(request) => {
                undo_task_prolog(request);
            }
            Some(parent) if is_this_tasks(parent) => (request.task, request.bound) = (None, false),
            _ => {}
        }
    }
    // Ranks with different ceilings cannot be dealt from one set.
    let ceiling = stable_hash(format!("{:?} {:?}", request.env.get(env::MASK), request.named));
    Ok(request.rank().map(|_| format!("{job}-{ceiling:016x}")))
}

/// The hook dealt without knowing the task's options, so a wrapped task starts again from Slurm's mask.
fn undo_task_prolog(request: &mut Request) {
    let env = &mut request.env;
    let is_hooks = [env::INDICES, env::UUIDS].iter().any(|list| env.get(list) == env.get(env::MASK));
    if is_hooks {
        env.apply(&vec![(env::MASK.into(), env.text(STEP_MASK)), (env::LEASE.into(), None)]);
    } else {
        request.task = None;
    }
    request.bound = false;
}

pub fn obtain(request: &mut Request, site: &mut Site, tenure: &Tenure, key: &str) -> Result<Held> {
    let key = tenure.group.as_deref().unwrap_or(key);
    let tenure = Tenure { group: Some(key.into()), ..tenure.clone() };
    let mut own_plan = None;
    loop {
        let group = Group::new(&site.ledger.directory, key);
        let Some((ruling, lease)) = group.ruling()? else {
            match group.take_role()? {
                Role::Leader(seat) => {
                    own_plan = lead(request, site, &tenure, &seat)?.and_then(|held| held.plan)
                }
                Role::Follower(bell) => follow(request, site, bell)?,
            }
            continue;
        };
        let grant = match ruling.outcome {
            GroupOutcome::Granted { terms: theirs, .. } if theirs != terms(request) => {
                return Err(Error::Misuse(
                    "this job's ranks claim together, and their --devices, --exclude, --model, --mem or --share \
                     differ; give all the same, or add --no-ranks so that each claims alone"
                        .into(),
                ));
            }
            GroupOutcome::Granted { grant, .. } => grant,
            GroupOutcome::Refused { status, leader, message } => {
                repeat_refusal(request, leader, &message);
                return Err(Error::Reported(status));
            }
        };
        check_agreement(request, &grant)?;
        let claim = lease.as_ref().map(|lease| join(request, site, &tenure, &grant, lease)).transpose()?;
        // The member's record must stand before the group's is seen to be alive.
        if lease.is_none() || group.ruling()?.and_then(|(_, lease)| lease) == lease {
            return Ok(Held { grant, claim, plan: own_plan });
        }
    }
}

/// Claims for the group and publishes the ruling. `None` if another leader's stands.
fn lead(request: &mut Request, site: &mut Site, tenure: &Tenure, seat: &Seat) -> Result<Option<Held>> {
    site.vigil.seat = seat.fifo();
    if seat.has_predecessor() {
        let view = site.ledger.read()?;
        for stale in view
            .leases
            .iter()
            .filter(|lease| lease.kind == Kind::Group && lease.group == tenure.group && !seat.is_superseded())
        {
            site.ledger.end(&view, stale)?;
        }
    }
    let acquired =
        acquire(request, site, &Tenure { kind: Kind::Group, duration: None, ..tenure.clone() }, Some(seat));
    match acquired {
        Ok(mut held) => {
            let record = held.claim.as_ref().map(Claim::record_name);
            let stands = rule(
                request,
                site,
                seat,
                GroupOutcome::Granted { record, grant: held.grant.clone(), terms: terms(request) },
            )?;
            if let Some(claim) = held.claim.take().filter(|_| stands) {
                claim.leave_standing();
            }
            Ok(stands.then_some(held))
        }
        Err(Error::Interrupted) => Err(Error::Interrupted),
        Err(error) if matches!(error, Error::Superseded) || seat.is_superseded() => Ok(None),
        Err(error) => {
            refuse(request, site, seat, &error);
            Err(Error::Reported(error.status()))
        }
    }
}

/// `false` if another leader has ruled first.
fn rule(request: &Request, site: &Site, seat: &Seat, outcome: GroupOutcome) -> Result<bool> {
    seat.rule(&Ruling { format: FORMAT, launcher: launcher(request, site), since: sys::now(), outcome })
}

fn refuse(request: &Request, site: &Site, seat: &Seat, error: &Error) {
    // The launcher may kill this rank as soon as another exits, so it speaks first.
    output::complain(error);
    let (status, message) = (error.status(), output::message(error).unwrap_or_default());
    // With no ruling, the next rank finds the same error for itself.
    let _ = rule(request, site, seat, GroupOutcome::Refused { status, leader: request.place(), message });
}

/// The leader's rank speaks again if it runs gpuwrap a second time.
fn repeat_refusal(request: &Request, leader: usize, message: &str) {
    if leader == request.place() {
        output::say(&text::join(message.lines().map(text::printable), "\n"));
    }
}

/// Prints an error. Of a node's ranks that meet the same one, only the first does.
pub fn complain(error: &Error, env: Env) {
    if !complain_in_turn(error, env).is_ok_and(|said| said) {
        output::complain(error);
    }
}

/// `false` if this process is no rank.
fn complain_in_turn(error: &Error, env: Env) -> Result<bool> {
    let Some(message) = output::message(error) else { return Ok(true) };
    let Some(task) = input::launcher::task(&env)?.filter(|task| task.local_size > 1) else {
        return Ok(false);
    };
    // The user's policy may be what is wrong, and only the site's can move the lease directory.
    let policy = policy::load(&env, Some(SITE_POLICY.as_ref())).unwrap_or_default();
    let request =
        Request { task: Some(task.clone()), ..input::request::with_policy(policy, &[], Vec::new(), env)? };
    let mut vigil = Vigil::default();
    let mut site = Site::open(&request, &mut vigil)?;
    let group = Group::new(&site.ledger.directory, &format!("{} {message}", job_key(&request, &site, &task)));
    loop {
        match group.ruling()?.map(|(ruling, _)| ruling.outcome) {
            Some(GroupOutcome::Refused { leader, .. }) => repeat_refusal(&request, leader, &message),
            Some(GroupOutcome::Granted { .. }) => return Ok(false),
            None => match group.take_role()? {
                Role::Leader(seat) if seat.is_superseded() => continue,
                Role::Leader(seat) => refuse(&request, &site, &seat, error),
                Role::Follower(bell) => {
                    follow(&request, &mut site, bell)?;
                    continue;
                }
            },
        }
        return Ok(true);
    }
}

/// Sleeps until the leader rules or dies, or until it is time to see whether it has stopped.
fn follow(request: &Request, site: &mut Site, mut bell: Bell) -> Result<()> {
    let patience = ANSWER_TIME * 2 + RING_INTERVAL_PER_RANK * request.place() as u32;
    if site.vigil.wait(&[bell.fifo.as_fd()], Instant::now() + patience)? == Wake::Timeout {
        bell.ring();
        site.vigil.wait(&[bell.fifo.as_fd()], Instant::now() + ANSWER_TIME + RING_INTERVAL_PER_RANK)?;
    }
    Ok(())
}

/// The options that say which GPUs will do.
fn terms(request: &Request) -> u64 {
    let options = &request.options;
    let lists = [&options.devices, &options.exclude].map(|list| list.as_ref().map(|list| &list.text));
    stable_hash(format!("{lists:?} {:?} {:?} {}", options.model, options.mem, options.share))
}

fn check_agreement(request: &Request, grant: &Grant) -> Result<()> {
    let (count, each) = (request.count(), grant.gpus.len() / grant.deal.seats);
    if (count.min..=count.max).contains(&each) && (each == 0 || request.place() < grant.deal.ranks) {
        return Ok(());
    }
    Err(Error::Misuse(format!(
        "this job has claimed {} for each of its {} ranks, and this launch asks for {count}; \
         give every launch in the job the same -n",
        text::counted(each, "GPU"),
        grant.deal.ranks
    )))
}

/// Publishes this rank's own lease, inside the group's.
fn join(request: &Request, site: &Site, tenure: &Tenure, grant: &Grant, group: &Lease) -> Result<Claim> {
    let own_share = |gpu: &GrantedGpu| GrantedGpu {
        budget: gpu.budget.map(|budget| budget / grant.deal.crowd() as u64),
        ..gpu.clone()
    };
    let gpus: Vec<GrantedGpu> = grant.seen_by(request.place()).0.iter().map(own_share).collect();
    let within = group.within.iter().chain([&group.id]).cloned().collect();
    site.ledger.directory.publish(tenure.record(site, &gpus, within)?)
}
