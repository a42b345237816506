//! Works out what each GPU can give now: how much room it has, and whether it is idle.

use std::collections::HashMap;

use crate::choose::refusal::Obstacle;
use crate::choose::scope::Scope;
use crate::launch::request::Request;
use crate::lease::record::Lease;
use crate::machine::{ComputeMode, Gpu, GpuProcess, Machine, MemoryKind, memory_of_processes};
use crate::policy::machine_policy::MachinePolicy;
use crate::queue::waiter::Pool;

/// A GPU still counts as idle if a small outside process loads it by at most this many percent.
const IDLE_UTILIZATION: u32 = 10;

/// This says whether a job wants a GPU to itself.
#[derive(Clone, Copy, PartialEq)]
pub enum Occupancy {
    Whole,
    Shared,
    /// The job shares by a learnt budget. It takes an unleased GPU exactly if a job that wants it whole could.
    Learnt,
}

impl Occupancy {
    pub fn of(request: &Request) -> Self {
        Self::new(request.options.share, request.shares_only_with_own_user())
    }

    pub fn of_waiter(pool: &Pool) -> Self {
        Self::new(pool.share, pool.own_user_only)
    }

    fn new(shares: bool, is_learnt: bool) -> Self {
        match (shares, is_learnt) {
            (false, _) => Self::Whole,
            (true, false) => Self::Shared,
            (true, true) => Self::Learnt,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Supply<'a> {
    /// This is a rival lease on the GPU. One that holds the GPU whole is preferred.
    pub holder: Option<&'a Lease>,
    pub held_whole: bool,
    /// This is the bytes that a new job could get, or `None` if the memory is unknown.
    pub room: Option<u64>,
    /// This is the bytes that a job could get if nothing else ran.
    pub capacity: Option<u64>,
    context_reserve: u64,
    /// This says why a job that wants the whole GPU would not find it idle.
    pub outside_use: Option<Obstacle>,
    /// This is set if the GPU has a compute process that belongs to no lease.
    pub outsider: bool,
    /// This is set if a job has just ended on the GPU, so that its memory may be about to come back.
    pub settling: bool,
    /// This is set if the GPU is in exclusive-process mode, and no MPS server lets jobs share it.
    exclusive: bool,
    /// This is set if the GPU is in exclusive-process mode, and its one context is not open to the launch.
    is_exclusively_taken: bool,
}

/// This is a lease on a GPU's memory with its budget there, or with `None` if it holds the GPU whole.
type LeaseOnGpu<'a> = (&'a Lease, Option<u64>);

/// This holds the GPUs and their leases, as one launch sees them.
pub struct Availability<'a> {
    pub machine: &'a Machine,
    pub scope: Scope<'a>,
    /// There is one entry for each position.
    pub supply: Vec<Supply<'a>>,
}

impl<'a> Availability<'a> {
    /// `just_freed` lists the GPUs on which a lease ended a moment ago.
    pub fn new(
        policy: &MachinePolicy,
        machine: &'a Machine,
        scope: Scope<'a>,
        just_freed: &[String],
    ) -> Self {
        Self::by_mildest([policy; 2], machine, scope, just_freed)
    }

    /// A user's strict policy must not make a GPU look useless to an earlier waiter, who would then lose its turn.
    pub fn for_queue(
        policy: &MachinePolicy,
        machine: &'a Machine,
        scope: Scope<'a>,
        just_freed: &[String],
    ) -> Self {
        Self::by_mildest([policy, policy.site()], machine, scope, just_freed)
    }

    fn by_mildest(
        [a, b]: [&MachinePolicy; 2],
        machine: &'a Machine,
        scope: Scope<'a>,
        just_freed: &[String],
    ) -> Self {
        let outermost = scope.outermost();
        let by_id: HashMap<&str, &Lease> =
            scope.rivals.iter().map(|lease| (lease.id.as_str(), *lease)).collect();
        let supply = |gpu: &Gpu| {
            let same_memory = || machine.gpus.iter().filter(|other| gpu.shares_memory_with(other));
            let stake = |lease: &'a Lease| {
                let mut held = same_memory().filter(|other| lease.holds(&other.uuid)).peekable();
                // The lease's MIG instance is gone, and its job may still use the whole card that has taken
                // its place.
                if gpu.fault.is_none() && lease.cards.contains(&gpu.uuid) {
                    return Some((lease, None));
                }
                held.peek()?;
                Some((lease, held.map(|other| lease.budget(&other.uuid)).sum()))
            };
            let holders: Vec<LeaseOnGpu> = outermost.iter().copied().filter_map(stake).collect();
            let whole = holders.iter().find(|(_, budget)| budget.is_none());
            let parent_budget = scope.parent.and_then(|parent| parent.budget(&gpu.uuid));
            let own =
                memory_of(gpu, |process| process.lease.as_ref().is_some_and(|id| scope.chain.contains(id)));
            let idle = a.idle_memory(gpu.total()).max(b.idle_memory(gpu.total()));
            Supply {
                holder: whole.or(holders.first()).map(|&(lease, _)| lease),
                held_whole: whole.is_some(),
                room: room(gpu, &holders, &by_id, parent_budget),
                capacity: gpu.memory.map(|memory| memory.capacity().min(parent_budget.unwrap_or(u64::MAX))),
                context_reserve: a.context_reserve(gpu.total()).min(b.context_reserve(gpu.total())),
                outside_use: outside_use(gpu, own, idle),
                outsider: gpu
                    .job_processes()
                    .any(|process| process.lease.is_none() && !process.is_mps_server())
                    || (holders.is_empty() && own == 0 && gpu.is_touched() && !gpu.runs_mps()),
                settling: just_freed.contains(&gpu.uuid)
                    || gpu.processes.iter().any(|process| process.ending),
                exclusive: gpu.mode == ComputeMode::Exclusive && !machine.mps,
                is_exclusively_taken: gpu.mode == ComputeMode::Exclusive
                    && gpu.is_touched()
                    && !(machine.mps && gpu.runs_mps()),
            }
        };
        Self { machine, supply: machine.gpus.iter().map(supply).collect(), scope }
    }

    /// Returns the rival leases on a GPU, and the parent lease if that holds the GPU.
    pub fn leases_on(&self, position: usize) -> impl Iterator<Item = &Lease> {
        let leases = self.scope.rivals.iter().chain(&self.scope.parent).copied();
        leases.filter(move |lease| lease.holds(&self.machine.gpus[position].uuid))
    }

    /// Returns whether a lease of the user's has an MPS daemon on the GPU.
    pub fn has_daemon_of(&self, uid: u32, position: usize) -> bool {
        self.leases_on(position).any(|lease| lease.mps.is_some() && lease.uid == uid)
    }

    /// Returns what keeps a job that needs `need` bytes off this GPU now.
    pub fn obstacle(&self, position: usize, occupancy: Occupancy, need: u64) -> Option<Obstacle> {
        let (supply, share) = (&self.supply[position], occupancy != Occupancy::Whole);
        if occupancy == Occupancy::Learnt && supply.holder.is_none() {
            return self.obstacle(position, Occupancy::Whole, supply.context_reserve);
        }
        if let Some(holder) = supply.holder
            && (supply.held_whole || supply.exclusive || !share)
        {
            return Some(Obstacle::Leased(Box::new(holder.clone())));
        }
        if self.machine.gpus[position].waits_for_fabric() {
            return Some(Obstacle::FabricPending);
        }
        let must_be_idle = !share && (supply.settling || !self.scope.is_granted());
        let obstacle = if supply.is_exclusively_taken {
            Obstacle::ExclusiveInUse
        } else if must_be_idle && let Some(outside_use) = &supply.outside_use {
            outside_use.clone()
        } else if let Some(room) = supply.room
            && room < need
        {
            Obstacle::NoRoom { room, need, budgets: supply.holder.is_some() }
        } else {
            return None;
        };
        Some(if supply.settling { Obstacle::Settling } else { obstacle })
    }
}

fn memory_of(gpu: &Gpu, counts: impl Fn(&GpuProcess) -> bool) -> u64 {
    memory_of_processes(gpu.processes.iter().filter(|process| counts(process)))
}

/// Returns the memory that a lease's processes, and those of the leases inside it, hold on the GPU.
pub fn used_by(gpu: &Gpu, lease: &Lease, by_id: &HashMap<&str, &Lease>) -> u64 {
    memory_of(gpu, |process| {
        let own = process.lease.as_deref().and_then(|id| by_id.get(id));
        own.is_some_and(|own| own.id == lease.id || own.is_within(lease.scope()))
    })
}

/// Returns the bytes that a new job could get.
///
/// A budget counts from its job's launch, and is not counted again once the job allocates it. Free memory and
/// the process list are read at different moments, so the smaller of their two answers is the safe one.
fn room(
    gpu: &Gpu,
    holders: &[LeaseOnGpu],
    by_id: &HashMap<&str, &Lease>,
    parent_budget: Option<u64>,
) -> Option<u64> {
    let memory = gpu.memory?;
    let (mut charged, mut leased) = (0u64, 0u64);
    for (lease, budget) in holders {
        let used = used_by(gpu, lease, by_id);
        charged = charged.saturating_add(used.max(budget.unwrap_or(memory.total)));
        leased = leased.saturating_add(used);
    }
    let outside = memory.used.max(memory_of(gpu, |_| true)).saturating_sub(leased);
    let on_card = memory.capacity().saturating_sub(outside).min(parent_budget.unwrap_or(u64::MAX));
    Some(memory.free.min(on_card.saturating_sub(charged)))
}

/// `own` is the memory used by the leases that the launch is nested in, which is not outside use.
fn outside_use(gpu: &Gpu, own: u64, idle: u64) -> Option<Obstacle> {
    if gpu.memory_kind == MemoryKind::Windows {
        return None;
    }
    let listed = memory_of(gpu, |process| !process.graphics);
    let memory = if gpu.memory.is_none() || gpu.memory_assumed { listed } else { gpu.compute_memory() };
    let memory = memory.saturating_add(memory_of_processes(gpu.renderers())).saturating_sub(own);
    if memory > idle {
        return Some(Obstacle::InUse { memory, idle });
    }
    let has_work = gpu.is_touched() || gpu.renderers().next().is_some();
    let working = gpu.utilization.filter(|&load| load > IDLE_UTILIZATION && own == 0 && has_work);
    working.map(|utilization| Obstacle::Working { utilization })
}

/// Finds another user's lease that a job of this user may not share the GPU with. Any waiter can work this
/// out.
pub fn other_user(
    availability: &Availability,
    position: usize,
    uid: u32,
    own_user_only: bool,
) -> Option<Obstacle> {
    availability.supply[position].holder?;
    let uuid = &availability.machine.gpus[position].uuid;
    let is_in_the_way =
        |lease: &&Lease| (own_user_only || lease.own_user_only) && lease.uid != uid && lease.holds(uuid);
    let lease = availability.scope.rivals.iter().copied().find(is_in_the_way)?;
    Some(Obstacle::OtherUser(Box::new(lease.clone())))
}

/// Returns who keeps a sharing job off a GPU that has room for it.
pub fn obstacle_to_sharing(
    request: &Request,
    availability: &Availability,
    position: usize,
) -> Option<Obstacle> {
    if !request.options.share || availability.supply[position].holder.is_none() {
        return None;
    }
    let gpu = &availability.machine.gpus[position];
    let is_restricted = request.shares_only_with_own_user();
    if let Some(obstacle) = other_user(availability, position, request.uid, is_restricted) {
        return Some(obstacle);
    }
    if !is_restricted || availability.scope.is_granted() {
        return None;
    }
    let outsiders = gpu.compute_processes().filter(|process| process.lease.is_none());
    let strangers = outsiders.filter(|process| process.uid.is_some_and(|uid| uid != request.uid));
    let memory = memory_of_processes(strangers);
    let idle = request.policy.idle_memory(gpu.total());
    if memory > idle { Some(Obstacle::InUse { memory, idle }) } else { None }
}
