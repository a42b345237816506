//! The plan for one launch: the value that a launch acts on and that `explain` prints.

mod award;
mod limits;

use std::rc::Rc;

use self::award::broken_pairs;
use self::limits::user_limit;
use super::bounds::{self, Bounds};
use super::deal::{self, fill};
use super::preference::{Criterion, Preference};
use super::supply::Situation;
use crate::model::grant::{Deal, Grant};
use crate::model::machine::{ComputeMode, Gpu, Machine};
use crate::model::options::Peers;
use crate::model::queue::{Pool, Wish};
use crate::model::refusal::{Cause, ContextFailure, Obstacle, Refusal, Source, Verdict};
use crate::model::request::Request;
use crate::model::topology::{Link, Topology, Trial, pairs};
use crate::model::warning::{Remark, Warning};

/// What a launch has learnt besides the machine and its leases.
#[derive(Clone, Copy, Debug, Default)]
pub struct Known<'a> {
    /// GPUs that earlier waiters could use.
    pub kept: &'a [String],
    /// GPUs on which this launch failed to make a context.
    pub failures: &'a [(String, ContextFailure)],
    pub cuda_order: Option<&'a [String]>,
    /// Also work out why the chosen set won.
    pub explain: bool,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub outcome: Result<Choice, Cause>,
    pub verdicts: Vec<Verdict>,
    pub warnings: Vec<Warning>,
    /// What it tells the queue if it waits.
    pub wish: Wish,
    /// The answer may change once the topology is read.
    pub needs_topology: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Choice {
    pub grant: Grant,
    /// The grant's GPUs, as positions.
    pub positions: Vec<usize>,
    /// Each pair that one process sees.
    pub links: Vec<(usize, usize, Link)>,
    /// The GPUs that need a real context first.
    pub doubted: Vec<usize>,
    /// The pairs that need a trial first.
    pub untried: Vec<(usize, usize)>,
    pub runner_up: Option<(Vec<usize>, Criterion)>,
    pub remarks: Vec<Remark>,
}

impl Plan {
    /// The plan of a launch that needs no look at the machine.
    pub fn without_machine(request: &Request) -> Option<Self> {
        let count = request.count();
        let outcome = match bounds::inherited(request) {
            _ if count.max == 0 => Ok(Choice::default()),
            Err(Cause::NoGpuAllowed { .. } | Cause::Unallocated) if count.min == 0 => Ok(Choice::default()),
            Err(cause @ (Cause::NoGpuAllowed { .. } | Cause::Unallocated)) => Err(cause),
            _ => return None,
        };
        Some(Self::of(outcome))
    }

    fn of(outcome: Result<Choice, Cause>) -> Self {
        Self {
            outcome,
            verdicts: Vec::new(),
            warnings: Vec::new(),
            wish: Wish::default(),
            needs_topology: false,
        }
    }

    /// The same plan, once its checks have passed.
    pub fn verified(mut self) -> Self {
        if let Ok(choice) = &mut self.outcome {
            let tried = choice.links.iter_mut().filter(|(a, b, _)| choice.untried.contains(&(*a, *b)));
            tried.for_each(|(_, _, link)| link.trial = Trial::Enabled);
            (choice.doubted, choice.untried) = (Vec::new(), Vec::new());
        }
        self
    }

    pub fn refusal(&self) -> Option<Refusal> {
        let cause = self.outcome.as_ref().err()?.clone();
        Some(Refusal { cause, verdicts: self.verdicts.clone() })
    }
}

pub fn plan(request: &Request, situation: &Situation, known: Known) -> Plan {
    let machine = situation.machine;
    let mut planner = Planner {
        request,
        situation,
        known,
        bounds: Bounds::default(),
        obstacles: vec![None; machine.gpus.len()],
        topology: None,
        wish: Wish::default(),
        needs_topology: false,
    };
    let outcome = planner.decide();
    // Where it is not known which GPUs are allowed, none is usable.
    let unjudged = match outcome {
        Err(Cause::BadList { source, .. }) => Some(Obstacle::NotIn(source)),
        Err(Cause::NoGpuAllowed { .. }) => Some(Obstacle::NotIn(Source::Mask)),
        Err(Cause::Unallocated | Cause::UnknownAllocation) => Some(Obstacle::NotIn(Source::Scheduler)),
        _ => None,
    };
    let verdict = |(gpu, obstacle): (&Gpu, Option<Obstacle>)| Verdict {
        index: gpu.index,
        label: gpu.label(),
        uuid: gpu.uuid.clone(),
        name: gpu.name.clone(),
        memory: gpu.memory.filter(|_| !gpu.memory_assumed),
        touched: gpu.is_touched(),
        display: gpu.display,
        obstacle: obstacle.or(gpu.fault.map(Obstacle::Fault)).or(unjudged.clone()),
    };
    Plan {
        outcome,
        verdicts: machine.gpus.iter().zip(planner.obstacles).map(verdict).collect(),
        warnings: planner.bounds.warnings,
        wish: planner.wish,
        needs_topology: planner.needs_topology
            && machine.topology.is_none()
            && request.options.peers != Peers::Off,
    }
}

/// Whether a grant is still right, given the leases that others published meanwhile.
pub fn still_fits(request: &Request, situation: &Situation, choice: &Choice) -> bool {
    let mut held = situation.scope.held_by(request.uid);
    let before = held.len();
    held.extend(choice.grant.gpus.iter().map(|gpu| gpu.uuid.as_str()));
    let is_free = |&at: &usize| {
        let need = need(request, situation.machine, at, choice.grant.deal);
        situation.obstacle(at, request.options.share, need).is_none()
    };
    choice.positions.iter().all(is_free)
        && user_limit(request, situation).is_none_or(|limit| held.len() <= limit.max(before))
}

/// Bytes for all the ranks on one GPU.
fn need(request: &Request, machine: &Machine, position: usize, deal: Deal) -> u64 {
    request.need(machine.gpus[position].total()).saturating_mul(deal.crowd() as u64)
}

struct Planner<'a> {
    request: &'a Request,
    situation: &'a Situation<'a>,
    known: Known<'a>,
    bounds: Bounds,
    obstacles: Vec<Option<Obstacle>>,
    topology: Option<Topology>,
    wish: Wish,
    needs_topology: bool,
}

impl Planner<'_> {
    fn decide(&mut self) -> Result<Choice, Cause> {
        let (request, situation) = (self.request, self.situation);
        self.bounds = Bounds::of(request, situation.machine, &situation.scope, self.known.cuda_order)?;
        self.topology = self.topology_with_bans()?;
        self.bar_unfit(Deal::default());
        let limit = self.tightest_limit();
        let capacity = self.bounds.allowed().len().min(limit.map_or(usize::MAX, |(_, limit)| limit));
        let deal = deal::deal(request, capacity)?;
        self.bar_unfit(deal);

        let count = request.count();
        let (allowed, least) = (self.bounds.allowed(), deal.seats * count.min);
        if allowed.len() < least {
            return Err(Cause::TooFew { need: least, have: allowed.len(), for_ranks: deal.seats > 1 });
        }
        if let Some((key, limit)) = limit.filter(|&(_, limit)| limit < least) {
            return Err(Cause::OverLimit { key, limit, need: least, for_ranks: deal.seats > 1 });
        }

        let free = self.free_now(&allowed, deal);
        let (pool, most) = self.within_user_limit(&free);
        let most = count.max.min(most.min(capacity) / deal.seats);
        self.needs_topology =
            deal::seen(deal, most.max(count.min)) > 1 || (pool.len() > least && self.unleased() > 2);
        self.wish = self.wish_for(&allowed, deal);
        for each in (count.min.max(1)..=most).rev() {
            if let Some(chosen) = fill(self.preference(false), &pool, deal, each) {
                let remarks = self.remarks(chosen.len(), free.len(), limit, each < most);
                return Ok(Choice { remarks, ..self.grant(chosen, &pool, deal) });
            }
        }
        if count.min == 0 { Ok(Choice::default()) } else { Err(self.shortage(&allowed, &free, deal, most)) }
    }

    fn preference(&self, in_principle: bool) -> Preference<'_> {
        let (request, situation, topology) = (self.request, self.situation, self.topology.as_ref());
        Preference { request, situation, topology, seen_together: true, in_principle }
    }

    fn topology_with_bans(&self) -> Result<Option<Topology>, Cause> {
        let machine = self.situation.machine;
        let mut topology = machine.topology.clone().filter(|_| self.request.options.peers != Peers::Off);
        if let Some(topology) = &mut topology {
            for pair in &self.request.settings.banned_pairs {
                let gpus = bounds::resolve(pair, Source::Policy("banned_pairs"), machine)?;
                pairs(&gpus).for_each(|(a, b)| topology.record(a, b, Trial::Banned));
            }
        }
        Ok(topology)
    }

    fn failure(&self, position: usize) -> Option<ContextFailure> {
        let uuid = &self.situation.machine.gpus[position].uuid;
        self.known.failures.iter().find(|(failed, _)| failed == uuid).map(|&(_, failure)| failure)
    }

    /// Bars the GPUs that could not serve this deal even when idle.
    fn bar_unfit(&mut self, deal: Deal) {
        let machine = self.situation.machine;
        for position in self.bounds.allowed() {
            let (gpu, need) = (&machine.gpus[position], need(self.request, machine, position, deal));
            let too_small = self.situation.supply[position].capacity.filter(|&capacity| capacity < need);
            let one_seat = deal.crowd() > 1 && gpu.mode == ComputeMode::Exclusive && !machine.mps;
            let lone = gpu.mig.is_some() && deal::seen(deal, self.request.count().min) > 1;
            self.bounds.barred[position] = (too_small.map(|capacity| Obstacle::TooSmall { capacity, need }))
                .or(one_seat.then_some(Obstacle::OneSeat))
                .or(lone.then_some(Obstacle::LoneInstance))
                .or(self.failure(position).filter(|failure| !failure.passes()).map(Obstacle::Context));
        }
        self.obstacles.clone_from(&self.bounds.barred);
    }

    fn free_now(&mut self, allowed: &[usize], deal: Deal) -> Vec<usize> {
        let machine = self.situation.machine;
        for &position in allowed {
            let need = need(self.request, machine, position, deal);
            self.obstacles[position] = (self.situation.obstacle(position, self.request.options.share, need))
                .or(self.failure(position).map(Obstacle::Context))
                .or(self.known.kept.contains(&machine.gpus[position].uuid).then_some(Obstacle::Kept));
        }
        allowed.iter().copied().filter(|&position| self.obstacles[position].is_none()).collect()
    }

    fn unleased(&self) -> usize {
        self.situation.supply.iter().filter(|supply| supply.holder.is_none()).count()
    }

    fn wish_for(&self, allowed: &[usize], deal: Deal) -> Wish {
        let (request, machine, count) = (self.request, self.situation.machine, self.request.count());
        let usable = allowed.iter().filter(|&&position| self.failure(position).is_none());
        let pool = Pool {
            uuids: usable.map(|&position| machine.gpus[position].uuid.clone()).collect(),
            share: request.options.share,
            elastic: count.max > count.min,
            fair: request.settings.is_fair(),
            user_limit: user_limit(request, self.situation),
            ..Pool::default()
        };
        let room = allowed.iter().map(|&position| need(request, machine, position, deal)).min().unwrap_or(0);
        Wish { pool: Rc::new(pool), count: deal.seats * count.min, room }
    }

    /// Why there is no grant now, and whether there ever could be. `most` is what the limits leave a seat.
    fn shortage(&mut self, allowed: &[usize], free: &[usize], deal: Deal, most: usize) -> Cause {
        let (request, machine) = (self.request, self.situation.machine);
        let (each, peers) = (request.count().min, request.options.peers);
        let (need, seen) = (deal.seats * each, deal::seen(deal, each));
        if fill(self.preference(true), allowed, deal, each).is_none() {
            let limit = request.settings.max_peer_group();
            if !peers.is_strict() || seen > limit {
                return Cause::PeerLimit { need: seen, limit, job_view: deal.seats > 1 && deal.job_view };
            }
            let links = self.links(allowed);
            return Cause::NoPeerSet { need: seen, peers, broken: broken_pairs(machine, &links) };
        }
        let ours = |&&at: &&usize| !self.obstacles[at].as_ref().is_some_and(Obstacle::is_outside);
        if request.job().is_some() && allowed.iter().filter(ours).count() < need {
            return Cause::GrantTaken { need, free: free.len() };
        }
        let held = self.situation.scope.held_by(request.uid).len();
        match user_limit(request, self.situation) {
            Some(limit) if most < each && held + need > limit => Cause::AtUserLimit { held, limit },
            _ if free.len() < need => Cause::Busy { need, free: free.len() },
            _ => {
                Rc::make_mut(&mut self.wish.pool).declined =
                    free.iter().map(|&at| machine.gpus[at].uuid.clone()).collect();
                Cause::NoFreePeerSet { need: seen }
            }
        }
    }
}
