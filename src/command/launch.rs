//! `gpuwrap -- COMMAND`: request, claim, announce, exec.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use super::acquire::{Held, Tenure, obtain};
use super::output;
use crate::error::{Error, ExecFailure, Result};
use crate::input::{launcher, request};
use crate::model::env::{Env, Variables};
use crate::model::flags::Setting;
use crate::model::options::Verbosity;
use crate::model::request::{Request, program_name};
use crate::model::warning::Warning;
use crate::plan::environment::Outlook;
use crate::plan::{advice, cpus};
use crate::sys::{signals::Inherited, vigil::Vigil};
use crate::{cli, exec, report};

pub fn run(flags: &[Setting], command: Vec<OsString>, env: Env, signals: &Inherited) -> Result<Infallible> {
    let mut request = request::to_claim(flags, command, env, launcher::task)?;
    check_command(&request)?;

    let tenure = Tenure { program: program_name(&request.command).unwrap_or_default(), ..Tenure::default() };
    let held = obtain(&mut request, &tenure, &mut Vigil::default())?;
    let _lock = held.claim.as_ref().map(|claim| claim.inheritable_lock()).transpose()?;

    let outlook = Outlook::new(&request, &held.grant);
    let variables = outlook.variables(Some(held.lease_id()));
    announce(&request, &held, &variables);
    if request.options.bind_cpus && !held.grant.gpus.is_empty() {
        bind_cpus(&request, &held);
    }

    let mut env = request.env.clone();
    variables.iter().for_each(|(name, value)| env.set(name, value));
    Err(exec::become_command(&outlook.command(), &env, signals))
}

fn check_command(request: &Request) -> Result<()> {
    let from_policy =
        request.options.env.iter().find(|(name, _)| name == "PATH").map(|(_, value)| OsStr::new(value));
    exec::check(&request.command[0], from_policy.or(request.env.bytes("PATH").map(OsStr::from_bytes)))
        .map_err(|error| match error {
            Error::Exec { program, cause: ExecFailure::NotFound { .. } } => Error::Exec {
                cause: ExecFailure::NotFound { subcommand: cli::is_subcommand(&program) },
                program,
            },
            other => other,
        })
}

/// Of a node's ranks, only the one that planned speaks; of tasks that each plan, only the first.
pub fn announce(request: &Request, held: &Held, variables: &Variables) {
    let Some((plan, Ok(choice))) = held.plan.as_ref().map(|plan| (plan, &plan.outcome)) else { return };
    let plans_alone = request.bound || request.count().max == 0;
    let speaks = !plans_alone || request.task.as_ref().is_none_or(|task| task.rank == 0);
    let pitfalls = advice::warnings(&request.command);
    plan.warnings
        .iter()
        .chain(pitfalls.iter().filter(|_| speaks))
        .for_each(|warning| output::warn(request, warning));
    if speaks {
        output::inform(request, &report::notice::notice(request, &held.grant, &choice.remarks));
    }
    if request.options.verbosity == Verbosity::Verbose {
        output::write_stderr(&report::explain::details(request, plan, variables, output::viewer()));
    }
}

fn bind_cpus(request: &Request, held: &Held) {
    let share = cpus::share(&held.grant, request.place(), &exec::current_cpus());
    if share.is_none_or(|cpus| exec::bind_cpus(&cpus).is_err()) {
        output::warn(request, &Warning::NoNearCpus);
    }
}
