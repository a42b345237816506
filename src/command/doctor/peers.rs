//! `doctor --peers`: leases every GPU that is free, and tries each advertised pair afresh.

use std::time::Duration;

use super::Report;
use crate::command::acquire::{Tenure, acquire};
use crate::command::progress::LiveLine;
use crate::command::site::Site;
use crate::command::{output, verify};
use crate::error::Result;
use crate::model::check::Check;
use crate::model::options::{Options, Peers, Verify};
use crate::model::request::Request;
use crate::model::text::counted;
use crate::model::topology::{Link, pairs};
use crate::model::units::Count;
use crate::probe::inventory::Depth;
use crate::probe::trials::Rigour;
use crate::report::doctor::{self, TriedPair};
use crate::report::{layout::gpu_list, refusal};
use crate::sys::vigil::Vigil;

pub(super) fn try_pairs(mut request: Request) -> Result<Report> {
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
