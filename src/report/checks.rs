//! `doctor`'s checks: from what was found on a machine to a status, a cause and a fix each.
//!
//! People paste the result in public, so it names no user, host, program or home directory.

mod hardware;
mod surroundings;

use std::path::PathBuf;

use self::hardware::{cuda, driver, numbering, partitions, peers, persistence, states};
use self::surroundings::{directory, launcher, mask, order, policy};
use crate::error::{DriverError, Error};
use crate::model::check::Check;
use crate::model::launchers::Task;
use crate::model::machine::Machine;
use crate::model::request::Request;

pub struct Cuda {
    /// UUIDs, in its default order.
    pub order: Vec<String>,
    pub shadowed_by_stub: bool,
}

pub struct LeaseDirectory {
    pub path: PathBuf,
    pub open_to_all: bool,
    pub private: bool,
    pub unreadable_leases: usize,
}

pub struct Evidence {
    /// Made without the policy, if that is broken.
    pub request: Request,
    pub policy: Result<Vec<PathBuf>, Error>,
    pub machine: Result<Machine, DriverError>,
    /// `None` for a described machine, or without NVML.
    pub cuda: Option<Result<Cuda, DriverError>>,
    /// The positions of the GPUs whose addresses an IOMMU translates.
    pub translated: Vec<usize>,
    pub directory: Result<LeaseDirectory, Error>,
    pub task: Result<Option<Task>, Error>,
}

pub fn run(evidence: &Evidence) -> Vec<Check> {
    let mut checks = vec![driver(evidence)];
    checks.extend(evidence.cuda.as_ref().map(cuda));
    let machine = evidence.machine.as_ref().ok().filter(|machine| !machine.gpus.is_empty());
    if let Some(machine) = machine {
        checks.extend(states(evidence, machine));
        checks.extend([persistence(machine), partitions(machine), numbering(evidence, machine)]);
        checks.extend(peers(evidence, machine));
    }
    checks.extend([
        mask(evidence, machine),
        order(evidence),
        directory(evidence),
        policy(evidence),
        launcher(evidence),
    ]);
    let home = evidence.request.env.text("HOME").filter(|home| home.len() > 1);
    let login = ["USER", "LOGNAME"].iter().find_map(|name| evidence.request.env.text(name));
    for check in &mut checks {
        check.detail = home.iter().fold(check.detail.clone(), |text, home| text.replace(home, "~"));
        check.detail = login
            .iter()
            .fold(check.detail.clone(), |text, login| text.replace(&format!("/{login}/"), "/$USER/"));
    }
    checks
}

fn cuda_order(evidence: &Evidence) -> Option<&[String]> {
    Some(&evidence.cuda.as_ref()?.as_ref().ok()?.order)
}
