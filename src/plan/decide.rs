//! The plan for one launch: the value that a launch acts on and that `explain` prints.

use std::rc::Rc;

use super::bounds::{self, Bounds};
use super::deal::{self, fill};
use super::preference::{Criterion, Preference};
use super::supply::Situation;
use crate::model::grant::{Deal, Grant, GrantedGpu};
use crate::model::machine::{ComputeMode, Machine};
use crate::model::options::{Ids, Peers, Verify};
use crate::model::queue::{Pool, Wish};
use crate::model::refusal::{BrokenPair, Cause, ContextFailure, Obstacle, Refusal, Source, Verdict};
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

    pub fn of(outcome: Result<Choice, Cause>) -> Self {
        Self {
            outcome,
            verdicts: Vec::new(),
            warnings: Vec::new(),
            wish: Wish::default(),
            needs_topology: false,
        }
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
    let verdict = |(gpu, obstacle): (&crate::model::machine::Gpu, Option<Obstacle>)| Verdict {
        index: gpu.index,
        label: gpu.label(),
        uuid: gpu.uuid.clone(),
        name: gpu.name.clone(),
        memory: gpu.memory.filter(|_| !gpu.memory_assumed),
        touched: gpu.is_touched(),
        display: gpu.display,
        obstacle: obstacle.or(gpu.fault.map(Obstacle::Fault)),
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
    held.extend(choice.grant.gpus.iter().map(|gpu| gpu.uuid.as_str()));
    let is_free = |&at: &usize| {
        let need = need(request, situation.machine, at, choice.grant.deal);
        situation.obstacle(at, request.options.share, need).is_none()
    };
    choice.positions.iter().all(is_free)
        && user_limit(request, situation).is_none_or(|limit| held.len() <= limit)
}

/// Bytes for all the ranks on one GPU.
fn need(request: &Request, machine: &Machine, position: usize, deal: Deal) -> u64 {
    request.need(machine.gpus[position].total()).saturating_mul(deal.crowd() as u64)
}

/// GPUs that a scheduler or a parent lease gave are charged to no limit again.
fn user_limit(request: &Request, situation: &Situation) -> Option<usize> {
    request.settings.max_gpus_per_user().filter(|_| !situation.scope.is_granted())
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
            return Err(Cause::TooFew { need: least, have: allowed.len() });
        }
        if let Some((key, limit)) = limit.filter(|&(_, limit)| limit < least) {
            return Err(Cause::OverLimit { key, limit, need: least });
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

    fn tightest_limit(&self) -> Option<(&'static str, usize)> {
        let per_job =
            self.request.settings.max_gpus_per_job().filter(|_| self.situation.scope.parent.is_none());
        let limits =
            [("max_gpus_per_job", per_job), ("max_gpus_per_user", user_limit(self.request, self.situation))];
        limits.into_iter().filter_map(|(key, limit)| Some((key, limit?))).min_by_key(|&(_, limit)| limit)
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

    /// The free GPUs to choose from, and how many may be taken. Sharing one that the user already
    /// holds costs nothing.
    fn within_user_limit(&self, free: &[usize]) -> (Vec<usize>, usize) {
        let Some(limit) = user_limit(self.request, self.situation) else {
            return (free.to_vec(), free.len());
        };
        let held = self.situation.scope.held_by(self.request.uid);
        let allowance = limit.saturating_sub(held.len());
        let (mut pool, new): (Vec<usize>, Vec<usize>) = free
            .iter()
            .partition(|&&position| held.contains(self.situation.machine.gpus[position].uuid.as_str()));
        let seats = self.request.rank().map_or(1, |task| task.local_size);
        if pool.is_empty() || allowance >= self.request.count().max * seats {
            return (free.to_vec(), allowance.min(free.len()));
        }
        pool.extend(new.into_iter().take(allowance));
        pool.sort_unstable();
        let most = pool.len();
        (pool, most)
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

    fn links(&self, set: &[usize]) -> Vec<(usize, usize, Link)> {
        let with = |topology: &Topology| pairs(set).map(|(a, b)| (a, b, topology.link(a, b))).collect();
        self.topology.as_ref().map(with).unwrap_or_default()
    }

    /// Why an open count came to less than the free GPUs.
    fn remarks(
        &self,
        taken: usize,
        free: usize,
        limit: Option<(&'static str, usize)>,
        by_peers: bool,
    ) -> Vec<Remark> {
        let (request, count) = (self.request, self.request.count());
        let wanted_more = count.max > count.min && taken < free.min(count.max);
        let remark = match (limit, self.bounds.inherited) {
            _ if by_peers && taken >= request.settings.max_peer_group() => {
                Some(Remark::PeerLimit { usable: free, limit: request.settings.max_peer_group() })
            }
            (Some((key, limit)), _) if wanted_more && !by_peers => Some(Remark::Limit { key, limit }),
            (_, Some(granted)) if granted > taken && request.job().is_some() && self.count_is_default() => {
                Some(Remark::SchedulerGaveMore { granted })
            }
            _ => None,
        };
        let launcher = super::advice::launcher_remark(&request.command).filter(|_| self.count_is_default());
        launcher.or(remark).into_iter().collect()
    }

    fn count_is_default(&self) -> bool {
        let request = self.request;
        request.options.gpus.is_none()
            && request.named.is_none()
            && request.rank().is_none()
            && !request.bound
    }

    fn grant(&mut self, mut positions: Vec<usize>, pool: &[usize], deal: Deal) -> Choice {
        let (request, situation, machine) = (self.request, self.situation, self.situation.machine);
        let seen = deal::seen(deal, positions.len() / deal.seats);
        let is_one_set = seen == 1 || seen == positions.len();
        let same_gpus = |order: &&Vec<usize>| {
            order.len() == positions.len() && order.iter().all(|at| positions.contains(at))
        };
        if let Some(order) = self.bounds.orders.iter().find(same_gpus).filter(|_| is_one_set) {
            positions.clone_from(order);
        }
        let links: Vec<_> = positions.chunks(seen).flat_map(|set| self.links(set)).collect();
        let needs_trial = |link: &Link| {
            link.p2p
                && (link.trial == Trial::Untested
                    || (link.trial == Trial::Enabled && request.options.peers.is_strict()))
        };
        let in_doubt = |&at: &usize| match request.options.verify {
            Verify::Always => true,
            Verify::Never => false,
            Verify::Auto => {
                let plenty = |room| room / 2 >= need(request, machine, at, deal);
                machine.gpus[at].memory_assumed || !situation.supply[at].room.is_some_and(plenty)
            }
        };
        let grant = Grant {
            gpus: positions.iter().map(|&position| self.granted(position, deal)).collect(),
            deal,
            by_uuid: match request.options.ids {
                Ids::Uuid => true,
                Ids::Auto => !machine.indices_are_safe(),
                Ids::Index => positions.iter().any(|&position| machine.gpus[position].mig.is_some()),
            },
            broken_pair: links.iter().any(|(_, _, link)| link.trial.is_broken()),
        };
        let preference = Preference { seen_together: seen > 1, ..self.preference(false) };
        let choice = Choice {
            doubted: positions.iter().copied().filter(in_doubt).collect(),
            untried: links.iter().filter(|(_, _, link)| needs_trial(link)).map(|&(a, b, _)| (a, b)).collect(),
            runner_up: (self.known.explain && is_one_set)
                .then(|| preference.runner_up(pool, &positions))
                .flatten(),
            remarks: Vec::new(),
            grant,
            positions,
            links,
        };
        self.warn_about(&choice);
        choice
    }

    fn granted(&self, position: usize, deal: Deal) -> GrantedGpu {
        let gpu = &self.situation.machine.gpus[position];
        let shares = self.request.options.share || self.request.job().is_some_and(|job| job.shared);
        // All of a parent's share is still only a share of the GPU.
        let inherited = self.situation.scope.parent.and_then(|parent| parent.budget(&gpu.uuid));
        let own = shares.then(|| need(self.request, self.situation.machine, position, deal));
        GrantedGpu {
            index: gpu.index,
            label: gpu.label(),
            uuid: gpu.uuid.clone(),
            name: gpu.name.clone(),
            total: gpu.total(),
            budget: own.or(inherited),
            near_cpus: gpu.near_cpus.clone(),
        }
    }

    fn warn_about(&mut self, choice: &Choice) {
        let (request, situation, machine) = (self.request, self.situation, self.situation.machine);
        let (grant, warnings) = (&choice.grant, &mut self.bounds.warnings);
        warnings.extend(broken_pairs(machine, &choice.links).into_iter().map(Warning::Broken));
        for (uuid, failure) in self.known.failures {
            let label = machine.position(uuid).map(|position| machine.gpus[position].label());
            warnings.extend(label.map(|label| Warning::Skipped { label, failure: *failure }));
        }
        if request.options.ids == Ids::Index && !machine.indices_are_safe() {
            warnings.push(if grant.by_uuid { Warning::InstanceHasNoIndex } else { Warning::UnsafeIndices });
        }
        if !grant.deal.is_even() {
            warnings.push(Warning::Uneven { ranks: grant.deal.ranks, gpus: grant.gpus.len() });
        }
        for (gpu, &position) in grant.gpus.iter().zip(&choice.positions) {
            let in_use = situation.supply[position].outside_use.is_some()
                || situation.scope.intruded.contains(gpu.uuid.as_str());
            if in_use && gpu.budget.is_none() && !request.bound {
                warnings.push(Warning::GrantInUse { label: gpu.label.clone() });
            }
        }
    }
}

fn broken_pairs(machine: &Machine, links: &[(usize, usize, Link)]) -> Vec<BrokenPair> {
    let broken = links.iter().filter(|(_, _, link)| link.trial.is_broken());
    broken
        .map(|&(a, b, link)| BrokenPair(machine.gpus[a].label(), machine.gpus[b].label(), link.trial))
        .collect()
}
