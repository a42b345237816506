//! `gpuwrap doctor`: the machine, its pairs, or a log.

mod evidence;
mod log;
mod peers;

use std::path::Path;

use super::output;
use crate::error::{Result, UNHEALTHY};
use crate::input::request;
use crate::model::check::{Check, Status};
use crate::model::env::Env;
use crate::model::flags::Setting;
use crate::model::machine::Machine;
use crate::report::checks;
use crate::report::doctor::{self, TriedPair};

struct Report {
    checks: Vec<Check>,
    /// The machine, the GPUs that were leased for the trial, and their pairs.
    tried: Option<(Machine, Vec<usize>, Vec<TriedPair>)>,
}

pub fn run(flags: &[Setting], env: Env, json: bool, peers: bool, log: Option<&Path>) -> Result<u8> {
    let colour = output::has_colour(&env);
    let Report { checks, tried } = match log {
        Some(log) => Report { checks: log::read(log)?, tried: None },
        None if peers => peers::try_pairs(request::to_look(flags, env)?)?,
        None => Report { checks: checks::run(&evidence::gather(flags, env)?), tried: None },
    };
    output::print(&match (&tried, json) {
        (Some((machine, _, pairs)), true) => doctor::json(&checks, Some(machine), pairs),
        (None, true) => doctor::json(&checks, None, &[]),
        (Some((machine, positions, pairs)), false) if !pairs.is_empty() => {
            doctor::matrix(machine, positions, pairs) + &doctor::text(&checks, colour)
        }
        (_, false) => doctor::text(&checks, colour),
    })?;
    Ok(if checks.iter().any(|check| check.status == Status::Fail) { UNHEALTHY } else { 0 })
}
