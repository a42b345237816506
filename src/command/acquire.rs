//! Plan, claim, verify: the one loop that gets a launch its GPUs.

use std::time::{Duration, Instant};

use super::site::{Look, Purpose, Site};
use super::wait::Waiting;
use super::{output, ranks, verify};
use crate::error::{Error, Result};
use crate::input::host;
use crate::lease::claim::Claim;
use crate::lease::directory::DEFAULT_PATH;
use crate::lease::group::Seat;
use crate::lease::ledger::View;
use crate::model::grant::{Grant, GrantedGpu};
use crate::model::lease::{Kind, Lease};
use crate::model::request::Request;
use crate::model::text::stable_hash;
use crate::model::warning::Warning;
use crate::plan::decide::{self, Choice, Plan};
use crate::plan::scope::Scope;
use crate::plan::supply::Situation;
use crate::sys::{self, vigil::Vigil};

const MAX_JITTER_MICROS: u64 = 8000;

/// What a process has been given.
pub struct Held {
    pub grant: Grant,
    /// `None` for a grant of no GPU.
    pub claim: Option<Claim>,
    /// `None` for a rank that joined its group's claim.
    pub plan: Option<Plan>,
}

/// Who is to hold a lease.
#[derive(Clone, Debug, Default)]
pub struct Tenure {
    pub kind: Kind,
    /// This process, if `None`.
    pub pid: Option<u32>,
    pub program: String,
    pub duration: Option<Duration>,
    pub group: Option<String>,
}

impl Tenure {
    pub fn record(&self, site: &Site, gpus: &[GrantedGpu], within: Vec<String>) -> Result<Lease> {
        let processes = &site.ledger.directory.processes;
        let process = self.pid.map_or(Some(processes.me), |pid| processes.identify(pid));
        let process = process.ok_or_else(|| {
            Error::Misuse(format!(
                "there is no process {} to hold the GPUs for; check --pid",
                self.pid.unwrap_or(0)
            ))
        })?;
        Ok(Lease {
            kind: self.kind,
            uid: site.me.uid,
            process,
            program: self.program.clone(),
            uuids: gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
            budgets: gpus.iter().map(|gpu| gpu.budget).collect::<Option<_>>().unwrap_or_default(),
            within,
            until: self.duration.map(|duration| sys::now() + duration.as_micros() as u64),
            group: self.group.clone(),
            ..Lease::default()
        })
    }
}

impl Held {
    pub fn lease_id(&self) -> &str {
        self.claim.as_ref().map_or("", |claim| &claim.lease.id)
    }

    fn nothing(plan: Plan) -> Result<Self> {
        match plan.refusal() {
            Some(refusal) => Err(refusal.into()),
            None => Ok(Self { grant: Grant::default(), claim: None, plan: Some(plan) }),
        }
    }
}

/// Gets the request its GPUs, alone or with its fellow ranks. No child is left when it returns.
pub fn obtain(request: &mut Request, tenure: &Tenure, vigil: &mut Vigil) -> Result<Held> {
    if let Some(plan) = Plan::without_machine(request) {
        return Held::nothing(plan);
    }
    let mut site = Site::open(request, vigil)?;
    let directory = &site.ledger.directory;
    if directory.is_new
        && site.hardware.described.is_none()
        && directory.location.path.as_os_str() == DEFAULT_PATH
        && host::is_private(&directory.location.path)
    {
        output::warn(request, &Warning::PrivateDirectory);
    }
    if let Some(assumptions) = site
        .hardware
        .described
        .as_ref()
        .and_then(|described| described.assumptions)
        .filter(|_| request.place() == 0)
    {
        output::inform(request, assumptions);
    }
    let held = match ranks::group_key(request, &mut site)? {
        Some(key) => ranks::obtain(request, &mut site, tenure, &key),
        None => acquire(request, &mut site, tenure, None),
    };
    site.hardware.rest()?;
    held
}

/// `seat` is a group leader's, which gives up if another takes over.
pub fn acquire(request: &mut Request, site: &mut Site, tenure: &Tenure, seat: Option<&Seat>) -> Result<Held> {
    let mut waiting = Waiting::new(request, &tenure.program, seat);
    while !seat.is_some_and(Seat::is_superseded) {
        site.vigil.rung = false;
        let mut look = site.look(request, Purpose::Claim)?;
        let mutex = look.mutex.take();
        let choice = match &look.plan.outcome {
            Ok(choice) if !choice.positions.is_empty() => choice,
            Err(cause) if cause.is_worth_waiting() => {
                drop(mutex);
                waiting.wait(request, site, &look)?;
                site.drop_reading();
                site.forget_passing_failures();
                continue;
            }
            _ => return Held::nothing(look.plan),
        };

        // A trial keeps the child: without persistence mode, the GPUs would have to start again.
        if choice.doubted.is_empty() && choice.untried.is_empty() && !request.options.bind_cpus {
            site.hardware.dismiss();
        }
        let record = tenure.record(site, &choice.grant.gpus, look.chain.clone())?;
        let claimed = site.ledger.claim(record, |view| still_fits(request, &look, choice, view))?;
        drop(mutex);
        let Some((claim, view)) = claimed else {
            // Both sides of a collision may withdraw, and must not come back together.
            let jitter = Duration::from_micros(stable_hash(sys::now().to_le_bytes()) % MAX_JITTER_MICROS);
            site.vigil.wait(&[], Instant::now() + jitter)?;
            continue;
        };
        waiting.leave(site);
        site.ledger.wake_queues(&view);

        if verify::passes(request, site, &look.machine, choice)? {
            let mut grant = choice.grant.clone();
            for (gpu, &position) in
                grant.gpus.iter_mut().zip(&choice.positions).filter(|_| request.options.bind_cpus)
            {
                gpu.near_cpus = site.hardware.near_cpus(request, &look.machine, position, site.vigil)?;
            }
            return Ok(Held { grant, claim: Some(claim), plan: Some(look.plan.verified()) });
        }
        site.drop_reading();
    }
    Err(Error::Superseded)
}

fn still_fits(request: &Request, look: &Look, choice: &Choice, view: &View) -> bool {
    let scope = Scope::of(request, &view.leases);
    scope.chain == look.chain && {
        let situation =
            Situation::new(&request.settings, &look.machine, scope, &look.view.just_freed(&look.machine));
        decide::still_fits(request, &situation, choice)
    }
}
