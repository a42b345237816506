//! A launch's time in the queue: it sleeps until another look at the driver could pay.
//!
//! Most waiters only sleep on their bell and on their predecessor. The few on duty watch the
//! leases, and ring those whose turn has come. Between readings of the machine a waiter judges by
//! the leases alone, as if no outside process ran.

mod rings;
mod round;
mod voice;

use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use self::rings::Rings;
use self::round::{Reckoning, Round};
use self::voice::Voice;
use super::site::{Look, Site};
use crate::error::{Error, Result};
use crate::lease::bell::{ANSWER_TIME, Bell};
use crate::lease::group::Seat;
use crate::lease::ledger::View;
use crate::lease::queue::{Roll, Ticket};
use crate::lease::watch::Watch;
use crate::model::refusal::Obstacle;
use crate::model::request::Request;
use crate::plan::hold::Hold;
use crate::plan::queue::{Survey, survey};
use crate::plan::scope::Scope;
use crate::sys::vigil::Wake;

/// How often those on duty look round, and outside processes are polled.
const TICK: Duration = Duration::from_secs(1);
/// A waiter off duty checks that someone is on it; the further back it stands, the less often.
const SLOW_TICK: Duration = Duration::from_secs(2);
const SLOW_TICK_PER_PLACE: Duration = Duration::from_millis(20);
const SHORT_TICK: Duration = Duration::from_millis(5);
const OVERDUE: Duration = ANSWER_TIME.saturating_add(Duration::from_millis(20));

pub struct Waiting<'a> {
    program: &'a str,
    seat: Option<&'a Seat>,
    began: Instant,
    deadline: Option<Instant>,
    has_lingered: bool,
    ticket: Option<Ticket>,
    hold: Hold,
    watch: Watch,
    rings: Rings,
    settling_since: Option<Instant>,
    voice: Voice,
}

/// What to sleep on, and for how long.
struct Rest {
    bells: Vec<Bell>,
    /// When to look round in any case.
    until: Option<Instant>,
    /// How often to make sure that someone is on duty.
    slow_tick: Duration,
}

impl<'a> Waiting<'a> {
    pub fn new(request: &Request, program: &'a str, seat: Option<&'a Seat>) -> Self {
        let began = Instant::now();
        Self {
            program,
            seat,
            began,
            deadline: request.timeout().map(|timeout| began + timeout),
            has_lingered: false,
            ticket: None,
            hold: Hold::new(request.settings.max_hold()),
            watch: Watch::default(),
            rings: Rings::new(began),
            settling_since: None,
            voice: Voice::new(request, began),
        }
    }

    /// Returns when it is worth looking again, or fails when the time is up.
    pub fn wait(&mut self, request: &Request, site: &mut Site, look: &Look) -> Result<()> {
        if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return self.give_up(request, site, look);
        }
        site.vigil.hold_interrupts();
        site.ledger.renew();
        let is_settling =
            look.plan.verdicts.iter().any(|verdict| verdict.obstacle == Some(Obstacle::Settling));
        self.settling_since = is_settling.then(|| self.settling_since.unwrap_or(look.taken));
        let round = Round::new(look);
        while let Some(rest) = self.look_round(request, site, &round)? {
            self.sleep(site, &round, &rest)?;
        }
        Ok(())
    }

    pub fn leave(&mut self, site: &mut Site) {
        self.ticket = None;
        self.watch = Watch::default();
        self.voice.clear();
        site.me.id = u64::MAX;
    }

    /// A waiter that keeps a GPU from this launch may be frozen, or about to take another, so a
    /// launch that will not wait gives it a moment, once.
    fn give_up(&mut self, request: &Request, site: &mut Site, look: &Look) -> Result<()> {
        let is_kept = look.plan.verdicts.iter().any(|verdict| verdict.obstacle == Some(Obstacle::Kept));
        if !is_kept || std::mem::replace(&mut self.has_lingered, true) {
            let refusal = look.plan.refusal().map(Box::new).ok_or(Error::Interrupted)?;
            return Err(Error::Refused { refusal, waited: request.timeout() });
        }
        let (directory, Survey { due, on_duty, .. }) = (site.ledger.directory.clone(), &look.survey);
        let others = || due.iter().chain(on_duty).copied().filter(|&id| id != site.me.id);
        others().for_each(|id| Roll::new(&directory, &look.view).ring(id));
        let overdue = Instant::now() + OVERDUE;
        let is_pending = |id| {
            Roll::new(&directory, &look.view).bell(id).is_some_and(|bell| bell.ringing || due.contains(&id))
        };
        while Instant::now() < overdue && others().any(is_pending) {
            site.vigil.wait(&[], Instant::now() + SHORT_TICK)?;
        }
        Ok(())
    }

    /// Publishes the wish, and then reads the directory, so that nothing falls between the two.
    fn enqueue(&mut self, site: &mut Site, round: &Round) -> Result<View> {
        site.me.wish = round.look.plan.wish.clone();
        Rc::make_mut(&mut site.me.wish.pool).yields_to.clone_from(&self.hold.yields_to);
        loop {
            let mut ticket = self.ticket.take().map_or_else(|| Ticket::new(&site.ledger.directory), Ok)?;
            (site.me.id, site.vigil.bell) = (ticket.id(), ticket.bell());
            let stated = ticket.state(&site.me, round.scope_key(), self.program);
            let (directory, view) = (site.ledger.directory.clone(), site.ledger.read()?);
            // Someone may have removed its files, or the whole directory.
            if Rc::ptr_eq(&directory, &site.ledger.directory) && stated.map(|()| ticket.is_in(&view))? {
                self.ticket = Some(ticket);
                return Ok(view);
            }
        }
    }

    /// Does this waiter's part for the queue. `None` means that it should look at the driver.
    fn look_round(&mut self, request: &Request, site: &mut Site, round: &Round) -> Result<Option<Rest>> {
        self.watch.rest();
        let (look, view) = (round.look, self.enqueue(site, round)?);
        let (now, scope) = (Instant::now(), Scope::of(request, &view.leases));
        if scope.chain != look.chain || self.seat.is_some_and(Seat::is_superseded) {
            return Ok(None);
        }

        let (directory, waiters) = (site.ledger.directory.clone(), site.ledger.waiters(&view, scope.key()));
        let (me, mut roll) = (&site.me, Roll::new(&directory, &view));
        let reckoning = round.reckon(&request.settings, &view, scope, |situation| {
            survey(me, &waiters, situation, |uid| directory.last_served(uid), |other| roll.responds(other.id))
        });
        let next_poll = (reckoning.must_poll())
            .then(|| if reckoning.reading_holds { look.taken + self.poll_interval() } else { now });
        let next_look = [self.deadline, site.retry_at, next_poll].into_iter().flatten().min();
        let was_rung = std::mem::take(&mut site.vigil.rung);
        if reckoning.is_worth_a_look(me.id, was_rung) || next_look.is_some_and(|at| at <= now) {
            return Ok(None);
        }

        self.hold.update(now - self.began, &reckoning.known, &me.wish.pool, &reckoning.situation.scope);
        self.rings.ring(&mut roll, &reckoning.known, me.id, view.lease_ids());
        if next_poll.is_none() {
            site.hardware.rest()?;
        }
        if reckoning.is_on_duty(me.id) && waiters.len() > 1 {
            directory.beat(round.scope_key());
        }
        self.voice.update(look, &reckoning);
        Ok(Some(self.prepare_rest(site, &view, &roll, &reckoning, next_look)))
    }

    /// One on duty watches the leases and its colleagues; any other, only its predecessor.
    fn prepare_rest(
        &mut self,
        site: &Site,
        view: &View,
        roll: &Roll,
        reckoning: &Reckoning,
        next_look: Option<Instant>,
    ) -> Rest {
        let (me, known, scope) = (&site.me, &reckoning.known, &reckoning.situation.scope);
        let (now, on_duty) = (Instant::now(), reckoning.is_on_duty(me.id));
        let watched: Vec<_> = scope.outermost().into_iter().chain(scope.parent).filter(|_| on_duty).collect();
        self.watch.aim(&site.ledger.directory, view, &watched);
        let colleagues = known.on_duty.iter().filter(|&&id| on_duty && id != me.id).chain(&known.predecessor);
        let bells: Vec<Option<Bell>> = colleagues.map(|&id| roll.bell(id)).collect();
        let is_out_of_date = self.watch.missed
            || bells.iter().any(Option::is_none)
            || self.hold.yields_to != me.wish.pool.yields_to;
        let times = [
            next_look,
            self.hold.ends_at().and_then(|end| self.began.checked_add(end)),
            is_out_of_date.then(|| now + SHORT_TICK),
            roll.awaits_answer.then(|| now + OVERDUE),
            (on_duty || self.seat.is_some()).then(|| now + TICK),
        ];
        Rest {
            bells: bells.into_iter().flatten().collect(),
            until: times.into_iter().flatten().min(),
            slow_tick: SLOW_TICK + SLOW_TICK_PER_PLACE * known.place as u32,
        }
    }

    /// Memory that an ended job has yet to give back is polled often at first, then less.
    fn poll_interval(&self) -> Duration {
        self.settling_since.map_or(TICK, |since| (since.elapsed() / 25).clamp(SHORT_TICK, TICK))
    }

    fn sleep(&mut self, site: &mut Site, round: &Round, rest: &Rest) -> Result<()> {
        let directory = &site.ledger.directory;
        let watched: Vec<_> =
            self.watch.descriptors().chain(rest.bells.iter().map(|bell| bell.fifo.as_fd())).collect();
        let shown_at = self.voice.is_live().then(|| directory.last_change());
        loop {
            let tick = Instant::now() + rest.slow_tick;
            let woken = site.vigil.sleep(&watched, rest.until.map_or(tick, |until| until.min(tick)))?
                != Wake::Timeout;
            let is_time = rest.until.is_some_and(|until| until <= Instant::now());
            let place_may_differ = shown_at.is_some_and(|then| then != directory.last_change());
            if woken || is_time || place_may_differ || !directory.is_beating(round.scope_key()) {
                return Ok(());
            }
            self.voice.redraw();
        }
    }
}
