//! A job's ranks on one node: the first to arrive claims for all, and the rest join its claim.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::acquire::{Held, Tenure, acquire};
use super::output;
use super::site::Site;
use crate::error::{Error, Result};
use crate::lease::bell::{ANSWER_TIME, Bell};
use crate::lease::claim::Claim;
use crate::lease::group::{Group, Role, Seat};
use crate::model::env;
use crate::model::grant::{Grant, GrantedGpu, GroupOutcome, Ruling};
use crate::model::lease::{FORMAT, Kind, Lease, ProcessId};
use crate::model::request::Request;
use crate::model::text::stable_hash;
use crate::plan::scope::Scope;
use crate::sys::{self, vigil::Wake};

/// Followers take turns to ring the leader, so that a large job rings no more often than a small one.
const RING_INTERVAL_PER_RANK: Duration = Duration::from_millis(50);

fn launcher(request: &Request, site: &Site) -> Option<ProcessId> {
    site.ledger.directory.processes.identify(request.task.as_ref()?.launcher_pid?)
}

/// What the ranks that claim together have in common; `None` for a process that claims alone.
pub fn group_key(request: &mut Request, site: &mut Site) -> Result<Option<String>> {
    let Some(task) = request.rank() else { return Ok(None) };
    let process = launcher(request, site)
        .filter(|_| task.launcher.weak_identity)
        .map(|process| (process.pid_ns, process.pid, process.start));
    let job = stable_hash(format!(
        "{} {} {:?} {process:?}",
        request.uid,
        task.launcher.name,
        task.launcher.identity(&request.env)
    ));
    let job = format!("{job:016x}");
    // A launch below a wrapped rank has the rank's variables, and only divides its lease.
    if request.env.text(env::LEASE).is_some() {
        let view = site.ledger.read()?;
        if Scope::of(request, &view.leases)
            .parent
            .and_then(|parent| parent.group.as_ref())
            .is_some_and(|key| key.starts_with(&job))
        {
            request.task = None;
            return Ok(None);
        }
    }
    // Ranks with different ceilings cannot be dealt from one set.
    let ceiling = stable_hash(format!("{:?} {:?}", request.env.get(env::MASK), request.named));
    Ok(Some(format!("{job}-{ceiling:016x}")))
}

pub fn obtain(request: &mut Request, site: &mut Site, tenure: &Tenure, key: &str) -> Result<Held> {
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
            GroupOutcome::Granted { grant, .. } => grant,
            GroupOutcome::Refused { status, leader, message } => {
                // The leader's rank is running gpuwrap a second time.
                if leader == request.place() {
                    output::say(&crate::model::text::join(
                        message.lines().map(crate::model::text::printable),
                        "\n",
                    ));
                }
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
    let ruling =
        |outcome| Ruling { format: FORMAT, launcher: launcher(request, site), since: sys::now(), outcome };
    match acquired {
        Ok(None) => Ok(None),
        Ok(Some(mut held)) => {
            let record = held.claim.as_ref().map(Claim::record_name);
            let stands = seat.rule(&ruling(GroupOutcome::Granted { record, grant: held.grant.clone() }))?;
            if let Some(a) = held.claim.take().filter(|_| stands) {
                Claim::leave_standing(a)
            }
            Ok(stands.then_some(held))
        }
        Err(Error::Interrupted) => Err(Error::Interrupted),
        Err(_) if seat.is_superseded() => Ok(None),
        Err(error) => {
            // The launcher may kill this rank as soon as another exits, so it speaks first.
            output::complain(&error);
            let (status, message) = (error.status(), output::message(&error).unwrap_or_default());
            seat.rule(&ruling(GroupOutcome::Refused { status, leader: request.place(), message }))?;
            Err(Error::Reported(status))
        }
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

fn check_agreement(request: &Request, grant: &Grant) -> Result<()> {
    let (count, each) = (request.count(), grant.gpus.len() / grant.deal.seats);
    if (count.min..=count.max).contains(&each) && (each == 0 || request.place() < grant.deal.ranks) {
        return Ok(());
    }
    Err(Error::Misuse(format!(
        "this job's first rank claimed {each} for each of {} ranks, and this one asks for {count}; give every rank the same -n, or --no-ranks",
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
