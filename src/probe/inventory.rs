//! Reads the machine through NVML. One GPU's failure never hides the others, and a query that is
//! unsupported leaves its field unknown.
#![forbid(unsafe_code)]

use serde::{Deserialize, Serialize};

use super::nvml::{self, Call, Device, Nvml};
use super::session::{Session, reply};
use crate::error::{DriverError, Result};
use crate::model::machine::{ComputeMode, Fault, Gpu, MAX_DEVICES, Machine, MigInstance};
use crate::model::settings::Settings;
use crate::model::topology::{Link, Pcie, Topology};
use crate::model::units::{GIB, MIB};
use crate::sys::vigil::Vigil;

/// No process and no display fits in this, so a launch spares itself the slow queries for them.
const NEXT_TO_NOTHING: u64 = 4 * MIB;
/// More than any driver keeps for itself.
const MAX_RESERVE: u64 = GIB;
const MAX_NVLINKS: u32 = 36;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Depth {
    /// Only what can change a plan; so not who is using the GPUs that others hold whole.
    Launch {
        held: Vec<String>,
    },
    Everything,
}

#[derive(Serialize, Deserialize)]
enum Question {
    Machine(Depth),
    Topology(Vec<Gpu>),
    NearCpus(usize),
}

pub struct Inventory(Session<Question>);

impl Inventory {
    pub fn start(settings: &Settings) -> Result<Self> {
        let answer = |nvml: &mut Nvml, question| match question {
            Question::Machine(depth) => reply(machine(nvml, &depth, settings)),
            Question::Topology(gpus) => reply(Ok(topology(nvml, &gpus))),
            Question::NearCpus(index) => {
                reply(Ok(nvml.device(index as u32).and_then(Device::near_cpus).unwrap_or_default()))
            }
        };
        Session::start(settings.probe_timeout(), Nvml::load, answer).map(Self)
    }

    pub fn machine(&mut self, depth: Depth, vigil: &mut Vigil) -> Result<Machine> {
        self.0.ask(&Question::Machine(depth), vigil)
    }

    pub fn topology(&mut self, machine: &Machine, vigil: &mut Vigil) -> Result<Topology> {
        self.0.ask(&Question::Topology(machine.gpus.clone()), vigil)
    }

    pub fn near_cpus(&mut self, index: usize, vigil: &mut Vigil) -> Result<Vec<usize>> {
        self.0.ask(&Question::NearCpus(index), vigil)
    }

    pub fn end(mut self) -> Result<()> {
        self.0.end().map(drop)
    }
}

fn machine(nvml: &Nvml, depth: &Depth, settings: &Settings) -> std::result::Result<Machine, DriverError> {
    let count = nvml.count().map_err(|code| nvml::failed("nvmlDeviceGetCount", code))?;
    // A first handle can take seconds, so all come before any memory is read.
    let devices: Vec<Call<Device>> =
        (0..count.min(MAX_DEVICES as u32)).map(|index| nvml.device(index)).collect();
    let mut gpus = Vec::new();
    for (index, device) in devices.into_iter().enumerate() {
        let mut gpu = Gpu { index, ..Gpu::default() };
        let instances =
            device.and_then(|device| read_card(device, &mut gpu, depth, settings)).unwrap_or_else(|code| {
                gpu.fault = Some(match code {
                    nvml::NO_PERMISSION => Fault::Forbidden,
                    nvml::RESET_REQUIRED => Fault::NeedsReset,
                    code => Fault::Lost(code),
                });
                Vec::new()
            });
        gpus.push(gpu);
        gpus.extend(instances);
    }
    Ok(Machine { driver: nvml.driver_version().unwrap_or_default(), gpus, ..Machine::default() })
}

/// An error that means the GPU has failed stays one; any other means that it cannot say.
fn optional<T>(call: Call<T>) -> Call<Option<T>> {
    match call {
        Err(code @ (nvml::GPU_IS_LOST | nvml::RESET_REQUIRED)) => Err(code),
        other => Ok(other.ok()),
    }
}

/// Returns its MIG instances.
fn read_card(device: Device, gpu: &mut Gpu, depth: &Depth, settings: &Settings) -> Call<Vec<Gpu>> {
    gpu.uuid = device.uuid()?;
    gpu.name = optional(device.name())?.unwrap_or_default();
    gpu.pci = optional(device.pci())?.unwrap_or_default();
    gpu.mode = match optional(device.compute_mode())? {
        Some(2) => ComputeMode::Prohibited,
        Some(1 | 3) => ComputeMode::Exclusive,
        _ => ComputeMode::Default,
    };
    if *depth == Depth::Everything {
        gpu.minor = device.minor().ok().map(|minor| minor as usize);
        gpu.persistence = device.is_persistent().ok();
    }
    gpu.fault = (optional(device.awaits_reset())? == Some(true)).then_some(Fault::NeedsReset);
    if optional(device.is_partitioned())? != Some(true) {
        read_use(device, gpu, depth, settings)?;
        return Ok(Vec::new());
    }
    let instance = |(slot, device): (u32, Device)| {
        let (gpu_instance, compute_instance) =
            (device.gpu_instance_id().ok(), device.compute_instance_id().ok());
        let mut instance = Gpu {
            uuid: device.uuid().ok()?,
            name: device.name().unwrap_or_else(|_| gpu.name.clone()),
            mig: Some(MigInstance { slot: slot as usize, gpu_instance, compute_instance }),
            ..gpu.clone()
        };
        if let Err(code) = read_use(device, &mut instance, depth, settings) {
            instance.fault = Some(Fault::Lost(code));
        }
        Some(instance)
    };
    let instances = device.instances().into_iter().filter_map(instance).collect();
    gpu.fault = Some(Fault::Partitioned);
    Ok(instances)
}

fn read_use(device: Device, gpu: &mut Gpu, depth: &Depth, settings: &Settings) -> Call<()> {
    let memory = match device.memory() {
        Err(nvml::UNKNOWN) => return Err(nvml::UNKNOWN),
        other => optional(other)?.filter(|(memory, _)| memory.total > 0),
    };
    gpu.memory = memory.map(|(memory, _)| memory);
    if matches!(depth, Depth::Launch { held } if held.contains(&gpu.uuid)) {
        return Ok(());
    }
    let everything = *depth == Depth::Everything;
    if everything || gpu.memory.is_none_or(|memory| memory.used > NEXT_TO_NOTHING) {
        gpu.processes = device.processes(false).unwrap_or_default();
        let mut graphics = device.processes(true).unwrap_or_default();
        // A process that does both is in both lists, with all its memory in each.
        graphics.retain(|process| {
            process.pid == 0 || gpu.processes.iter().all(|compute| compute.pid != process.pid)
        });
        gpu.processes.extend(graphics);
        gpu.display = device.drives_display().unwrap_or(false);
    }
    // An idle card would otherwise look as if it had a context.
    if let (Some(memory), Some((_, true))) = (&mut gpu.memory, memory) {
        let listed = gpu.processes.iter().filter_map(|process| process.memory).fold(0, u64::saturating_add);
        memory.used -= memory.used.saturating_sub(listed).min(MAX_RESERVE);
    }
    if everything || (gpu.is_touched() && gpu.compute_memory() <= settings.idle_memory(gpu.total())) {
        gpu.utilization = device.utilization().ok();
    }
    Ok(())
}

struct Card<'a> {
    device: Device<'a>,
    to_switch: usize,
    /// The PCI address at the far end of each other NVLink.
    far_ends: Vec<String>,
}

fn card<'a>(nvml: &'a Nvml, gpu: &Gpu) -> Option<Card<'a>> {
    let is_whole = gpu.answers() && gpu.mig.is_none() && gpu.fault != Some(Fault::Partitioned);
    let device = is_whole.then(|| nvml.device(gpu.index as u32).ok())??;
    let mut card = Card { device, to_switch: 0, far_ends: Vec::new() };
    let states = (0..MAX_NVLINKS).map(|link| (link, device.nvlink_is_up(link)));
    for (link, _) in
        states.take_while(|(_, up)| *up != Err(nvml::INVALID_ARGUMENT)).filter(|(_, up)| *up == Ok(true))
    {
        match (device.nvlink_reaches_switch(link), device.nvlink_far_end(link)) {
            // In a virtual machine a switch may have no address.
            (Ok(true), _) | (Err(_), Err(_)) => card.to_switch += 1,
            (_, far_end) => card.far_ends.extend(far_end),
        }
    }
    Some(card)
}

fn topology(nvml: &Nvml, gpus: &[Gpu]) -> Topology {
    let cards: Vec<Option<Card>> = gpus.iter().map(|gpu| card(nvml, gpu)).collect();
    Topology::from_fn(gpus.len(), |a, b| {
        let (Some(one), Some(other)) = (&cards[a], &cards[b]) else { return Link::default() };
        let direct = one.far_ends.iter().filter(|&far_end| *far_end == gpus[b].pci).count();
        let switched = one.to_switch.min(other.to_switch);
        Link {
            pcie: match one.device.common_ancestor(other.device) {
                Ok(0) => Pcie::Board,
                Ok(10) => Pcie::Pix,
                Ok(20) => Pcie::Pxb,
                Ok(30) => Pcie::Phb,
                Ok(40) => Pcie::Node,
                _ => Pcie::Sys,
            },
            nvlinks: direct.max(switched) as u8,
            switched: switched > 0,
            p2p: one.device.advertises_p2p(other.device) && other.device.advertises_p2p(one.device),
            ..Link::default()
        }
    })
}
