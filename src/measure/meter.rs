//! Adds up the samples of a job's GPUs into its figures.

use serde::{Deserialize, Serialize};

use crate::machine::{Memory, TRACE_OF_A_CONTEXT};

/// The mean load is given only if at most one in this many of its samples is hidden.
const HIDDEN_LOADS_ONE_IN: u64 = 20;

/// This is one of a job's GPUs, as it was just before the job started.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WatchedGpu {
    /// This is nvidia-smi's index, outside the job's fence.
    pub index: usize,
    pub uuid: String,
    pub minor: Option<usize>,
    /// This is set if the job has only a budget on the GPU.
    pub is_shared: bool,
    pub free_before: Option<u64>,
    /// This is set if some process had a context on the GPU.
    pub was_touched: bool,
}

/// This says whom a process on the GPU belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Belonging {
    Job,
    MpsServer,
    /// The process runs under another lease on a GPU that the job shares.
    Neighbour,
    Other,
    /// The pid means nothing in this PID namespace, so the process may be the job's.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SampledProcess {
    pub pid: u32,
    pub program: Option<String>,
    pub belonging: Belonging,
    pub memory: Option<u64>,
    pub graphics: bool,
}

/// This says how hard a GPU has just worked, in percent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub total: Option<u32>,
    /// This gives each pid's part of the load. It is read only on a shared GPU, and only if the total is not
    /// 0.
    pub by_process: Option<Vec<(u32, u32)>>,
}

/// A sample is one look at one GPU. What the driver did not tell is `None`, or is left out of the list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    pub memory: Option<Memory>,
    pub processes: Vec<SampledProcess>,
    /// The load is not read for every sample.
    pub load: Option<Load>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outsider {
    pub pid: u32,
    pub program: Option<String>,
}

/// This holds what has been seen of a job so far. A figure that could not be seen is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Figures {
    /// This is the most bytes that its processes together held on one GPU.
    pub peak: Option<u64>,
    /// This is the load in percent, as the mean over the job's time and its GPUs.
    pub busy: Option<u32>,
    /// This is the last process that came onto one of the job's GPUs, and was neither its own nor a neighbour's.
    pub outsider: Option<Outsider>,
    /// These are the pids that were on the job's GPUs before it started.
    pub residents: Vec<u32>,
}

#[derive(Default)]
pub struct Meter {
    gpus: Vec<GpuMeter>,
    load_sum: u64,
    known_loads: u64,
    hidden_loads: u64,
    unlisted_loads: u64,
    /// This counts the load samples in a row that have found the job holding memory and doing no work.
    pub idle_loads: u64,
}

#[derive(Default)]
struct GpuMeter {
    gpu: WatchedGpu,
    /// This is the peak of the job's own entries in the process list.
    listed_peak: Option<u64>,
    /// This is the most by which the free memory has fallen since the job started.
    highest_rise: Option<u64>,
    /// These are the pids in the first sample, if the GPU had any process before the job.
    residents: Option<Vec<u32>>,
    /// These are the pids of other compute processes that came after the job, as of the last sample.
    newcomers: Vec<u32>,
    outsider: Option<Outsider>,
}

/// This is the job's part of a GPU's load at one moment.
enum OwnLoad {
    Percent(u32),
    Hidden,
    /// The process list does not show the job. That counts as no load if the list shows the job at another
    /// time, and as unknown otherwise.
    Unlisted,
    /// The driver has no figures by process for this moment, though it has them for other moments.
    Skipped,
}

impl Meter {
    pub fn new(gpus: &[WatchedGpu]) -> Self {
        let gpus = gpus.iter().map(|gpu| GpuMeter { gpu: gpu.clone(), ..GpuMeter::default() }).collect();
        Self { gpus, ..Self::default() }
    }

    /// `samples` has one sample for each GPU, in their order.
    pub fn add(&mut self, samples: &[Sample]) {
        let (mut holds_memory, mut may_work) = (false, false);
        for (meter, sample) in self.gpus.iter_mut().zip(samples) {
            holds_memory |= meter.add(sample);
            match sample.load.as_ref().map(|load| own_load(&meter.gpu, sample, load)) {
                Some(OwnLoad::Percent(percent)) => {
                    self.load_sum += u64::from(percent.min(100));
                    self.known_loads += 1;
                    may_work |= percent > 0;
                }
                Some(OwnLoad::Hidden) => {
                    self.hidden_loads += 1;
                    may_work = true;
                }
                Some(OwnLoad::Unlisted) => self.unlisted_loads += 1,
                Some(OwnLoad::Skipped) => may_work = true,
                None => {}
            }
        }
        if samples.iter().any(|sample| sample.load.is_some()) {
            self.idle_loads = if holds_memory && !may_work { self.idle_loads + 1 } else { 0 };
        }
    }

    pub fn figures(&self) -> Figures {
        let peaks: Vec<Option<u64>> = self.gpus.iter().map(GpuMeter::peak).collect();
        let peak = match peaks.iter().flatten().max() {
            Some(0) if peaks.contains(&None) => None,
            highest => highest.copied(),
        };
        let (known, hidden) = if self.gpus.iter().any(|meter| meter.listed_peak.is_some()) {
            (self.known_loads + self.unlisted_loads, self.hidden_loads)
        } else {
            (self.known_loads, self.hidden_loads + self.unlisted_loads)
        };
        let is_load_known = known > 0 && hidden * HIDDEN_LOADS_ONE_IN <= known + hidden;
        let mean_load = || ((self.load_sum + known / 2) / known) as u32;
        Figures {
            peak,
            busy: if is_load_known { Some(mean_load()) } else { None },
            outsider: self.gpus.iter().find_map(|meter| meter.outsider.clone()),
            residents: self.gpus.iter().flat_map(|meter| meter.residents.iter().flatten()).copied().collect(),
        }
    }
}

impl GpuMeter {
    /// Adds a sample, and returns whether the job holds memory on this GPU now.
    fn add(&mut self, sample: &Sample) -> bool {
        let own = sample.processes.iter().filter(|process| process.belonging == Belonging::Job);
        let listed = own.filter_map(|process| process.memory).reduce(u64::saturating_add);
        let rise =
            self.gpu.free_before.zip(sample.memory).map(|(before, now)| before.saturating_sub(now.free));
        self.listed_peak = self.listed_peak.max(listed);
        self.highest_rise = self.highest_rise.max(rise);
        self.note_newcomers(&sample.processes);
        match self.listed_peak {
            Some(_) => listed > Some(0),
            None => self.rise_is_the_jobs() && rise >= Some(TRACE_OF_A_CONTEXT),
        }
    }

    fn note_newcomers(&mut self, processes: &[SampledProcess]) {
        if self.gpu.was_touched && self.residents.is_none() {
            self.residents = Some(processes.iter().map(|process| process.pid).collect());
        }
        let is_newcomer = |process: &&SampledProcess| {
            let is_anothers = match process.belonging {
                Belonging::Other => true,
                // Once the list has shown the job's own processes, it is known to use this namespace's pids.
                Belonging::Unknown => self.listed_peak.is_some() && !self.gpu.is_shared,
                Belonging::Job | Belonging::MpsServer | Belonging::Neighbour => false,
            };
            let is_resident = self.residents.as_ref().is_some_and(|pids| pids.contains(&process.pid));
            is_anothers && !process.graphics && !is_resident
        };
        let newcomers: Vec<_> = processes.iter().filter(is_newcomer).collect();
        // Two sightings are needed, since one may be of a process of the job's that ended before it could be
        // traced.
        if let Some(process) = newcomers.iter().find(|process| self.newcomers.contains(&process.pid)) {
            self.outsider = Some(Outsider { pid: process.pid, program: process.program.clone() });
        }
        self.newcomers = newcomers.iter().map(|process| process.pid).collect();
    }

    fn rise_is_the_jobs(&self) -> bool {
        !self.gpu.is_shared && self.outsider.is_none()
    }

    /// If the process list never showed the job, the rise in used memory stands in for it.
    fn peak(&self) -> Option<u64> {
        match self.listed_peak {
            None if self.rise_is_the_jobs() => {
                self.highest_rise.map(|rise| if rise < TRACE_OF_A_CONTEXT { 0 } else { rise })
            }
            listed => listed,
        }
    }
}

fn own_load(gpu: &WatchedGpu, Sample { processes, memory, .. }: &Sample, load: &Load) -> OwnLoad {
    let Some(total) = load.total else { return OwnLoad::Hidden };
    if !gpu.is_shared || total == 0 {
        return OwnLoad::Percent(total);
    }
    let has = |belonging| processes.iter().any(|process| process.belonging == belonging);
    if !has(Belonging::Job) {
        return OwnLoad::Unlisted;
    }
    // In a PID namespace the list may lack a neighbour, which then shows only by its memory.
    let listed = processes.iter().filter_map(|process| process.memory).fold(0, u64::saturating_add);
    let has_unlisted = memory.is_some_and(|memory| memory.used.saturating_sub(listed) >= TRACE_OF_A_CONTEXT);
    if ![Belonging::Neighbour, Belonging::Other, Belonging::Unknown].into_iter().any(has) && !has_unlisted {
        return OwnLoad::Percent(total);
    }
    let Some(parts) = &load.by_process else { return OwnLoad::Hidden };
    let part_of = |belonging| {
        let is_its =
            |pid| processes.iter().any(|process| process.pid == pid && process.belonging == belonging);
        parts
            .iter()
            .filter(|&&(pid, _)| is_its(pid))
            .fold(0, |sum, &(_, percent)| percent.saturating_add(sum))
    };
    match part_of(Belonging::Job) {
        // The driver may book the work of an MPS server's clients to the server.
        0 if part_of(Belonging::MpsServer) > 0 => OwnLoad::Hidden,
        0 if parts.iter().all(|&(_, percent)| percent == 0) => OwnLoad::Skipped,
        own => OwnLoad::Percent(own),
    }
}
