//! `doctor`'s checks: from what was found on a machine to a status, a cause and a fix each.
//!
//! People paste the result in public, so it names no user, host, program or home directory.

use std::path::PathBuf;

use super::error;
use super::layout::{gpu_list, gpus};
use crate::error::{DriverError, Error};
use crate::model::check::Check;
use crate::model::devices::Numbering;
use crate::model::env;
use crate::model::launchers::Task;
use crate::model::machine::{ComputeMode, Fault, Gpu, Machine};
use crate::model::mask::as_the_driver_reads;
use crate::model::refusal::Cause;
use crate::model::request::Request;
use crate::model::scheduler::Allocation;
use crate::model::text::{join, printable, quoted};
use crate::model::topology::pairs;
use crate::plan::bounds;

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

fn driver_failure(name: &'static str, failure: &DriverError) -> Check {
    let (cause, remedy) = error::driver(failure);
    Check::fail(name, cause, remedy)
}

fn driver(evidence: &Evidence) -> Check {
    let machine = match &evidence.machine {
        Ok(machine) => machine,
        Err(failure) => return driver_failure("driver", failure),
    };
    let mut models: Vec<String> =
        cards(machine).filter(|gpu| gpu.answers()).map(|gpu| printable(&gpu.name)).collect();
    models.sort();
    models.dedup();
    let found = format!("{} ({})", gpus(cards(machine).count()), models.join(", "));
    match (&evidence.request.options.machine, machine.gpus.len()) {
        (Some(_), _) => Check::skip("driver", format!("not asked; a simulated machine of {found}")),
        (None, 0) => Check::fail(
            "driver",
            format!("version {} shows no GPU", machine.driver),
            "give the job or container a GPU, or see what dmesg says",
        ),
        (None, _) => Check::ok("driver", format!("version {}, {found}", machine.driver)),
    }
}

fn cuda(found: &Result<Cuda, DriverError>) -> Check {
    match found {
        Err(failure) => driver_failure("cuda", failure),
        Ok(Cuda { shadowed_by_stub: true, .. }) => Check::warn(
            "cuda",
            "a toolkit's stub named libcuda.so shadows the driver; programs that load that name get error 34",
            "take the toolkit's stubs directory off LD_LIBRARY_PATH",
        ),
        Ok(cuda) => Check::ok("cuda", format!("it starts, and shows {}", gpus(cuda.order.len()))),
    }
}

fn cards(machine: &Machine) -> impl Iterator<Item = &Gpu> {
    machine.gpus.iter().filter(|gpu| gpu.mig.is_none())
}

/// The GPUs of which `test` holds, if there are any.
fn those(machine: &Machine, test: impl Fn(&Gpu) -> bool) -> Option<String> {
    let labels: Vec<String> = machine.gpus.iter().filter(|gpu| test(gpu)).map(Gpu::label).collect();
    (!labels.is_empty()).then(|| gpu_list(&labels))
}

fn states(evidence: &Evidence, machine: &Machine) -> Vec<Check> {
    let is_full = |gpu: &Gpu| {
        gpu.memory.is_some_and(|memory| memory.free < evidence.request.settings.context_reserve(memory.total))
    };
    let found = [
        those(machine, |gpu| matches!(gpu.fault, Some(Fault::Lost(_)))).map(|which| {
            Check::fail("gpus", format!("{which}: lost; gpuwrap avoids it, but NCCL fails while any GPU is lost"), "look for Xid in dmesg, and reboot")
        }),
        those(machine, |gpu| gpu.fault == Some(Fault::NeedsReset))
            .map(|which| Check::fail("gpus", format!("{which}: memory errors wait for a reset"), "as root, with the GPU idle: nvidia-smi -r -i INDEX")),
        those(machine, |gpu| gpu.mode == ComputeMode::Prohibited)
            .map(|which| Check::warn("gpus", format!("{which}: compute mode is prohibited"), "as root: nvidia-smi -c DEFAULT -i INDEX")),
        those(machine, |gpu| gpu.mode == ComputeMode::Exclusive).map(|which| {
            let fix = "run jobs through gpuwrap; to share the GPU, as root: nvidia-smi -c DEFAULT -i INDEX";
            Check::warn("gpus", format!("{which}: exclusive-process mode, so a second process gets error 46"), fix)
        }),
        those(machine, is_full).map(|which| {
            let detail = format!("{which}: full; a program that so much as touches it gets \"out of memory\", whichever GPU it meant to use");
            Check::warn("gpus", detail, "run it as gpuwrap -- COMMAND, which hides full GPUs")
        }),
    ];
    let found: Vec<Check> = found.into_iter().flatten().collect();
    if found.is_empty() {
        vec![Check::ok("gpus", "none is lost, full, prohibited or exclusive")]
    } else {
        found
    }
}

fn persistence(machine: &Machine) -> Check {
    match those(machine, |gpu| gpu.persistence == Some(false)) {
        Some(which) => Check::warn(
            "persistence",
            format!("{which}: off, so each start may take seconds"),
            "as root: nvidia-smi -pm 1",
        ),
        None if machine.gpus.iter().any(|gpu| gpu.persistence.is_some()) => Check::ok("persistence", "on"),
        None => Check::skip("persistence", "unknown"),
    }
}

fn partitions(machine: &Machine) -> Check {
    let is_split = |gpu: &Gpu| gpu.fault == Some(Fault::Partitioned);
    let is_bare = |gpu: &Gpu| {
        is_split(gpu) && machine.gpus.iter().all(|other| other.index != gpu.index || other.mig.is_none())
    };
    if let Some(which) = those(machine, is_bare) {
        return Check::warn(
            "mig-mps",
            format!("{which}: MIG is on with no instance, so nothing can run there"),
            "as root, make instances with nvidia-smi mig -cgi",
        );
    }
    let found = [
        those(machine, is_split).map(|which| format!("MIG is on for {which}")),
        machine.mps.then(|| "an MPS daemon is running".into()),
    ];
    match join(found.into_iter().flatten(), " and ") {
        none if none.is_empty() => Check::ok("mig-mps", "neither is on"),
        found => Check::ok("mig-mps", format!("{found}; gpuwrap exports UUIDs")),
    }
}

fn cuda_order(evidence: &Evidence) -> Option<&[String]> {
    Some(&evidence.cuda.as_ref()?.as_ref().ok()?.order)
}

fn numbering(evidence: &Evidence, machine: &Machine) -> Check {
    let in_cuda: Vec<usize> = cuda_order(evidence)
        .into_iter()
        .flatten()
        .filter_map(|uuid| Some(machine.gpus[machine.position(uuid)?].index))
        .collect();
    if !in_cuda.is_sorted() {
        let detail =
            format!("CUDA's default ordinals 0, 1, ... are nvidia-smi's GPUs {}", join(&in_cuda, ","));
        return Check::warn("numbering", detail, "export CUDA_DEVICE_ORDER=PCI_BUS_ID, as gpuwrap does");
    }
    let others = |name: &str, number: fn(&Gpu) -> Option<usize>| {
        let numbers: Vec<usize> = cards(machine).map(|gpu| number(gpu).unwrap_or(gpu.index)).collect();
        (!numbers.iter().copied().eq(cards(machine).map(|gpu| gpu.index)))
            .then(|| format!("; {name} are {}", join(numbers, ",")))
    };
    let others = [
        others("the node-wide indices", |gpu| gpu.node_index),
        others("the /dev/nvidia numbers", |gpu| gpu.minor),
    ];
    let agreement = if in_cuda.is_empty() { "CUDA was not asked" } else { "CUDA and nvidia-smi agree" };
    Check::ok("numbering", format!("{agreement}{}", join(others.into_iter().flatten(), "")))
}

fn peers(evidence: &Evidence, machine: &Machine) -> [Check; 2] {
    let (topology, limit) =
        (machine.topology.clone().unwrap_or_default(), evidence.request.settings.max_peer_group());
    let all: Vec<usize> = (0..machine.gpus.len()).collect();
    let most = all
        .iter()
        .map(|&a| all.iter().filter(|&&b| topology.link(a, b).takes_a_slot()).count())
        .max()
        .unwrap_or(0);
    let advertised = pairs(&all).filter(|&(a, b)| topology.link(a, b).p2p).count();
    let peers = match pairs(&all).find(|&(a, b)| topology.link(a, b).trial.is_broken()) {
        Some((a, b)) => {
            let detail = format!(
                "GPUs {} and {}: {}",
                machine.gpus[a].label(),
                machine.gpus[b].label(),
                topology.link(a, b).trial
            );
            Check::warn(
                "peers",
                detail,
                "gpuwrap avoids such pairs; gpuwrap doctor --peers tries them all again",
            )
        }
        None if most >= limit => Check::warn(
            "peers",
            format!(
                "a GPU has {most} peers and 8 peer slots, so a program that peers all it sees can fail with error 711"
            ),
            format!("run it as gpuwrap -n all -- COMMAND, which shows it at most {limit}"),
        ),
        None => Check::ok(
            "peers",
            format!(
                "{} advertise peer access, within the limit",
                crate::model::text::counted(advertised, "pair")
            ),
        ),
    };
    let over_pcie = |&(a, b): &(usize, usize)| topology.link(a, b).p2p && topology.link(a, b).nvlinks == 0;
    let iommu = match pairs(&all)
        .filter(over_pcie)
        .any(|(a, b)| evidence.translated.contains(&a) || evidence.translated.contains(&b))
    {
        true => Check::warn(
            "iommu",
            "it translates for GPUs that peer over PCIe, which can corrupt their copies",
            "boot with iommu=pt; test with gpuwrap doctor --peers",
        ),
        false => Check::ok("iommu", "no translated GPU peers over PCIe"),
    };
    [peers, iommu]
}

fn mask(evidence: &Evidence, machine: Option<&Machine>) -> Check {
    let list = match bounds::inherited(&evidence.request) {
        Ok(None) => return Check::ok("mask", "CUDA_VISIBLE_DEVICES is unset"),
        Ok(Some(list)) => list,
        Err(Cause::BadList { value, problem, .. }) => {
            return Check::fail(
                "mask",
                format!("CUDA_VISIBLE_DEVICES is {}: {problem}", quoted(&value)),
                "write indices and commas, as 0,1, or unset it",
            );
        }
        Err(Cause::NoGpuAllowed { mask }) => {
            return Check::fail(
                "mask",
                format!("CUDA_VISIBLE_DEVICES is {}, which hides every GPU", quoted(&mask)),
                "unset it, or ask the scheduler for GPUs",
            );
        }
        Err(_) => {
            return Check::fail(
                "mask",
                "this Slurm job was granted no GPU here",
                "ask with --gres=gpu:N, and start through srun",
            );
        }
    };
    let written = format!("CUDA_VISIBLE_DEVICES is {}", quoted(&list.text));
    let Some(machine) = machine else {
        return Check::skip("mask", format!("{written}, and there is no GPU to hold it against"));
    };
    let order = evidence.request.env.get(env::ORDER);
    let numbering_under =
        |applies: bool| cuda_order(evidence).filter(|_| applies).map_or(Numbering::Cuda, Numbering::Listed);
    let meant = match list.resolve(machine, numbering_under(bounds::needs_cuda_order(&evidence.request.env)))
    {
        Ok(meant) if !meant.gpus.is_empty() => meant,
        outcome => {
            return Check::fail(
                "mask",
                format!("{written}: {}", outcome.err().unwrap_or("it names no GPU here".into())),
                "name GPUs that nvidia-smi -L lists",
            );
        }
    };
    let driver = as_the_driver_reads(
        &list.text,
        machine,
        numbering_under(order.is_none_or(|order| order != "PCI_BUS_ID")),
    );
    let indices = |positions: &[usize]| {
        let mut indices: Vec<String> =
            positions.iter().map(|&at| machine.gpus[at].index.to_string()).collect();
        indices.dedup();
        indices
    };
    let (read, driver) = (indices(&meant.gpus), indices(&driver));
    let detail =
        format!("{written}: it means {}, and the driver reads {}", gpu_list(&read), gpu_list(&driver));
    match read == driver && meant.missing.is_empty() {
        true => Check::ok("mask", detail),
        false => Check::warn(
            "mask",
            detail,
            format!(
                "export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={}, or run through gpuwrap",
                read.join(",")
            ),
        ),
    }
}

fn order(evidence: &Evidence) -> Check {
    match evidence.request.env.get(env::ORDER).as_deref() {
        None => Check::ok("order", "CUDA_DEVICE_ORDER is unset, so the driver puts the fastest first"),
        Some(order @ ("PCI_BUS_ID" | "FASTEST_FIRST")) => {
            Check::ok("order", format!("CUDA_DEVICE_ORDER is {order}"))
        }
        Some(other) => Check::fail(
            "order",
            format!("CUDA_DEVICE_ORDER is {}, so CUDA fails with error 101", quoted(other)),
            "export CUDA_DEVICE_ORDER=PCI_BUS_ID",
        ),
    }
}

fn directory(evidence: &Evidence) -> Check {
    let found = match &evidence.directory {
        Ok(found) => found,
        Err(Error::LeaseDirectory { action, path, cause }) => {
            let detail =
                format!("cannot {action} {}: {}", printable(&path.to_string_lossy()), error::os_text(cause));
            return Check::fail("leases", detail, error::directory_remedy(cause));
        }
        Err(_) => {
            return Check::fail(
                "leases",
                "the lease directory cannot be found",
                "mount /proc, and make GPUWRAP_STATE_DIR absolute or unset it",
            );
        }
    };
    let path = printable(&found.path.to_string_lossy());
    if found.unreadable_leases > 0 {
        Check::fail(
            "leases",
            format!("{path} holds a live lease that cannot be read, which keeps every GPU"),
            "gpuwrap status names it, and gpuwrap release ends it",
        )
    } else if !found.open_to_all {
        Check::warn(
            "leases",
            format!("{path} is closed to some users"),
            "if they share the GPUs, its owner can open it with chmod 777",
        )
    } else if found.private {
        Check::warn(
            "leases",
            format!("{path} is private to this container or service"),
            "mount the host's directory there, or run gpuwrap outside",
        )
    } else {
        Check::ok("leases", format!("{path} is open to all users"))
    }
}

fn policy(evidence: &Evidence) -> Check {
    let shown = |path: &PathBuf| printable(&path.to_string_lossy());
    const FIX: &str = "correct it; gpuwrap explain gives the whole message";
    match &evidence.policy {
        Ok(files) if files.is_empty() => Check::ok("policy", "no file, so the defaults apply"),
        Ok(files) => Check::ok("policy", join(files.iter().map(shown), ", then ")),
        Err(Error::File { path, problem, .. }) => {
            // A quoted line may hold a secret.
            let unquoted = problem
                .split_once('\'')
                .zip(problem.rsplit_once('\''))
                .map(|((before, _), (_, after))| format!("{before}'...'{after}"));
            Check::fail("policy", format!("{}: {}", shown(path), unquoted.as_ref().unwrap_or(problem)), FIX)
        }
        Err(_) => Check::fail("policy", "it names a profile that no file has", FIX),
    }
}

fn launcher(evidence: &Evidence) -> Check {
    let scheduled = if matches!(evidence.request.allocation, Allocation::Granted(_)) {
        ", inside a scheduler's grant"
    } else {
        ""
    };
    match &evidence.task {
        Ok(None) => Check::ok("launcher", format!("none{scheduled}")),
        Ok(Some(task)) => Check::ok(
            "launcher",
            format!(
                "{}: rank {} of {} on this node{scheduled}",
                task.launcher.name, task.rank, task.local_size
            ),
        ),
        Err(_) => Check::fail(
            "launcher",
            "a launcher's variables give a rank that is not among its ranks",
            "unset those left over, or launch with --no-ranks",
        ),
    }
}
