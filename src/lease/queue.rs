//! The queue's files: a waiter's own entry, and how it reads and rings the others.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::bell::{Answer, Bell};
use super::directory::{Directory, modified};
use super::ledger::{Ledger, View};
use super::name::{Name, Origin, Place};
use crate::error::Result;
use crate::model::lease::FORMAT;
use crate::model::machine::MAX_DEVICES;
use crate::model::queue::{Pool, Queued, Waiter, WaiterRecord, Wish};
use crate::model::text::stable_hash;
use crate::model::units::{MAX_COUNT, Timestamp};
use crate::plan::queue::WATCHERS;

/// Those on duty renew the beat every second.
const BEAT_LIFE: Duration = Duration::from_millis(2500);

/// A launch's entry in the queue. Dropping it leaves the queue.
pub struct Ticket {
    directory: Rc<Directory>,
    origin: Origin,
    place: Option<Place>,
    bell: Rc<OwnedFd>,
}

impl Ticket {
    pub fn new(directory: &Rc<Directory>) -> Result<Self> {
        let origin = directory.new_origin(directory.processes.me);
        let (draft, bell) = directory.draft_fifo()?;
        draft.publish(Name::Bell(origin))?;
        Ok(Self { directory: directory.clone(), origin, place: None, bell: Rc::new(bell) })
    }

    pub fn id(&self) -> u64 {
        self.origin.id
    }

    pub fn bell(&self) -> Weak<OwnedFd> {
        Rc::downgrade(&self.bell)
    }

    /// Whether its files are still there.
    pub fn is_in(&self, view: &View) -> bool {
        self.place.is_some_and(|place| view.places.contains(&place))
            && self.directory.stat(Name::Bell(self.origin)).is_some()
    }

    /// Publishes the wish, unless it stands already.
    pub fn state(&mut self, me: &Waiter, scope: &str, program: &str) -> Result<()> {
        let Wish { pool, count, room } = &me.wish;
        let place = Place {
            origin: self.origin,
            uid: me.uid.into(),
            ticket: me.ticket,
            scope: stable_hash(scope),
            pool: stable_hash(serde_json::to_vec(&**pool).unwrap_or_default()),
            count: *count as u64,
            room: *room,
        };
        if self.place != Some(place) {
            let record = WaiterRecord { format: FORMAT, program: program.into(), pool: Pool::clone(pool) };
            self.directory
                .draft_file(&serde_json::to_vec(&record).unwrap_or_default())?
                .publish(Name::Waiter(place))?;
            if let Some(old) = self.place.replace(place) {
                self.directory.discard(Name::Waiter(old));
            }
        }
        Ok(())
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(place) = self.place {
            self.directory.discard(Name::Waiter(place));
        }
        self.directory.discard(Name::Bell(self.origin));
    }
}

/// The other waiters of one view, each asked at most once whether it is there.
pub struct Roll<'a> {
    directory: &'a Directory,
    view: &'a View,
    answers: HashMap<u64, bool>,
    /// Some waiter has been rung, and has yet to answer.
    pub awaits_answer: bool,
}

impl<'a> Roll<'a> {
    pub fn new(directory: &'a Directory, view: &'a View) -> Self {
        Self { directory, view, answers: HashMap::new(), awaits_answer: false }
    }

    fn place(&self, id: u64) -> Option<Place> {
        self.view.places.iter().find(|place| place.origin.id == id).copied()
    }

    /// `None` if the waiter is dead or stopped.
    pub fn bell(&self, id: u64) -> Option<Bell> {
        match self.directory.call(self.place(id)?) {
            Answer::Present(bell) => Some(bell),
            _ => None,
        }
    }

    pub fn responds(&mut self, id: u64) -> bool {
        if !self.answers.contains_key(&id) {
            let bell = self.bell(id);
            self.awaits_answer |= bell.as_ref().is_some_and(|bell| bell.ringing);
            self.answers.insert(id, bell.is_some());
        }
        self.answers[&id]
    }

    pub fn ring(&mut self, id: u64) {
        if let Some(mut bell) = self.bell(id) {
            bell.ring();
            self.awaits_answer = true;
        }
    }
}

impl Directory {
    /// Knocks at a waiter's bell, and removes its files if it is dead.
    fn call(&self, place: Place) -> Answer {
        let Origin { pid, pid_ns, .. } = place.origin;
        let stat = || (pid_ns == self.processes.me.pid_ns).then(|| self.processes.stat(pid as u32))?;
        match self.knock_patiently(Name::Bell(place.origin), || stat().is_some_and(|it| it.is_runnable())) {
            Answer::Gone => {
                self.discard(Name::Waiter(place));
                self.discard(Name::Bell(place.origin));
                Answer::Gone
            }
            Answer::Present(_) if stat().is_some_and(|it| it.is_stopped()) => Answer::Silent,
            answer => answer,
        }
    }

    fn read_waiter(&self, place: Place) -> Option<WaiterRecord> {
        let record: WaiterRecord =
            serde_json::from_slice(&self.open_file(Name::Waiter(place)).ok()??.contents()).ok()?;
        let lists = [&record.pool.uuids, &record.pool.declined];
        lists.iter().all(|list| list.len() <= MAX_DEVICES).then_some(record)
    }

    /// When the user was last granted GPUs.
    pub fn last_served(&self, uid: u32) -> Timestamp {
        self.stat(Name::Turn { uid: uid.into() }).map_or(0, |stat| modified(&stat))
    }

    fn beat_name(&self, scope: &str) -> Name {
        Name::Beat { boot: self.boot, scope: stable_hash(scope) }
    }

    /// Tells the scope's sleeping waiters that someone is on duty.
    pub fn beat(&self, scope: &str) {
        self.touch(self.beat_name(scope));
    }

    pub fn is_beating(&self, scope: &str) -> bool {
        self.age(self.beat_name(scope)).is_some_and(|age| age < BEAT_LIFE)
    }
}

fn waiter(place: Place, pool: Rc<Pool>) -> Waiter {
    Waiter {
        id: place.origin.id,
        uid: place.uid as u32,
        pid: place.origin.pid as u32,
        ticket: place.ticket,
        wish: Wish { pool, count: (place.count as usize).min(MAX_COUNT), room: place.room },
    }
}

impl Ledger {
    /// The waiters of one scope, dead or alive. Only one record of each pool is ever opened.
    pub fn waiters(&mut self, view: &View, scope: &str) -> Vec<Waiter> {
        let (scope, known) = (stable_hash(scope), std::mem::take(&mut self.pools));
        let mut waiters = Vec::new();
        for &place in view.places.iter().filter(|place| place.scope == scope) {
            let pool = self.pools.get(&place.pool).or(known.get(&place.pool)).cloned();
            match pool.or_else(|| Some(Rc::new(self.directory.read_waiter(place)?.pool))) {
                Some(pool) => {
                    self.pools.insert(place.pool, pool.clone());
                    waiters.push(waiter(place, pool));
                }
                None => drop(self.directory.call(place)),
            }
        }
        waiters
    }

    /// Every live waiter of every scope.
    pub fn queued(&self, view: &View) -> Vec<Queued> {
        let describe = |&place: &Place| {
            let answer = Some(self.directory.call(place)).filter(|answer| !matches!(answer, Answer::Gone))?;
            let WaiterRecord { program, pool, .. } = self.directory.read_waiter(place)?;
            let (stopped, nested) = (matches!(answer, Answer::Silent), place.scope != stable_hash(""));
            Some(Queued { waiter: waiter(place, Rc::new(pool)), program, stopped, nested })
        };
        view.places.iter().filter_map(describe).collect()
    }

    /// Tells those who watch each queue that the leases have changed.
    pub fn wake_queues(&self, view: &View) {
        let mut queues: BTreeMap<u64, Vec<Place>> = BTreeMap::new();
        for &place in &view.places {
            queues.entry(place.scope).or_default().push(place);
        }
        for mut places in queues.into_values() {
            places.sort_unstable_by_key(|place| (place.ticket, place.origin.id));
            let present = places.into_iter().filter_map(|place| match self.directory.call(place) {
                Answer::Present(bell) => Some(bell),
                _ => None,
            });
            present.take(WATCHERS).for_each(|mut bell| bell.ring());
        }
    }
}
