//! Runs the child that samples a job's GPUs, and holds the parent's end of it.
//!
//! The child does all that could hang, and sends the job's figures so far as a line of JSON. The parent only
//! listens, so the command's status never waits for the driver.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use crate::driver::gauge;
use crate::driver::gauge::Gauge;
use crate::launch::request::Request;
use crate::lease::claim::Claim;
use crate::lease::directory::Directory;
use crate::lease::ledger::Ledger;
use crate::lease::owners;
use crate::lease::record::Lease;
use crate::machine::{GpuProcess, MPS_SERVER};
use crate::measure::history::journal;
use crate::measure::meter::{Belonging, Figures, Meter, Sample, SampledProcess, WatchedGpu};
use crate::sys::child::Child;
use crate::sys::processes::{Processes, Stat};

/// Samples are frequent at first, since programs try things out as they start, and soon free the memory for
/// that again.
const EARLY_INTERVAL: Duration = Duration::from_millis(90);
const EARLY_TIME: Duration = Duration::from_secs(600);
const LATE_INTERVAL: Duration = Duration::from_millis(250);
/// The driver's figure for the load is itself a mean over a sixth of a second, or more.
const LOAD_INTERVAL: Duration = Duration::from_millis(450);
/// On a shared GPU the load of each process is read too, which costs far more and covers a whole second.
const SHARED_LOAD_INTERVAL: Duration = Duration::from_millis(900);
/// A job that pauses for less than this many load samples is not worth a mark in the lease directory.
const IDLE_LOADS: u64 = 6;
/// A sampler that was silent for this long may have missed the peak.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
/// A child that is stuck in the driver is left for init to reap.
const DYING_TIME: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Sampler {
    child: Option<Child>,
    is_listening: bool,
    /// This says where the job's idle mark would be, so that it can be cleared.
    idle_mark: Option<(Rc<Directory>, Lease)>,
    unread: Vec<u8>,
    figures: Figures,
    silence: Duration,
    timeout: Duration,
    has_gap: bool,
}

impl Sampler {
    /// If there is no driver to ask, or no child can be started, the figures stay unknown.
    pub fn start(request: &Request, gpus: &[WatchedGpu], claim: Option<&Claim>, command: Pid) -> Self {
        let mut sampler = Self::default();
        let (Some(claim), None) = (claim, &request.options.machine) else { return sampler };
        let tracer = Tracer::new(command);
        let child =
            gauge::start(gpus, |gauges, socket| sample(gauges, Meter::new(gpus), tracer, claim, socket));
        sampler.child = child.ok().filter(|child| child.socket.set_nonblocking(true).is_ok());
        sampler.is_listening = sampler.child.is_some();
        sampler.idle_mark = Some((claim.directory.clone(), claim.lease.clone()));
        sampler.timeout = request.policy.probe_timeout().max(LONGEST_SILENCE);
        sampler
    }

    pub fn pid(&self) -> Option<Pid> {
        self.child.as_ref()?.pid()
    }

    /// Returns a descriptor that is readable when there are new figures.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        if self.is_listening { self.child.as_ref().map(|child| child.socket.as_fd()) } else { None }
    }

    /// Takes in what the child has sent in the time that has passed, and kills a child that hangs.
    pub fn listen(&mut self, passed: Duration) {
        if !self.is_listening {
            return;
        }
        let Some(child) = &mut self.child else { return };
        // The socket does not block, so this returns without an error only when the child has ended.
        let read = child.socket.read_to_end(&mut self.unread);
        let has_ended = !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.silence += passed;
        self.has_gap |= self.silence > LONGEST_SILENCE;
        while let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
            if let Ok(figures) = serde_json::from_slice(self.unread.drain(..=end).as_slice()) {
                (self.figures, self.silence) = (figures, Duration::ZERO);
            }
        }
        if has_ended || self.silence > self.timeout {
            self.has_gap = true;
            self.dismiss();
        }
    }

    /// The parent reaps every child, so it must say when that was this one.
    pub fn note_reaped(&mut self, pid: Pid) {
        if let Some(child) = self.child.take_if(|child| child.pid() == Some(pid)) {
            child.abandon();
            self.has_gap = true;
            self.dismiss();
        }
    }

    /// Returns the figures, and whether the samples have a gap. It does not wait for the child to die.
    pub fn stop(&mut self) -> (Figures, bool) {
        self.listen(Duration::ZERO);
        self.dismiss();
        let mut figures = std::mem::take(&mut self.figures);
        if self.has_gap {
            figures.peak.take_if(|peak| *peak == 0);
            figures.busy = None;
        }
        (figures, self.has_gap)
    }

    fn dismiss(&mut self) {
        self.is_listening = false;
        self.child.iter().for_each(Child::kill);
        // With the sampler gone, nobody would clear the mark if the job went back to work.
        if let Some((directory, lease)) = self.idle_mark.take() {
            journal::set_idle(&directory, &lease, false);
        }
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.end_within(DYING_TIME);
        }
    }
}

/// This is the child's loop. It goes on while the parent is suspended, since such a job still holds its
/// memory.
fn sample(gauges: &[Gauge], mut meter: Meter, mut tracer: Tracer, claim: &Claim, mut socket: UnixStream) {
    let _ = socket.set_nonblocking(true);
    let (began, mut sent) = (Instant::now(), None);
    let (mut next_load, mut was_idle) = (began, false);
    let load_interval =
        if gauges.iter().any(|gauge| gauge.gpu.is_shared) { SHARED_LOAD_INTERVAL } else { LOAD_INTERVAL };
    loop {
        let now = Instant::now();
        let reads_load = now >= next_load;
        if reads_load {
            next_load = now + load_interval;
        }
        let look_at = |gauge: &Gauge| Sample {
            processes: gauge
                .processes()
                .iter()
                .map(|process| tracer.trace(process, &gauge.gpu, claim))
                .collect(),
            memory: gauge.memory(),
            load: if reads_load { Some(gauge.load()) } else { None },
        };
        let samples: Vec<Sample> = gauges.iter().map(look_at).collect();
        tracer.forget_all_but(&samples);
        meter.add(&samples);
        let is_idle = meter.idle_loads >= IDLE_LOADS;
        // The directory is opened afresh, since the child has none of its parent's descriptors.
        if is_idle != was_idle
            && let Ok(directory) = Directory::open(claim.directory.location.clone())
        {
            journal::set_idle(&directory, &claim.lease, is_idle);
        }
        was_idle = is_idle;

        let figures = Some(meter.figures());
        // Unchanged figures are sent too now and then, to show that the driver still answers.
        if reads_load || figures != sent {
            let line = serde_json::to_string(&figures).unwrap_or_default() + "\n";
            if socket.write_all(line.as_bytes()).is_ok() {
                sent = figures;
            }
        }
        std::thread::sleep(if now - began < EARLY_TIME { EARLY_INTERVAL } else { LATE_INTERVAL });
    }
}

/// The tracer finds whom each process belongs to, and remembers that for as long as the process is on a GPU.
struct Tracer {
    processes: Processes,
    parent: u32,
    /// This is the clock tick at which the command started. An older child of the parent is not the job's,
    /// but was left by an earlier attempt.
    job_start: u64,
    known: HashMap<u32, (Belonging, Option<String>)>,
    /// This is kept once opened, so that each lease's record is read only once.
    ledger: Option<Ledger>,
}

impl Tracer {
    /// This must be called in the parent.
    fn new(command: Pid) -> Self {
        let processes = Processes::new();
        let job_start = processes.stat(command.as_raw() as u32).map_or(0, |stat| stat.start);
        Self { processes, parent: std::process::id(), job_start, known: HashMap::new(), ledger: None }
    }

    fn trace(&mut self, process: &GpuProcess, gpu: &WatchedGpu, claim: &Claim) -> SampledProcess {
        let &GpuProcess { pid, memory, graphics, .. } = process;
        let Self { processes, parent, job_start, known, ledger } = self;
        let is_root_of_job = |stat: Stat| stat.parent == *parent && stat.start >= *job_start;
        let mut belonging = |stat: Option<&Stat>| match stat {
            Some(stat) if stat.name.starts_with(MPS_SERVER) => Belonging::MpsServer,
            Some(_) if processes.lineage(pid).any(is_root_of_job) => Belonging::Job,
            Some(_) if gpu.is_shared && has_lease(process, gpu, claim, ledger) => Belonging::Neighbour,
            Some(_) => Belonging::Other,
            // Under hidepid, `/proc` shows only the user's own processes.
            None if pid != 0 && processes.sees_all() => Belonging::Other,
            None => Belonging::Unknown,
        };
        let look_up = || {
            let stat = processes.stat(pid);
            (belonging(stat.as_ref()), stat.map(|stat| stat.name))
        };
        let (belonging, program) = known.entry(pid).or_insert_with(look_up).clone();
        SampledProcess { pid, program, belonging, memory, graphics }
    }

    fn forget_all_but(&mut self, samples: &[Sample]) {
        let listed = || samples.iter().flat_map(|sample| &sample.processes);
        self.known.retain(|pid, _| listed().any(|process| process.pid == *pid));
    }
}

/// If the leases cannot be read, the process counts as having one, so that no neighbour is blamed.
fn has_lease(process: &GpuProcess, gpu: &WatchedGpu, claim: &Claim, kept: &mut Option<Ledger>) -> bool {
    *kept = kept.take().or_else(|| Ledger::open(claim.directory.location.clone()).ok());
    let Some(ledger) = kept else { return true };
    ledger.renew();
    let Ok(snapshot) = ledger.read() else { return true };
    let mut traced = [process.clone()];
    owners::trace_on(&gpu.uuid, &mut traced, &snapshot, &ledger.directory.processes);
    traced[0].lease.is_some()
}
