//! Tries claimed GPUs for real: a context on each that is in doubt, and each pair not yet tried.

use super::output;
use super::site::Site;
use crate::error::Result;
use crate::model::machine::Machine;
use crate::model::refusal::ContextFailure;
use crate::model::request::Request;
use crate::model::topology::Trial;
use crate::model::units::show_size;
use crate::plan::decide::Choice;
use crate::probe::trials::{Bench, PairResult, Rigour};

/// When it fails, the site knows what did, and the next plan does without that.
pub fn passes(request: &Request, site: &mut Site, machine: &Machine, choice: &Choice) -> Result<bool> {
    let mut all_fit = true;
    for &position in &choice.doubted {
        all_fit &= context_fits(request, site, machine, position)?;
    }
    if !all_fit || choice.untried.is_empty() {
        return Ok(all_fit);
    }
    let rigour = if request.options.peers.is_strict() { Rigour::Copy } else { Rigour::Enable };
    let results = try_pairs(request, site, machine, &choice.untried, rigour, |_| {})?;
    Ok(results.len() == choice.untried.len() && results.iter().all(|result| !result.trial.is_broken()))
}

fn fail(site: &mut Site, machine: &Machine, position: usize, failure: ContextFailure) {
    site.failures.push((machine.gpus[position].uuid.clone(), failure));
    if failure.passes() {
        site.retry_later();
    }
}

/// Each GPU gets a process of its own, so that a failure is known to be that GPU's.
pub fn context_fits(request: &Request, site: &mut Site, machine: &Machine, position: usize) -> Result<bool> {
    let gpu = &machine.gpus[position];
    let room = if site.hardware.described.is_some() {
        gpu.context_error.map_or(Ok(gpu.memory.map_or(u64::MAX, |memory| memory.free)), |code| {
            Err(ContextFailure::Code(code))
        })
    } else {
        let mut bench = Bench::start(&[&gpu.uuid], request.settings.probe_timeout(), site.vigil)?;
        let room = bench.context(0, site.vigil)?;
        bench.end(site.vigil)?;
        room
    };
    // Where no plan could see the room, the reserve is held here, less the half that a bare context takes.
    let is_unknown = gpu.memory.is_none() || gpu.memory_assumed;
    let margin = if is_unknown { request.settings.context_reserve(gpu.total()) / 2 } else { 0 };
    let least = request.options.mem_on(gpu.total()) + margin;
    match room.and_then(|free| if free < least { Err(ContextFailure::Cramped(free)) } else { Ok(free) }) {
        Ok(free) => {
            output::detail(request, || {
                format!("a real context on GPU {} works, and leaves {}", gpu.label(), show_size(free))
            });
            Ok(true)
        }
        Err(failure) => {
            fail(site, machine, position, failure);
            Ok(false)
        }
    }
}

/// Tries the pairs in turn, and records the results. It stops short after a pair that hangs or
/// crashes, and tries none if a GPU takes no context. `progress` is told how many are done.
pub fn try_pairs(
    request: &Request,
    site: &mut Site,
    machine: &Machine,
    pairs: &[(usize, usize)],
    rigour: Rigour,
    progress: impl FnMut(usize),
) -> Result<Vec<PairResult>> {
    let results =
        match site.hardware.described.as_ref().and_then(|described| described.machine.topology.as_ref()) {
            Some(described) => {
                let trial = |&(a, b): &(usize, usize)| {
                    Some(described.link(a, b).trial)
                        .filter(|trial| trial.is_broken())
                        .unwrap_or(Trial::Copied)
                };
                pairs.iter().map(|pair| PairResult { trial: trial(pair), bandwidth: None }).collect()
            }
            None => try_for_real(request, site, machine, pairs, rigour, progress)?,
        };
    let trials: Vec<_> = pairs.iter().zip(&results).map(|(&(a, b), result)| (a, b, result.trial)).collect();
    for &(a, b, trial) in &trials {
        output::detail(request, || {
            format!("GPUs {} and {}: {trial}", machine.gpus[a].label(), machine.gpus[b].label())
        });
        if trial == Trial::NoSlot {
            site.retry_later();
        }
    }
    site.hardware.record(machine, &trials, &site.ledger.directory);
    Ok(results)
}

fn try_for_real(
    request: &Request,
    site: &mut Site,
    machine: &Machine,
    pairs: &[(usize, usize)],
    rigour: Rigour,
    mut progress: impl FnMut(usize),
) -> Result<Vec<PairResult>> {
    let mut positions: Vec<usize> = pairs.iter().flat_map(|&(a, b)| [a, b]).collect();
    positions.sort_unstable();
    positions.dedup();
    let uuids: Vec<&str> = positions.iter().map(|&at| machine.gpus[at].uuid.as_str()).collect();
    let mut bench = Bench::start(&uuids, request.settings.probe_timeout(), site.vigil)?;
    for (place, &position) in positions.iter().enumerate() {
        if let Err(failure) = bench.context(place, site.vigil)? {
            bench.end(site.vigil)?;
            // A GPU that has vanished cuts the mask short, so the fault may be another's.
            let known = site.failures.len();
            for &suspect in positions.iter().filter(|_| matches!(failure, ContextFailure::Code(_))) {
                context_fits(request, site, machine, suspect)?;
            }
            if site.failures.len() == known {
                fail(site, machine, position, failure);
            }
            return Ok(Vec::new());
        }
    }
    let place = |position| positions.partition_point(|&other| other < position);
    let mut results = Vec::new();
    for &(a, b) in pairs {
        progress(results.len());
        let result = bench.pair(place(a), place(b), rigour, site.vigil)?;
        results.push(result);
        if matches!(result.trial, Trial::Hung | Trial::Crashed) {
            break;
        }
    }
    bench.end(site.vigil)?;
    Ok(results)
}
