//! A launch's time in the queue: it sleeps until another look at the driver could pay.
//!
//! Most waiters only sleep on their bell and on their predecessor. The few on duty watch the
//! leases, and ring those whose turn has come. Between readings of the machine a waiter judges by
//! the leases alone, as if no outside process ran.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::output;
use super::progress::LiveLine;
use super::site::{Look, Site};
use crate::error::{Error, Result};
use crate::lease::bell::{ANSWER_TIME, Bell};
use crate::lease::group::Seat;
use crate::lease::ledger::View;
use crate::lease::queue::{Roll, Ticket};
use crate::lease::watch::Watch;
use crate::model::machine::Machine;
use crate::model::options::Verbosity;
use crate::model::refusal::Obstacle;
use crate::model::request::Request;
use crate::model::units::show_duration;
use crate::plan::hold::Hold;
use crate::plan::queue::{Survey, survey};
use crate::plan::scope::Scope;
use crate::plan::supply::Situation;
use crate::report::waiting::{self, Reason};
use crate::sys::vigil::Wake;

/// How often those on duty look round, and outside processes are polled.
const TICK: Duration = Duration::from_secs(1);
/// A waiter off duty checks that someone is on it; the further back it stands, the less often.
const SLOW_TICK: Duration = Duration::from_secs(2);
const SLOW_TICK_PER_PLACE: Duration = Duration::from_millis(20);
const SHORT_TICK: Duration = Duration::from_millis(5);
/// How often those on duty ring each other, to find one that is frozen.
const ROLL_CALL: Duration = Duration::from_secs(30);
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

/// Whom this waiter has rung, so that it rings each once for one state of the leases.
struct Rings {
    leases: HashSet<String>,
    due: Vec<u64>,
    on_duty: Vec<u64>,
    roll_call: Instant,
}

/// The live line on a terminal, or a line for each new reason in a log.
struct Voice {
    line: LiveLine,
    text: String,
    logged: Option<Reason>,
}

/// What to sleep on, and for how long.
struct Rest {
    bells: Vec<Bell>,
    /// When to look round in any case.
    until: Option<Instant>,
    /// How often to make sure that someone is on duty.
    slow_tick: Duration,
}

/// What stays the same from one look at the driver to the next.
struct Round<'a> {
    look: &'a Look,
    emptied: Machine,
    leases: HashSet<String>,
    /// The GPUs kept from this waiter when it last looked round, by the leases alone.
    last: Option<(HashSet<String>, Vec<String>)>,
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
            rings: Rings { leases: HashSet::new(), due: Vec::new(), on_duty: Vec::new(), roll_call: began },
            settling_since: None,
            voice: Voice { line: LiveLine::new(&request.env), text: String::new(), logged: None },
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
        let mut round =
            Round { look, emptied: look.machine.emptied(), leases: look.view.lease_ids(), last: None };
        while let Some(rest) = self.look_round(request, site, &mut round)? {
            self.sleep(site, look, &rest)?;
        }
        Ok(())
    }

    pub fn leave(&mut self, site: &mut Site) {
        self.ticket = None;
        self.watch = Watch::default();
        self.voice.line.clear();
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
    fn enqueue(&mut self, site: &mut Site, look: &Look) -> Result<View> {
        site.me.wish = look.plan.wish.clone();
        Rc::make_mut(&mut site.me.wish.pool).yields_to.clone_from(&self.hold.yields_to);
        loop {
            let mut ticket = self.ticket.take().map_or_else(|| Ticket::new(&site.ledger.directory), Ok)?;
            (site.me.id, site.vigil.bell) = (ticket.id(), ticket.bell());
            let stated = ticket.state(&site.me, look.chain.last().map_or("", String::as_str), self.program);
            let (directory, view) = (site.ledger.directory.clone(), site.ledger.read()?);
            // Someone may have removed its files, or the whole directory.
            if Rc::ptr_eq(&directory, &site.ledger.directory) && stated.map(|()| ticket.is_in(&view))? {
                self.ticket = Some(ticket);
                return Ok(view);
            }
        }
    }

    /// Does this waiter's part for the queue. `None` means that it should look at the driver.
    fn look_round(&mut self, request: &Request, site: &mut Site, round: &mut Round) -> Result<Option<Rest>> {
        let look = round.look;
        self.watch.rest();
        let view = self.enqueue(site, look)?;
        let (now, leases, scope) = (Instant::now(), view.lease_ids(), Scope::of(request, &view.leases));
        let own_deadline = self.deadline.into_iter().chain(site.retry_at).min();
        if scope.chain != look.chain
            || own_deadline.is_some_and(|at| at <= now)
            || self.seat.is_some_and(Seat::is_superseded)
        {
            return Ok(None);
        }

        let (directory, waiters) = (site.ledger.directory.clone(), site.ledger.waiters(&view, scope.key()));
        let (me, mut roll) = (site.me.clone(), Roll::new(&directory, &view));
        let mut assess = |situation: &Situation| {
            survey(
                &me,
                &waiters,
                situation,
                |uid| directory.last_served(uid),
                |other| roll.responds(other.id),
            )
        };
        let by_leases = Situation::new(&request.settings, &round.emptied, scope.clone(), &[]);
        let hoped = assess(&by_leases);
        let reading_holds = leases == round.leases;
        let as_read = reading_holds.then(|| {
            Situation::new(&request.settings, &look.machine, scope.clone(), &view.just_freed(&look.machine))
        });
        let known = as_read.as_ref().map_or_else(|| hoped.clone(), assess);

        let state = (leases.clone(), hoped.kept.clone());
        let has_changed = round
            .last
            .as_ref()
            .map_or(!reading_holds || known.kept != look.survey.kept, |last| *last != state);
        round.last = Some(state);
        let is_due = hoped.due.contains(&me.id) || known.due.contains(&me.id);
        let was_called =
            std::mem::take(&mut site.vigil.rung) && (hoped.fits || (hoped.keeps_idle && !known.keeps_idle));
        let next_poll = (hoped.polls && hoped.someone_fits).then(|| look.taken + self.poll_interval());
        if (has_changed && is_due) || was_called || next_poll.is_some_and(|at| at <= now || !reading_holds) {
            return Ok(None);
        }

        self.hold.update(now - self.began, &known, &me.wish.pool, &scope);
        self.rings.ring(&mut roll, &known, me.id, leases);
        if next_poll.is_none() {
            site.hardware.rest()?;
        }
        self.voice.update(request, look, as_read.as_ref().unwrap_or(&by_leases), &known, self.began);

        let on_duty = known.on_duty.contains(&me.id) || hoped.on_duty.contains(&me.id);
        let watched: Vec<_> = scope.outermost().into_iter().chain(scope.parent).filter(|_| on_duty).collect();
        self.watch.aim(&directory, &view, &watched);
        if on_duty && waiters.len() > 1 {
            directory.beat(scope.key());
        }
        let colleagues = known.on_duty.iter().filter(|&&id| on_duty && id != me.id).chain(&known.predecessor);
        let bells: Vec<Option<Bell>> = colleagues.map(|&id| roll.bell(id)).collect();
        let is_out_of_date = self.watch.missed
            || bells.iter().any(Option::is_none)
            || self.hold.yields_to != me.wish.pool.yields_to;
        let times = [
            own_deadline,
            next_poll,
            self.hold.ends_at().and_then(|end| self.began.checked_add(end)),
            is_out_of_date.then(|| now + SHORT_TICK),
            roll.awaits_answer.then(|| now + OVERDUE),
            (on_duty || self.seat.is_some()).then(|| now + TICK),
        ];
        let slow_tick = SLOW_TICK + SLOW_TICK_PER_PLACE * known.place as u32;
        Ok(Some(Rest {
            bells: bells.into_iter().flatten().collect(),
            until: times.into_iter().flatten().min(),
            slow_tick,
        }))
    }

    /// Memory that an ended job has yet to give back is polled often at first, then less.
    fn poll_interval(&self) -> Duration {
        self.settling_since.map_or(TICK, |since| (since.elapsed() / 25).clamp(SHORT_TICK, TICK))
    }

    fn sleep(&mut self, site: &mut Site, look: &Look, rest: &Rest) -> Result<()> {
        let directory = &site.ledger.directory;
        let watched: Vec<_> =
            self.watch.descriptors().chain(rest.bells.iter().map(|bell| bell.fifo.as_fd())).collect();
        let shown_at = self.voice.line.is_possible().then(|| directory.last_change());
        loop {
            let tick = Instant::now() + rest.slow_tick;
            let woken = site.vigil.sleep(&watched, rest.until.map_or(tick, |until| until.min(tick)))?
                != Wake::Timeout;
            let is_time = rest.until.is_some_and(|until| until <= Instant::now());
            let place_may_differ = shown_at.is_some_and(|then| then != directory.last_change());
            if woken
                || is_time
                || place_may_differ
                || !directory.is_beating(look.chain.last().map_or("", String::as_str))
            {
                return Ok(());
            }
            self.voice.redraw(self.began);
        }
    }
}

impl Rings {
    fn ring(&mut self, roll: &mut Roll, survey: &Survey, me: u64, leases: HashSet<String>) {
        if leases != self.leases {
            (self.leases, self.due, self.on_duty) = (leases, Vec::new(), Vec::new());
        }
        if self.roll_call.elapsed() > ROLL_CALL {
            (self.roll_call, self.on_duty) = (Instant::now(), Vec::new());
        }
        for (now, before) in [(&survey.due, &mut self.due), (&survey.on_duty, &mut self.on_duty)] {
            now.iter().filter(|&&id| id != me && !before.contains(&id)).for_each(|&id| roll.ring(id));
            before.clone_from(now);
        }
    }
}

impl Voice {
    fn update(
        &mut self,
        request: &Request,
        look: &Look,
        situation: &Situation,
        survey: &Survey,
        began: Instant,
    ) {
        let (Err(cause), true) = (&look.plan.outcome, request.options.verbosity > Verbosity::Quiet) else {
            return;
        };
        let wish = &look.plan.wish;
        let obstacle = |uuid: &String| {
            let position = look.machine.position(uuid)?;
            let kept = survey.kept.contains(uuid).then_some(Obstacle::Kept);
            let as_read = look.plan.verdicts[position].obstacle.clone().filter(Obstacle::is_outside);
            Some((
                look.machine.gpus[position].label(),
                situation.obstacle(position, wish.pool.share, wish.room).or(as_read).or(kept)?,
            ))
        };
        let obstacles: Vec<_> = wish.pool.uuids.iter().filter_map(obstacle).collect();
        let reason = waiting::reason(cause, &obstacles);
        let text = || waiting::text(reason, wish.count, survey.place, &obstacles, output::viewer());
        if self.line.is_possible() {
            self.text = text();
            self.redraw(began);
        } else if self.logged.replace(reason) != Some(reason) {
            output::say(&format!("waiting {}", text()));
        }
    }

    fn redraw(&mut self, began: Instant) {
        if !self.text.is_empty() {
            self.line.draw(&format!(
                "waited {} {}",
                show_duration(Duration::from_secs(began.elapsed().as_secs())),
                self.text
            ));
        }
    }
}
