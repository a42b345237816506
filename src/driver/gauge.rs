//! Runs a child that reads a job's GPUs again and again, and keeps no other GPU open.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;

use crate::driver::nvml::{Device, Nvml};
use crate::fence::rules::minor_of;
use crate::fence::wall::Fence;
use crate::machine::{GpuProcess, Memory};
use crate::measure::meter::{Load, WatchedGpu};
use crate::sys;
use crate::sys::child::Child;

/// The driver works out each process's load about once a second, or more often.
const LOAD_WINDOW_MICROS: u64 = 1_000_000;

/// A gauge reads one of the job's GPUs. A query that fails leaves its figure unknown.
pub struct Gauge<'a> {
    device: Option<Device<'a>>,
    pub gpu: WatchedGpu,
}

/// `body` runs in the child, with a gauge for each GPU. The caller keeps the deadline: it must kill a
/// child that falls silent. If NVML cannot be loaded, the child ends at once.
pub fn start(gpus: &[WatchedGpu], body: impl FnOnce(&[Gauge], UnixStream)) -> io::Result<Child> {
    Child::spawn(None, |socket| {
        // NVML opens every GPU's device file as it starts, and an open file would block that GPU's reset.
        let minors: Option<Vec<usize>> = gpus.iter().map(|gpu| gpu.minor).collect();
        let is_fenced = minors.clone().is_some_and(|minors| Fence { minors }.try_enter().is_ok());
        let Ok(nvml) = Nvml::load() else { return };
        let gauge = |gpu: &WatchedGpu| Gauge { device: find(&nvml, gpu), gpu: gpu.clone() };
        let gauges: Vec<Gauge> = gpus.iter().map(gauge).collect();
        if let Some(minors) = minors
            && !is_fenced
        {
            sys::let_go_of(|_, file| {
                file.parent() == Some(Path::new("/dev"))
                    && minor_of(file).is_some_and(|n| !minors.contains(&n))
            });
        }
        body(&gauges, socket);
    })
}

/// A fence renumbers the GPUs, so the index is only the first place to look.
fn find<'a>(nvml: &'a Nvml, gpu: &WatchedGpu) -> Option<Device<'a>> {
    let is_it = |device: &Device| device.uuid().is_ok_and(|uuid| uuid == gpu.uuid);
    let indices = [gpu.index as u32].into_iter().chain(0..nvml.count().ok()?);
    indices.filter_map(|index| nvml.device(index).ok()).find_map(|card| {
        if is_it(&card) {
            return Some(card);
        }
        card.instances().into_iter().map(|(_, instance)| instance).find(is_it)
    })
}

impl Gauge<'_> {
    pub fn memory(&self) -> Option<Memory> {
        self.device?.memory().ok().map(|(memory, _)| memory)
    }

    /// An MPS client is in the compute list too, so the list of MPS clients is not needed.
    pub fn processes(&self) -> Vec<GpuProcess> {
        self.device.map(Device::all_processes).unwrap_or_default()
    }

    pub fn load(&self) -> Load {
        let Some(device) = self.device else { return Load::default() };
        let total = device.utilization().ok();
        if !self.gpu.is_shared || total.is_none_or(|percent| percent == 0) {
            return Load { total, by_process: None };
        }
        let by_process = device.utilization_by_process(sys::now().saturating_sub(LOAD_WINDOW_MICROS));
        Load { total, by_process: by_process.ok() }
    }
}
