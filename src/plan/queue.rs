//! The order of the queue, and what it means for each waiter.
//!
//! Every launch works this out for itself from the published wishes; nobody is in charge. Only
//! the waiters that change the answer are asked whether they are alive, so that a long queue costs
//! little more than a short one.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::rc::Rc;

use super::supply::Situation;
use crate::model::queue::{Waiter, Wish};
use crate::model::units::Timestamp;

/// The oldest waiters watch the leases; with two, one that is stopped delays nobody for long.
pub const WATCHERS: usize = 2;

/// The queue, as it bears on one launch. Other waiters are named by id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    /// GPUs that this launch must leave to earlier waiters.
    pub kept: Vec<String>,
    /// From 1.
    pub place: usize,
    /// Waiters that could start now.
    pub due: Vec<u64>,
    /// Waiters that stay alert, and ring the rest: the oldest, those that keep GPUs, those that poll.
    pub on_duty: Vec<u64>,
    /// The next older waiter, whose leaving may put this one on duty.
    pub predecessor: Option<u64>,
    /// Some waiter has enough GPUs free, in turn or not.
    pub someone_fits: bool,
    pub fits: bool,
    /// It is the first that wants some GPU, so it watches that GPU for outside processes.
    pub polls: bool,
    /// It keeps GPUs idle that a later job might use.
    pub keeps_idle: bool,
    /// Leases that outlasted its hold, or that of its user's earlier job, still keep it from fitting.
    pub yielding: bool,
}

/// A wish, held against the GPUs as they are.
struct Prospect<'a> {
    free: Vec<&'a str>,
    /// GPUs that another job could be using now, if this waiter did not keep them.
    idle: Vec<&'a str>,
    at_limit: bool,
    yielding: bool,
    /// It would fit if the leases ended, whatever outside processes do.
    attainable: bool,
}

/// `outlasting` holds the ids of the leases that it yields to.
fn prospect<'a>(wish: &'a Wish, uid: u32, outlasting: &HashSet<&str>, situation: &Situation) -> Prospect<'a> {
    let (pool, scope) = (&wish.pool, &situation.scope);
    let (mut free, mut idle, mut attainable) = (Vec::new(), Vec::new(), 0);
    for uuid in &pool.uuids {
        let (is_free, is_outside, held_whole) = match situation.machine.position(uuid) {
            Some(at) => {
                let obstacle = situation.obstacle(at, pool.share, wish.room);
                (
                    obstacle.is_none(),
                    obstacle.is_some_and(|it| it.is_outside()),
                    situation.supply[at].held_whole,
                )
            }
            // Cgroups hide it from this launch, so only its leases can be known.
            None => {
                let holders = || scope.rivals.iter().filter(|lease| lease.holds(uuid));
                let held_whole = holders().any(|lease| lease.budget(uuid).is_none());
                (!held_whole && (pool.share || holders().next().is_none()), false, held_whole)
            }
        };
        free.extend(is_free.then_some(uuid.as_str()));
        idle.extend((!is_outside && !held_whole).then_some(uuid.as_str()));
        attainable += usize::from(!is_outside);
    }
    let at_limit = pool.user_limit.is_some_and(|limit| {
        let held = scope.held_by(uid);
        held.len() + wish.count.saturating_sub(free.iter().filter(|uuid| held.contains(*uuid)).count())
            > limit
    });
    let outlasted = |uuid: &&String| {
        scope.rivals.iter().any(|lease| outlasting.contains(lease.id.as_str()) && lease.holds(uuid))
    };
    let yielding =
        !outlasting.is_empty() && pool.uuids.iter().filter(|uuid| !outlasted(uuid)).count() < wish.count;
    Prospect { free, idle, at_limit, yielding, attainable: attainable >= wish.count }
}

/// Users take turns: the one that holds the fewest GPUs, then the one served longest ago.
struct Turns<'a> {
    /// By uid.
    lines: BTreeMap<u32, Line<'a>>,
}

struct Line<'a> {
    held: usize,
    served: Timestamp,
    waiters: VecDeque<&'a Waiter>,
}

impl<'a> Turns<'a> {
    fn new(by_age: &[&'a Waiter], situation: &Situation, last_served: impl Fn(u32) -> Timestamp) -> Self {
        let mut lines = BTreeMap::new();
        for &waiter in by_age {
            let line = lines.entry(waiter.uid).or_insert_with(|| Line {
                held: situation.scope.held_by(waiter.uid).len(),
                served: last_served(waiter.uid),
                waiters: VecDeque::new(),
            });
            line.waiters.push_back(waiter);
        }
        Self { lines }
    }

    fn next(&mut self) -> Option<&'a Waiter> {
        let waiting = self.lines.values_mut().filter(|line| !line.waiters.is_empty());
        waiting.min_by_key(|line| (line.held, line.served, line.waiters[0].ticket))?.waiters.pop_front()
    }

    /// Orders the user's next waiter as if this one had started.
    fn serve(&mut self, waiter: &Waiter) {
        if let Some(line) = self.lines.get_mut(&waiter.uid) {
            line.held += waiter.wish.count;
            line.served = Timestamp::MAX;
        }
    }
}

fn by_age<'a>(waiters: impl Iterator<Item = &'a Waiter>) -> Vec<&'a Waiter> {
    let mut sorted: Vec<&Waiter> = waiters.collect();
    sorted.sort_unstable_by_key(|waiter| (waiter.ticket, waiter.id));
    sorted
}

/// The waiters in the order of their turns.
pub fn in_turn<'a>(
    waiters: &'a [Waiter],
    situation: &Situation,
    last_served: impl Fn(u32) -> Timestamp,
) -> Vec<&'a Waiter> {
    let mut turns = Turns::new(&by_age(waiters.iter()), situation, last_served);
    std::iter::from_fn(|| turns.next().inspect(|waiter| turns.serve(waiter))).collect()
}

/// `me` need not be among `waiters`. `responds` tells whether a waiter is alive and not stopped.
pub fn survey(
    me: &Waiter,
    waiters: &[Waiter],
    situation: &Situation,
    last_served: impl Fn(u32) -> Timestamp,
    mut responds: impl FnMut(&Waiter) -> bool,
) -> Survey {
    let mut responds = |waiter: &Waiter| waiter.id == me.id || responds(waiter);
    let by_age = by_age(waiters.iter().filter(|waiter| waiter.id != me.id).chain([me]));
    let older = by_age.iter().rev().skip_while(|waiter| waiter.id != me.id).skip(1);
    let mut survey = Survey {
        predecessor: older.copied().find(|waiter| responds(waiter)).map(|waiter| waiter.id),
        on_duty: by_age
            .iter()
            .filter(|waiter| responds(waiter))
            .take(WATCHERS)
            .map(|waiter| waiter.id)
            .collect(),
        ..Survey::default()
    };
    let (mut kept, mut wanted) = (BTreeSet::new(), BTreeSet::new());
    // By uid. A user's later jobs yield with the earlier, or a sweep would hold once for each job.
    let mut outlasting: BTreeMap<u32, HashSet<&str>> = BTreeMap::new();
    // These sets only grow, so once a wish changes nothing, no later wish like it does.
    let mut idle_wishes = HashSet::new();
    let mut turns = Turns::new(&by_age, situation, last_served);
    let mut place = 0;
    while let Some(waiter) = turns.next() {
        let (wish, is_me) = (&waiter.wish, waiter.id == me.id);
        let kind = (Rc::as_ptr(&wish.pool), wish.count, wish.room, waiter.uid);
        if is_me || !idle_wishes.contains(&kind) {
            let outlasting = outlasting.entry(waiter.uid).or_default();
            outlasting.extend(wish.pool.yields_to.iter().map(String::as_str));
            let prospect = prospect(wish, waiter.uid, outlasting, situation);
            let is_new =
                |set: &BTreeSet<&str>| wish.pool.uuids.iter().any(|uuid| !set.contains(uuid.as_str()));
            let open: Vec<&str> = prospect.free.iter().copied().filter(|uuid| !kept.contains(uuid)).collect();
            let fits = wish.count > 0 && !prospect.at_limit && prospect.free.len() >= wish.count;
            let due = fits
                && open.len() >= wish.count
                && open.iter().any(|uuid| !wish.pool.declined.iter().any(|no| no == uuid));
            let keeps = wish.pool.fair
                && !due
                && !prospect.at_limit
                && !prospect.yielding
                && prospect.attainable
                && is_new(&kept);
            let polls = is_new(&wanted);
            if is_me {
                survey.kept =
                    kept.iter().filter(|_| me.wish.pool.fair).map(|uuid| uuid.to_string()).collect();
                survey.keeps_idle = keeps && prospect.idle.iter().any(|uuid| !kept.contains(uuid));
                (survey.place, survey.fits, survey.polls, survey.yielding) =
                    (place + 1, fits, polls, prospect.yielding);
            }
            if !(due || keeps || polls) {
                idle_wishes.insert(kind);
            } else if !responds(waiter) {
                continue;
            }
            let uuids = || wish.pool.uuids.iter().map(String::as_str);
            if due && wish.count == 1 && !wish.pool.elastic {
                // Any GPU serves it, so those behind it need not wait for its choice.
                kept.insert(open[0]);
            } else if due || keeps {
                kept.extend(uuids());
            }
            wanted.extend(uuids());
            survey.someone_fits |= fits;
            survey.due.extend(due.then_some(waiter.id));
            survey
                .on_duty
                .extend(((keeps || polls) && !survey.on_duty.contains(&waiter.id)).then_some(waiter.id));
        }
        place += 1;
        turns.serve(waiter);
    }
    survey
}

#[cfg(test)]
mod tests;
