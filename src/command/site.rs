//! The outside things that a launch looks at, and one look at them: machine and leases to a plan.

use std::collections::HashSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::hardware::Hardware;
use crate::error::{Error, Result};
use crate::input::request::lease_location;
use crate::lease::directory::Mutex;
use crate::lease::ledger::{Ledger, View};
use crate::lease::owners;
use crate::lease::queue::Roll;
use crate::model::machine::Machine;
use crate::model::options::Verbosity;
use crate::model::queue::{Pool, Waiter, Wish};
use crate::model::refusal::ContextFailure;
use crate::model::request::Request;
use crate::plan::decide::{self, Known, Plan};
use crate::plan::queue::{self, Survey};
use crate::plan::scope::{self, Scope};
use crate::plan::supply::Situation;
use crate::probe::inventory::Depth;
use crate::sys::{self, vigil::Vigil};

const READING_LIFE: Duration = Duration::from_secs(1);
/// How long a GPU that had no room for a real context, or a pair with no slot, is left alone.
const RETRY_AFTER: Duration = Duration::from_secs(5);

pub struct Site<'a> {
    pub hardware: Hardware,
    pub ledger: Ledger,
    pub vigil: &'a mut Vigil,
    /// This launch, as the queue orders it, whether or not it has joined.
    pub me: Waiter,
    pub failures: Vec<(String, ContextFailure)>,
    /// When the failures that pass are to be tried again.
    pub retry_at: Option<Instant>,
    reading: Option<Reading>,
}

struct Reading {
    machine: Machine,
    /// The UUIDs in CUDA's own order, if the inherited mask counts in it.
    cuda_order: Option<Vec<String>>,
    taken: Instant,
    /// Every lease seen from just before the reading on. Once one ends, the reading is out of date.
    leases: HashSet<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Claim,
    Explain,
}

pub struct Look {
    pub machine: Machine,
    pub taken: Instant,
    pub view: View,
    /// The scope's.
    pub chain: Vec<String>,
    pub survey: Survey,
    pub plan: Plan,
    pub mutex: Option<Mutex>,
}

impl<'a> Site<'a> {
    pub fn open(request: &Request, vigil: &'a mut Vigil) -> Result<Self> {
        let hardware = Hardware::open(request)?;
        let ledger = Ledger::open(lease_location(request, hardware.namespace())?)?;
        let pool = Rc::new(Pool { fair: request.settings.is_fair(), ..Pool::default() });
        let me = Waiter {
            id: u64::MAX,
            uid: request.uid,
            pid: std::process::id(),
            ticket: sys::now(),
            wish: Wish { pool, ..Wish::default() },
        };
        Ok(Self { hardware, ledger, vigil, me, failures: Vec::new(), retry_at: None, reading: None })
    }

    /// The next look reads the machine again.
    pub fn drop_reading(&mut self) {
        self.reading = None;
    }

    pub fn retry_later(&mut self) {
        self.retry_at = Some(Instant::now() + RETRY_AFTER);
    }

    pub fn forget_passing_failures(&mut self) {
        if self.retry_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.failures.retain(|(_, failure)| !failure.passes());
            self.hardware.forget_passing_trials();
        }
    }

    fn reading(&mut self, request: &mut Request) -> Result<Reading> {
        if let Some(reading) = self.reading.take().filter(|reading| reading.taken.elapsed() < READING_LIFE) {
            return Ok(reading);
        }
        let view = self.ledger.read()?;
        // First, since what is asked of the driver depends on the variables.
        scope::forget_ended_reservations(&mut request.env, &view.leases);
        let whole =
            Scope::of(request, &view.leases).rivals.into_iter().filter(|lease| lease.budgets.is_empty());
        let held = whole.flat_map(|lease| lease.uuids.clone()).collect();
        let machine = match self.hardware.read(request, Depth::Launch { held }, self.vigil) {
            // A count that may be 0 is met on a machine with no driver.
            Err(Error::Driver(error)) if error.is_absence() && request.count().min == 0 => Machine::default(),
            machine => machine?,
        };
        let taken = Instant::now();
        let cuda_order = self.hardware.cuda_order(request, &machine, self.vigil)?;
        Ok(Reading { machine, cuda_order, taken, leases: view.lease_ids() })
    }

    /// For a claim, the look holds the mutex if it could get it.
    pub fn look(&mut self, request: &mut Request, purpose: Purpose) -> Result<Look> {
        loop {
            let mut reading = self.reading(request)?;
            let mutex = (purpose == Purpose::Claim).then(|| self.ledger.directory.mutex()).flatten();
            let view = self.ledger.read()?;
            let leases = view.lease_ids();
            if !reading.leases.is_subset(&leases) {
                continue;
            }
            reading.leases = leases;
            let (directory, machine) = (self.ledger.directory.clone(), &mut reading.machine);
            owners::trace(machine, &view, &directory.processes, false);

            let scope = Scope::of(request, &view.leases);
            let (chain, waiters) = (scope.chain.clone(), self.ledger.waiters(&view, scope.key()));
            let situation = Situation::new(&request.settings, machine, scope, &view.just_freed(machine));
            let mut roll = Roll::new(&directory, &view);
            let survey = queue::survey(
                &self.me,
                &waiters,
                &situation,
                |uid| directory.last_served(uid),
                |other| roll.responds(other.id),
            );
            let explain = purpose == Purpose::Explain || request.options.verbosity == Verbosity::Verbose;
            let known = Known {
                kept: &survey.kept,
                failures: &self.failures,
                cuda_order: reading.cuda_order.as_deref(),
                explain,
            };
            let plan = decide::plan(request, &situation, known);

            if plan.needs_topology {
                drop(mutex);
                self.hardware.add_topology(request, machine, Some(&directory), self.vigil)?;
                self.reading = Some(reading);
                continue;
            }
            let look =
                Look { machine: machine.clone(), taken: reading.taken, view, chain, survey, plan, mutex };
            self.reading = Some(reading);
            return Ok(look);
        }
    }
}
