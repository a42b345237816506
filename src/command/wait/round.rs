//! The time between two looks at the driver, and whether another look could pay.

use std::cell::Cell;
use std::collections::HashSet;

use crate::command::site::Look;
use crate::lease::ledger::View;
use crate::model::machine::Machine;
use crate::model::settings::Settings;
use crate::plan::queue::Survey;
use crate::plan::scope::Scope;
use crate::plan::supply::Situation;

pub struct Round<'a> {
    pub look: &'a Look,
    emptied: Machine,
    /// The leases at the last reckoning, and the GPUs kept from this waiter by the leases alone.
    last: Cell<Option<(HashSet<String>, Vec<String>)>>,
}

/// The queue at one moment, judged without the driver.
pub struct Reckoning<'a> {
    /// By the leases alone, as if no outside process ran.
    pub hoped: Survey,
    /// By the last reading of the machine while that holds, and otherwise as hoped.
    pub known: Survey,
    /// The one behind `known`.
    pub situation: Situation<'a>,
    /// No lease has begun or ended since the machine was read.
    pub reading_holds: bool,
    has_changed: bool,
}

impl<'a> Round<'a> {
    pub fn new(look: &'a Look) -> Self {
        Self { look, emptied: look.machine.emptied(), last: Cell::new(None) }
    }

    /// Names the queue.
    pub fn scope_key(&self) -> &str {
        self.look.chain.last().map_or("", String::as_str)
    }

    pub fn reckon<'v>(
        &'v self,
        settings: &Settings,
        view: &View,
        scope: Scope<'v>,
        mut survey: impl FnMut(&Situation) -> Survey,
    ) -> Reckoning<'v> {
        let (look, leases) = (self.look, view.lease_ids());
        let reading_holds = leases == look.view.lease_ids();
        let mut situation = Situation::new(settings, &self.emptied, scope, &[]);
        let hoped = survey(&situation);
        let known = if reading_holds {
            let just_freed = view.just_freed(&look.machine);
            situation = Situation::new(settings, &look.machine, situation.scope, &just_freed);
            survey(&situation)
        } else {
            hoped.clone()
        };
        let state = (leases, hoped.kept.clone());
        let has_changed = match self.last.replace(Some(state.clone())) {
            Some(last) => last != state,
            None => !reading_holds || known.kept != look.survey.kept,
        };
        Reckoning { hoped, known, situation, reading_holds, has_changed }
    }
}

impl Reckoning<'_> {
    /// Whether the waiter may be able to start, or may have to start its hold.
    pub fn is_worth_a_look(&self, me: u64, was_rung: bool) -> bool {
        let Self { hoped, known, .. } = self;
        let is_due = hoped.due.contains(&me) || known.due.contains(&me);
        (self.has_changed && is_due) || (was_rung && (hoped.fits || (hoped.keeps_idle && !known.keeps_idle)))
    }

    /// Whether it is this waiter's job to find out when outside processes leave.
    pub fn must_poll(&self) -> bool {
        self.hoped.polls && self.hoped.someone_fits
    }

    pub fn is_on_duty(&self, me: u64) -> bool {
        self.known.on_duty.contains(&me) || self.hoped.on_duty.contains(&me)
    }
}
