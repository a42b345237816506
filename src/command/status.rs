//! `gpuwrap status`.

use super::output;
use super::site::Site;
use crate::error::Result;
use crate::input::request;
use crate::lease::{Life, owners};
use crate::model::env::Env;
use crate::model::flags::Setting;
use crate::model::queue::Waiter;
use crate::plan::scope::Scope;
use crate::plan::supply::Situation;
use crate::plan::{oversight, queue};
use crate::probe::inventory::Depth;
use crate::report::status::Status;
use crate::sys::vigil::Vigil;

pub fn run(flags: &[Setting], env: Env, json: bool) -> Result<u8> {
    let request = request::to_look(flags, env)?;
    let mut vigil = Vigil::default();
    let mut site = Site::open(&request, &mut vigil)?;
    let mut machine = site.hardware.read(&request, Depth::Everything, site.vigil)?;
    let view = site.ledger.read()?;
    let directory = &site.ledger.directory;
    owners::trace(&mut machine, &view, &directory.processes, true);

    let mut queued = site.ledger.queued(&view);
    let waiters: Vec<Waiter> = queued.iter().map(|queued| queued.waiter.clone()).collect();
    let situation = Situation::new(&request.settings, &machine, Scope::inside(Vec::new(), &view.leases), &[]);
    let turns = queue::in_turn(&waiters, &situation, |uid| directory.last_served(uid));
    queued.sort_by_cached_key(|queued| {
        (queued.nested, turns.iter().position(|waiter| waiter.id == queued.waiter.id))
    });
    queued.dedup_by_key(|queued| queued.waiter.id);

    let ids = view.leases.iter().map(|lease| lease.id.as_str());
    let orphaned: Vec<&str> = ids.filter(|id| view.life(id) == Some(Life::Orphaned)).collect();
    let viewer = output::viewer();
    let status = Status {
        machine: &machine,
        leases: &view.leases,
        queue: &queued,
        irregularities: &oversight::irregularities(&machine, &view.leases, &orphaned, viewer.now),
        simulated: site.hardware.described.as_ref().map(|described| described.name.as_str()),
        viewer,
    };
    output::print(&if json { status.json() } else { status.text(output::has_colour(&request.env)) })?;
    Ok(0)
}
