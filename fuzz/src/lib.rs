//! Checks that several targets share.

use gpuwrap::model::lease::Lease;
use gpuwrap::model::machine::Machine;
use gpuwrap::model::request::Request;
use gpuwrap::model::snapshot;
use gpuwrap::model::text::is_unsafe;
use gpuwrap::model::units::Count;
use gpuwrap::plan::decide::{Known, Plan, plan};
use gpuwrap::plan::scope::Scope;
use gpuwrap::plan::supply::Situation;

/// A refusal must be short, and safe to show on a terminal.
pub fn accepted<T>(outcome: Result<T, String>) -> Option<T> {
    outcome.inspect_err(|error| assert!(error.len() < 8192 && !error.contains(is_unsafe), "{error:?}")).ok()
}

pub fn plan_for(request: &Request, machine: &Machine, leases: &[Lease]) -> Plan {
    let situation = Situation::new(&request.settings, machine, Scope::of(request, leases), &[]);
    plan(request, &situation, Known { explain: true, ..Known::default() })
}

/// A machine that was read can be planned for, and its snapshot reads back the same.
pub fn check_machine(machine: &Machine) {
    let mut request = Request::default();
    request.options.gpus = Some(Count { min: 1, max: 3 });
    plan_for(&request, machine, &[]);
    let written = snapshot::write(machine);
    assert_eq!(snapshot::parse(&written).map(|again| snapshot::write(&again)), Ok(written));
}
