//! `gpuwrap doctor`: the machine, its pairs, or a log.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use super::acquire::{Tenure, acquire};
use super::hardware::Hardware;
use super::progress::LiveLine;
use super::site::Site;
use super::{output, verify};
use crate::error::{DriverError, Error, Result, UNHEALTHY};
use crate::input::{host, launcher, request};
use crate::lease::ledger::Ledger;
use crate::model::check::{Check, Status};
use crate::model::env::Env;
use crate::model::flags::Setting;
use crate::model::log::Scanner;
use crate::model::machine::Machine;
use crate::model::options::{Options, Peers, Verify};
use crate::model::policy::Policy;
use crate::model::request::Request;
use crate::model::text::counted;
use crate::model::topology::{Link, pairs};
use crate::model::units::Count;
use crate::probe::inventory::Depth;
use crate::probe::trials::Rigour;
use crate::report::checks::{self, Cuda, Evidence, LeaseDirectory};
use crate::report::doctor::{self, TriedPair};
use crate::report::{error::os_text, layout::gpu_list, refusal};
use crate::sys::vigil::Vigil;

#[derive(Default)]
struct Report {
    checks: Vec<Check>,
    /// The machine, the GPUs that were leased for the trial, and their pairs.
    tried: Option<(Machine, Vec<usize>, Vec<TriedPair>)>,
}

pub fn run(flags: &[Setting], env: Env, json: bool, peers: bool, log: Option<&Path>) -> Result<u8> {
    let colour = output::has_colour(&env);
    let Report { checks, tried } = match log {
        Some(log) => Report { checks: read_log(log)?, tried: None },
        None if peers => try_pairs(request::to_look(flags, env)?)?,
        None => Report { checks: checks::run(&gather(flags, env)?), tried: None },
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

fn read_log(path: &Path) -> Result<Vec<Check>> {
    let failed = |error: io::Error| Error::File {
        kind: "log",
        path: path.into(),
        problem: format!("{}; name a file, or - for standard input", os_text(&error)),
    };
    let mut log: Box<dyn Read> = if path.as_os_str() == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).map_err(failed)?)
    };
    let (mut scanner, mut chunk) = (Scanner::default(), vec![0; 64 << 10]);
    let mut is_first = true;
    while let length @ 1.. = log.read(&mut chunk).map_err(failed)? {
        if std::mem::take(&mut is_first)
            && [&b"\x1f\x8b"[..], b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"]
                .iter()
                .any(|magic| chunk[..length].starts_with(magic))
        {
            return Err(Error::File {
                kind: "log",
                path: path.into(),
                problem: "it is compressed; unpack it into gpuwrap doctor --log -".into(),
            });
        }
        scanner.feed(&chunk[..length]);
    }
    Ok(doctor::findings(&scanner.finish()))
}

/// A driver's failure is a finding here, and no reason to stop.
fn finding<T>(outcome: Result<T>) -> Result<std::result::Result<T, DriverError>> {
    match outcome {
        Err(Error::Driver(error)) => Ok(Err(error)),
        other => other.map(Ok),
    }
}

/// It makes no context.
fn gather(flags: &[Setting], env: Env) -> Result<Evidence> {
    let with_policy = request::load_policy(flags, &env).and_then(|policy| {
        let files = policy.files.iter().map(|file| file.path.clone()).collect();
        Ok((files, request::with_policy(policy, flags, Vec::new(), env.clone())?))
    });
    let (policy, request) = match with_policy {
        Ok((files, request)) => (Ok(files), request),
        Err(error) => (Err(error), request::with_policy(Policy::default(), flags, Vec::new(), env)?),
    };
    let (mut hardware, vigil) = (Hardware::open(&request)?, &mut Vigil::default());
    let ledger = request::lease_location(&request, hardware.namespace()).and_then(Ledger::open);
    let machine = finding(hardware.read(&request, Depth::Everything, vigil).and_then(|mut machine| {
        hardware.add_topology(
            &request,
            &mut machine,
            ledger.as_ref().ok().map(|ledger| &*ledger.directory),
            vigil,
        )?;
        Ok(machine)
    }))?;
    let real =
        machine.as_ref().ok().filter(|machine| hardware.described.is_none() && !machine.gpus.is_empty());
    let cuda = real.map(|machine| {
        finding(hardware.listing(&request, vigil).map(|listing| Cuda {
            order: listing.uuids(machine),
            shadowed_by_stub: listing.shadowed_by_stub,
        }))
    });
    let translated = real
        .iter()
        .flat_map(|machine| {
            (0..machine.gpus.len()).filter(|&at| host::iommu_translates(&machine.gpus[at].pci))
        })
        .collect();
    let directory = ledger.and_then(inspect_directory);
    Ok(Evidence {
        cuda: cuda.transpose()?,
        translated,
        directory,
        task: launcher::task(&request.env),
        machine,
        policy,
        request,
    })
}

fn inspect_directory(mut ledger: Ledger) -> Result<LeaseDirectory> {
    ledger.directory.check_writable()?;
    let unreadable_leases = ledger.read()?.leases.iter().filter(|lease| lease.unreadable).count();
    let path = ledger.directory.location.path.clone();
    Ok(LeaseDirectory {
        open_to_all: ledger.directory.is_open_to_all(),
        private: host::is_private(&path),
        unreadable_leases,
        path,
    })
}

/// Leases every GPU that is free, and tries each advertised pair afresh.
fn try_pairs(mut request: Request) -> Result<Report> {
    let Options { devices, exclude, machine, .. } = request.options;
    let gpus = Some(Count { min: 0, ..Count::ALL });
    request.options = Options {
        devices,
        exclude,
        machine,
        gpus,
        peers: Peers::Off,
        verify: Verify::Never,
        timeout: Some(Duration::ZERO),
        ..Options::default()
    };
    let mut vigil = Vigil::default();
    let mut site = Site::open(&request, &mut vigil)?;
    let mut machine = site.hardware.read(&request, Depth::Everything, site.vigil)?;
    let tenure = Tenure { program: "gpuwrap".into(), ..Tenure::default() };
    let held = acquire(&mut request, &mut site, &tenure, None)?;
    site.hardware.add_topology(&request, &mut machine, Some(&site.ledger.directory), site.vigil)?;
    let topology = machine.topology.clone().unwrap_or_default();
    let mut positions: Vec<usize> =
        held.grant.gpus.iter().filter_map(|gpu| machine.position(&gpu.uuid)).collect();
    positions.sort_unstable();

    let (mut queue, unadvertised): (Vec<_>, Vec<_>) =
        pairs(&positions).partition(|&(a, b)| topology.link(a, b).p2p);
    let mut tried: Vec<TriedPair> = unadvertised
        .into_iter()
        .map(|(a, b)| TriedPair { a, b, link: topology.link(a, b), bandwidth: None })
        .collect();
    let (total, mut line) = (queue.len(), LiveLine::new(&request.env));
    if total > 0 && !line.is_possible() {
        output::say(&format!("trying {}", counted(total, "pair")));
    }
    while !queue.is_empty() {
        let done = total - queue.len();
        let progress = |more| line.draw(&format!("trying pair {} of {total}", done + more + 1));
        let results = verify::try_pairs(&request, &mut site, &machine, &queue, Rigour::Time, progress)?;
        for ((a, b), result) in queue.drain(..results.len()).zip(results) {
            machine.topology.iter_mut().for_each(|topology| topology.record(a, b, result.trial));
            tried.push(TriedPair {
                a,
                b,
                link: Link { trial: result.trial, ..topology.link(a, b) },
                bandwidth: result.bandwidth,
            });
        }
        queue.retain(|&(a, b)| {
            site.failures
                .iter()
                .all(|(uuid, _)| *uuid != machine.gpus[a].uuid && *uuid != machine.gpus[b].uuid)
        });
    }

    let mut checks = doctor::pair_checks(&machine, &tried);
    for (uuid, failure) in &site.failures {
        let label = machine.position(uuid).map(|at| machine.gpus[at].label()).unwrap_or_default();
        checks.push(Check::fail(
            "pairs",
            format!("GPU {label}: {}", refusal::context_failure(*failure)),
            "see what gpuwrap doctor and dmesg say",
        ));
    }
    let left_out: Vec<String> = (0..machine.gpus.len())
        .filter(|at| !positions.contains(at))
        .map(|at| machine.gpus[at].label())
        .collect();
    if !left_out.is_empty() {
        checks.push(Check::skip(
            "pairs",
            format!("{}: not tried, being busy or ruled out", gpu_list(&left_out)),
        ));
    }
    Ok(Report { checks, tried: Some((machine, positions, tried)) })
}
