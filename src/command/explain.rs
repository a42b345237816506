//! `gpuwrap explain`: a launch's first plan, printed and not acted on.

use std::ffi::OsString;

use super::site::{Purpose, Site};
use super::{output, ranks};
use crate::error::{Error, Result};
use crate::input::{launcher, request};
use crate::model::env::Env;
use crate::model::flags::Setting;
use crate::model::request::Request;
use crate::plan::advice;
use crate::plan::decide::Plan;
use crate::plan::environment::Outlook;
use crate::report::explain;
use crate::sys::vigil::Vigil;

pub fn run(flags: &[Setting], command: Vec<OsString>, env: Env, json: bool) -> Result<u8> {
    let planned = request::to_claim(flags, command, env, launcher::task)
        .and_then(|mut request| Ok((first_plan(&mut request)?, request)));
    let ((mut plan, assumptions), request) = planned.inspect_err(|error| {
        if json {
            let _ = output::print(&explain::json_failure(&output::message(error).unwrap_or_default()));
        }
    })?;
    plan.warnings.extend(advice::warnings(&request.command));
    let variables = plan
        .outcome
        .as_ref()
        .map(|choice| Outlook::new(&request, &choice.grant).variables(None))
        .unwrap_or_default();
    let render = if json { explain::json } else { explain::text };
    output::print(&render(&request, &plan, &variables, assumptions, output::viewer()))?;
    Ok(plan.refusal().map_or(0, |refusal| Error::from(refusal).status()))
}

/// With what a machine's description left open.
fn first_plan(request: &mut Request) -> Result<(Plan, Option<&'static str>)> {
    if let Some(plan) = Plan::without_machine(request) {
        return Ok((plan, None));
    }
    let mut vigil = Vigil::default();
    let mut site = Site::open(request, &mut vigil)?;
    ranks::group_key(request, &mut site)?;
    let plan = site.look(request, Purpose::Explain)?.plan;
    Ok((plan, site.hardware.described.and_then(|described| described.assumptions)))
}
