//! Describes a machine's GPUs at one moment. Elsewhere, a GPU's "position" is its place in `Machine::gpus`.

pub mod builtin;
pub(crate) mod hardware;
pub mod mask;
pub mod matrix;
pub(crate) mod simulated;
pub mod snapshot;
pub mod topology;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::machine::topology::Topology;
use crate::policy::units::{Capability, MIB};
use crate::text::join;

/// This stands in for an error code when the driver hangs or crashes on a GPU.
pub const NO_ANSWER: u32 = 0;

/// This is less memory than any context takes, and more than an idle card shows in use.
pub const TRACE_OF_A_CONTEXT: u64 = 100 * MIB;

/// This is the name of the MPS server, as the kernel cuts it at 15 bytes.
pub const MPS_SERVER: &str = "nvidia-cuda-mps";

const FIRST_PORT: u8 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub driver: String,
    /// This is set if the launch would use an MPS daemon, which may renumber the GPUs for its clients.
    pub mps: bool,
    /// These are the UUIDs of that daemon's GPUs, in its order. The list is empty if they are not known.
    pub mps_gpus: Vec<String>,
    pub gpus: Vec<Gpu>,
    /// The topology is read only when it can change an answer.
    pub topology: Option<Topology>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// This is nvidia-smi's index. A MIG instance has the index of its card.
    pub index: usize,
    /// This is the index on the whole node, if cgroups hide some GPUs and so renumber the rest.
    pub node_index: Option<usize>,
    /// If this is set, messages use `node_index`. A parallel job needs that, since each of its cgroups
    /// numbers from 0.
    pub labelled_node_wide: bool,
    /// This is empty if the GPU does not answer.
    pub uuid: String,
    pub name: String,
    /// The PCI address has the kernel's form, such as `0000:3b:00.0`.
    pub pci: String,
    pub minor: Option<usize>,
    pub capability: Option<Capability>,
    pub fabric: Fabric,
    pub mig: Option<MigInstance>,
    pub fault: Option<Fault>,
    /// This is set if bad rows of the memory will be remapped at the next reset.
    pub repair_pending: bool,
    pub mode: ComputeMode,
    pub memory: Option<Memory>,
    /// This is set if NVML could not tell what is free, so that `memory` holds only CUDA's total.
    pub memory_assumed: bool,
    pub memory_kind: MemoryKind,
    /// On GH200 and the like, the GPU's memory is this NUMA node.
    pub memory_node: Option<usize>,
    pub processes: Vec<GpuProcess>,
    /// This is set if the process that a reservation is for runs here. Its use is left out of the other fields.
    pub has_reserver: bool,
    pub utilization: Option<u32>,
    pub display: bool,
    pub persistence: Option<bool>,
    /// This field and the next three are read only for a launch that uses them.
    pub near_cpus: Vec<usize>,
    /// These are the same CPUs, grouped by the core whose threads they are. The list is empty if that is not
    /// known.
    pub near_cores: Vec<Vec<usize>>,
    /// These are the NUMA nodes of the near CPUs, in the order of `near_cores`.
    pub numa: Vec<usize>,
    /// These are the nearest network devices, all equally near.
    pub nics: Vec<Nic>,
    /// On a simulated machine, making a context fails with this code.
    pub context_error: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MigInstance {
    /// This is nvidia-smi's number for the instance within its card.
    pub slot: usize,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
}

/// A fault keeps a GPU from being granted, whoever asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// The GPU does not answer. The number is NVML's error code, or `NO_ANSWER`.
    Lost(u32),
    Forbidden,
    NeedsReset,
    /// MIG is on, so the card's instances are granted in its place.
    Partitioned,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ComputeMode {
    #[default]
    Default,
    Prohibited,
    Exclusive,
}

/// This is the state of the NVSwitch fabric that a GPU belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fabric {
    /// The fabric is ready, or the GPU has none.
    #[default]
    Ready,
    /// CUDA fails with error 802 until the Fabric Manager has done its work.
    Pending,
    /// CUDA works, but the GPU has no peers over NVLink.
    Failed,
}

/// This says who besides jobs uses a GPU's memory, and so how to read use that no listed process explains.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MemoryKind {
    /// Only jobs use the memory, so unexplained use is a job that cannot be seen from here.
    #[default]
    Own,
    /// Under WSL2, Windows uses the memory too.
    Windows,
    /// The GPU has no memory of its own, and the figures are the host's.
    Host,
    /// The memory is a NUMA node, where the kernel keeps page cache. The figures count that cache as free.
    NumaNode,
}

/// All figures are bytes. `free + used` is less than `total` by what the driver reserves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}

impl Memory {
    pub fn empty(total: u64) -> Self {
        Self { total, free: total, used: 0 }
    }

    /// Returns the most that could ever be free.
    pub fn capacity(self) -> u64 {
        self.free.saturating_add(self.used)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: u32,
    pub memory: Option<u64>,
    pub graphics: bool,
    /// This is the id of the lease that the process runs under, if that can be told.
    pub lease: Option<String>,
    pub program: Option<String>,
    pub uid: Option<u32>,
    /// This is set if the process is exiting, so that its memory is about to be free.
    pub ending: bool,
}

impl GpuProcess {
    /// An MPS server holds a context on behalf of its clients, and is not a job itself.
    pub fn is_mps_server(&self) -> bool {
        self.program.as_deref().is_some_and(|name| name.starts_with(MPS_SERVER))
    }
}

/// Adds up the processes' memory. A process whose memory is unknown counts as 0.
pub fn memory_of_processes<'a>(processes: impl IntoIterator<Item = &'a GpuProcess>) -> u64 {
    processes.into_iter().filter_map(|process| process.memory).fold(0, u64::saturating_add)
}

impl Gpu {
    /// With MIG on, the driver does not use the fabric, whose state can then stay "in progress" for good.
    pub fn waits_for_fabric(&self) -> bool {
        self.fabric == Fabric::Pending && self.mig.is_none() && self.fault != Some(Fault::Partitioned)
    }

    pub fn runs_mps(&self) -> bool {
        self.compute_processes().any(GpuProcess::is_mps_server)
    }

    /// Returns what messages call the device: `3`, or `3:1` for a MIG instance.
    pub fn label(&self) -> String {
        let index = match self.node_index {
            Some(node_index) if self.labelled_node_wide && self.answers() => node_index,
            _ => self.index,
        };
        match &self.mig {
            Some(instance) => format!("{index}:{}", instance.slot),
            None => index.to_string(),
        }
    }

    pub fn total(&self) -> u64 {
        self.memory.map_or(0, |memory| memory.total)
    }

    pub fn answers(&self) -> bool {
        !matches!(self.fault, Some(Fault::Lost(_) | Fault::Forbidden))
    }

    /// The compute instances of one MIG GPU instance share their memory, which is also part of their card's.
    pub fn shares_memory_with(&self, other: &Self) -> bool {
        let instance = |gpu: &Self| Some((gpu.index, gpu.mig.as_ref()?.gpu_instance?));
        let is_its_card = self.index == other.index && other.mig.is_none();
        self.uuid == other.uuid
            || is_its_card
            || (instance(self).is_some() && instance(self) == instance(other))
    }

    pub fn compute_processes(&self) -> impl Iterator<Item = &GpuProcess> {
        self.processes.iter().filter(|process| !process.graphics)
    }

    /// Returns the graphics processes that are jobs. On a GPU that drives a display, they are the desktop.
    pub fn renderers(&self) -> impl Iterator<Item = &GpuProcess> {
        self.processes.iter().filter(|process| process.graphics && !self.display)
    }

    /// Returns the compute processes, and the renderers that hold enough memory to be at work.
    pub fn job_processes(&self) -> impl Iterator<Item = &GpuProcess> {
        let renderers = self.renderers().filter(|process| process.memory >= Some(TRACE_OF_A_CONTEXT));
        self.compute_processes().chain(renderers)
    }

    /// Takes these processes out of the reading, as if they had ended, and notes that there were some.
    pub fn leave_out_reserver(&mut self, is_its: impl Fn(&GpuProcess) -> bool) {
        let own: Vec<GpuProcess> = self.processes.extract_if(.., |process| is_its(process)).collect();
        if own.is_empty() {
            return;
        }
        if let Some(memory) = &mut self.memory {
            let bytes = memory_of_processes(&own).min(memory.used);
            (memory.used, memory.free) = (memory.used - bytes, memory.free + bytes);
        }
        (self.has_reserver, self.utilization) = (true, None);
    }

    /// Returns the memory that jobs use, as far as that can be told.
    pub fn compute_memory(&self) -> u64 {
        if matches!(self.memory_kind, MemoryKind::Windows | MemoryKind::Host) {
            return memory_of_processes(self.compute_processes());
        }
        let graphics = self.processes.iter().filter(|process| process.graphics);
        let explained = memory_of_processes(graphics);
        self.memory.map_or(0, |memory| memory.used.saturating_sub(explained))
    }

    /// Returns whether the GPU has a context. Memory counts too, since a PID namespace hides processes but
    /// not their memory.
    pub fn is_touched(&self) -> bool {
        self.compute_processes().next().is_some() || self.compute_memory() >= TRACE_OF_A_CONTEXT
    }
}

impl Machine {
    /// Returns the first number of the driver's version, such as 580.
    pub fn driver_branch(&self) -> Option<u32> {
        self.driver.split('.').next()?.parse().ok()
    }

    /// Returns whether one process can use several MIG instances.
    pub fn shows_several_instances(&self) -> bool {
        self.driver_branch() >= Some(570)
    }

    /// Returns how many of these devices this many processes could use, if each process takes several.
    pub fn usable_together(&self, positions: &[usize], processes: usize) -> usize {
        let counts = |&(before, &at): &(usize, &usize)| {
            let is_twin = |&&other: &&usize| self.gpus[at].shares_memory_with(&self.gpus[other]);
            self.gpus[at].mig.is_none()
                || (self.shows_several_instances()
                    && positions[..before].iter().filter(is_twin).count() < processes)
        };
        positions.iter().enumerate().filter(counts).count().max(positions.len().min(1))
    }

    /// Returns the network device for a GPU. GPUs that are equally near several devices are spread over them.
    pub fn nic(&self, position: usize) -> Option<&Nic> {
        let gpu = &self.gpus[position];
        let alike = self.gpus.iter().filter(|other| other.mig.is_none() && other.nics == gpu.nics);
        // Neighbours in the list may be two ports of one card, so the GPUs step over them where they can.
        let stride = (gpu.nics.len() / alike.clone().count().max(1)).max(1);
        // Cgroups may hide the other GPUs near the same devices, and then the node-wide index spreads them.
        let choice =
            gpu.node_index.unwrap_or_else(|| alike.filter(|other| other.index < gpu.index).count() * stride);
        gpu.nics.get(choice % gpu.nics.len().max(1))
    }

    /// Returns the card that a MIG instance is on.
    pub fn card_of(&self, instance: &Gpu) -> Option<&Gpu> {
        instance.mig.as_ref()?;
        self.gpus.iter().find(|gpu| gpu.index == instance.index && gpu.mig.is_none())
    }

    /// Returns text that tells this set of GPUs from any other. Names of stored things are made from it.
    pub fn identity(&self) -> String {
        join(self.gpus.iter().map(|gpu| &gpu.uuid), ",")
    }

    pub fn position(&self, uuid: &str) -> Option<usize> {
        self.gpus.iter().position(|gpu| gpu.uuid == uuid)
    }

    /// Returns the indices of the cards that these devices are on. The instances of one card count once.
    pub fn card_labels(&self, positions: &[usize]) -> Vec<String> {
        let mut labels: Vec<String> = positions.iter().map(|&at| self.gpus[at].index.to_string()).collect();
        labels.dedup();
        labels
    }

    /// Returns whether CUDA, in PCI order, numbers the GPUs as nvidia-smi does.
    pub fn indices_are_safe(&self) -> bool {
        let plain = |gpu: &Gpu| gpu.answers() && gpu.fault != Some(Fault::Partitioned);
        !self.mps
            && self.gpus.iter().all(plain)
            && self.gpus.iter().map(|gpu| &gpu.pci).filter(|pci| !pci.is_empty()).is_sorted()
    }

    /// Returns the same GPUs with nothing running on them, which is what a waiter assumes between readings of
    /// the driver.
    pub fn emptied(&self) -> Self {
        let mut machine = self.clone();
        for gpu in &mut machine.gpus {
            gpu.processes.clear();
            (gpu.utilization, gpu.fabric) = (None, Fabric::Ready);
            gpu.memory = gpu.memory.map(|memory| Memory { free: memory.capacity(), used: 0, ..memory });
        }
        machine
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub port: u8,
}

impl Nic {
    pub fn with_first_port(name: impl Into<String>) -> Self {
        Self { name: name.into(), port: FIRST_PORT }
    }
}

/// The name goes into a command's arguments, so it must not hold anything that a shell or a program could
/// misread.
pub fn is_nic_name(text: &str) -> bool {
    text.len() < 64
        && text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

impl FromStr for Nic {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, port) =
            text.split_once(':').map_or((text, Ok(FIRST_PORT)), |(name, port)| (name, port.parse()));
        match port {
            Ok(port) if is_nic_name(name) => Ok(Self { name: name.into(), port }),
            _ => Err("write devices' names, as mlx5_0, or with a port, as mlx4_0:2".into()),
        }
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.port == FIRST_PORT {
            f.write_str(&self.name)
        } else {
            write!(f, "{}:{}", self.name, self.port)
        }
    }
}
