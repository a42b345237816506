//! The options of a launch. The command line, the help, the man page and the policy all use this one table.

use std::time::Duration;

use crate::policy::devices;
use crate::policy::options::{Fit, Ids, Isolate, Options, Peers, Uneven, Verbosity, Verify, View};
use crate::policy::units::{parse_duration, parse_number};

/// The names that `--machine` knows.
pub const BUILTIN_MACHINES: [&str; 3] = ["k80x16", "dgx1", "h100x8"];

pub const MAX_NAME_CHARS: usize = 64;

/// The kind of value that a flag takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takes {
    /// The flag is a switch. It also accepts `=off`, so that a user can undo a policy.
    Nothing,
    Value(&'static str),
    Path(&'static str),
    /// The flag may be repeated, and its values are joined by commas.
    List(&'static str),
    /// The flag takes a device list. It may be repeated, and the lists add up.
    Devices,
    OneOf(&'static [&'static str]),
    /// The flag alone means `on`. It may also be followed by `=` and one of these words.
    OnOr(&'static [&'static str]),
}

#[derive(Debug)]
pub struct Flag {
    pub long: &'static str,
    pub short: Option<char>,
    pub takes: Takes,
    /// `--help` lists the flag under this heading.
    pub heading: Option<&'static str>,
    pub summary: &'static str,
    pub detail: &'static str,
    pub set: fn(&mut Options, &str) -> Result<(), String>,
}

/// A flag with a value that `set` has accepted.
#[derive(Clone, Debug)]
pub struct FlagValue {
    pub flag: &'static Flag,
    pub value: String,
}

impl Flag {
    /// Returns the flag's name as a key in a policy.
    pub fn key(&self) -> String {
        self.long.replace('-', "_")
    }

    /// Joins the values of a repeated flag, or the items of a policy's array, into one value.
    pub fn combine(&self, values: &[String]) -> String {
        if self.takes == Takes::Devices { devices::add_up(values) } else { values.join(",") }
    }

    pub fn with(&'static self, value: String) -> Result<FlagValue, String> {
        (self.set)(&mut Options::default(), &value)?;
        Ok(FlagValue { flag: self, value })
    }
}

impl Options {
    /// Returns the options that the flags alone give.
    pub fn typed(flags: &[FlagValue]) -> Self {
        let mut options = Self::default();
        options.apply(flags);
        options
    }

    pub fn apply(&mut self, values: &[FlagValue]) {
        for given in values {
            // This cannot fail, because `Flag::with` has already accepted the value.
            let _ = (given.flag.set)(self, &given.value);
        }
    }
}

fn store<T>(place: &mut T, value: T) -> Result<(), String> {
    *place = value;
    Ok(())
}

pub fn switch(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("write on or off, or true or false".into()),
    }
}

fn not_empty(text: &str) -> Result<&str, String> {
    if text.trim().is_empty() { Err("it must not be empty".into()) } else { Ok(text) }
}

fn job_name(text: &str) -> Result<String, String> {
    let text = not_empty(text)?.trim();
    if text.chars().count() > MAX_NAME_CHARS {
        return Err(format!("a name has at most {MAX_NAME_CHARS} characters"));
    }
    Ok(text.into())
}

fn set_verbosity(options: &mut Options, level: Verbosity, text: &str) -> Result<(), String> {
    if switch(text)? {
        options.verbosity = level;
    } else if options.verbosity == level {
        options.verbosity = Verbosity::Normal;
    }
    Ok(())
}

/// These flags come first, and are the only ones in `-h`. They are few, because `-h` must fit on one screen.
const EVERYDAY: Option<&str> = None;
const CHOOSING: Option<&str> = Some("Choosing GPUs");
const SHARING: Option<&str> = Some("Sharing and measuring");
const CONFINING: Option<&str> = Some("What the job sees");
const WAITING: Option<&str> = Some("In the queue");
const RANKS: Option<&str> = Some("MPI ranks and Slurm tasks");
const GENERAL: Option<&str> = Some("Policies and messages");

pub static FLAGS: &[Flag] = &[
    Flag {
        long: "gpus",
        short: Some('n'),
        takes: Takes::Value("N"),
        heading: EVERYDAY,
        summary: "GPUs per process: N, MIN..MAX or all (default 1)",
        detail: "With a range or all, the job takes as many GPUs as are free now. With 0 it sees no GPU, \
                 and needs no driver.",
        set: |o, v| store(&mut o.gpus, Some(v.parse()?)),
    },
    Flag {
        long: "devices",
        short: Some('d'),
        takes: Takes::Devices,
        heading: EVERYDAY,
        summary: "Choose only among these GPUs, such as 0,2-3",
        detail: "Of equally good GPUs, the job gets the first in the list.",
        set: |o, v| store(&mut o.devices, Some(v.parse()?)),
    },
    Flag {
        long: "exclude",
        short: Some('x'),
        takes: Takes::Devices,
        heading: CHOOSING,
        summary: "Never take these GPUs",
        detail: "",
        set: |o, v| store(&mut o.exclude, Some(v.parse()?)),
    },
    Flag {
        long: "model",
        short: None,
        takes: Takes::Value("TEXT"),
        heading: CHOOSING,
        summary: "Take only GPUs whose name contains TEXT, in any letter case",
        detail: "Separate alternatives with commas, as in A100,H100.",
        set: |o, v| store(&mut o.model, Some(v.trim().into())),
    },
    Flag {
        long: "min-cc",
        short: None,
        takes: Takes::Value("VERSION"),
        heading: CHOOSING,
        summary: "Take only GPUs of this compute capability or later, written as 8.0, 80 or sm_80",
        detail: "",
        set: |o, v| store(&mut o.min_cc, Some(v.parse()?)),
    },
    Flag {
        long: "fit",
        short: None,
        takes: Takes::OneOf(Fit::WORDS),
        heading: CHOOSING,
        summary: "Prefer the largest card, or the smallest that has enough free memory",
        detail: "The job takes another card if that one is busy or drives a display.",
        set: |o, v| store(&mut o.fit, Some(v.parse()?)),
    },
    Flag {
        long: "mem",
        short: None,
        takes: Takes::Value("SIZE"),
        heading: EVERYDAY,
        summary: "Memory needed on each GPU: 10G, 50% or auto",
        detail: "gpuwrap adds 1 GiB for the CUDA context. With auto, it measures the job, and lets it share a \
                 GPU once your earlier runs have shown its size.",
        set: |o, v| {
            o.mem_auto = v.trim().eq_ignore_ascii_case("auto");
            let size = || v.parse().map_err(|problem| format!("{problem}; auto learns the size"));
            store(&mut o.mem, if o.mem_auto { None } else { Some(size()?) })
        },
    },
    Flag {
        long: "share",
        short: None,
        takes: Takes::Nothing,
        heading: EVERYDAY,
        summary: "Share a GPU, and reserve only --mem of it",
        detail: "That, with the context, is the job's budget, which only --mps enforces. Sharing jobs fill \
                 one GPU before they use the next. Turning this off changes an earlier --mem auto into \
                 --measure.",
        set: |o, v| {
            o.share = switch(v)?;
            o.spread &= o.share;
            if !o.share && o.mem_auto {
                (o.mem_auto, o.measure) = (false, true);
            }
            Ok(())
        },
    },
    Flag {
        long: "spread",
        short: None,
        takes: Takes::Nothing,
        heading: SHARING,
        summary: "Like --share, but prefer the emptiest GPU",
        detail: "",
        set: |o, v| {
            o.spread = switch(v)?;
            o.share |= o.spread;
            Ok(())
        },
    },
    Flag {
        long: "mps",
        short: None,
        takes: Takes::Nothing,
        heading: EVERYDAY,
        summary: "Run under MPS; with --share, --mem is a hard cap",
        detail: "Under NVIDIA's Multi-Process Service, processes that share a GPU run at the same time \
                 instead of taking turns. gpuwrap starts and stops the daemon.",
        set: |o, v| store(&mut o.mps, switch(v)?),
    },
    Flag {
        long: "measure",
        short: None,
        takes: Takes::Nothing,
        heading: SHARING,
        summary: "Report the job's time, peak memory and GPU utilisation when it ends",
        detail: "The job also goes into gpuwrap status --history. Turning this off also turns off an earlier \
                 --retry or --mem auto.",
        set: |o, v| {
            if switch(v)? {
                o.measure = true;
            } else {
                o.stop_measuring();
            }
            Ok(())
        },
    },
    Flag {
        long: "for",
        short: None,
        takes: Takes::Value("DURATION"),
        heading: EVERYDAY,
        summary: "End the job after this long; a short job fills idle GPUs",
        detail: "At the limit its processes get SIGTERM, and SIGKILL 30 s later, and the status is 124. A \
                 short job, by default one of up to 15m, may use GPUs that are kept for another job. This \
                 option implies --measure.",
        set: |o, v| match parse_duration(v)? {
            limit if limit.as_secs() == 0 => Err("it must be at least 1s".into()),
            limit => store(&mut o.limit, Some(limit)),
        },
    },
    Flag {
        long: "retry",
        short: None,
        takes: Takes::Nothing,
        heading: SHARING,
        summary: "Run a failed command again, at most twice, if its GPUs may be to blame",
        detail: "The command must be safe to run twice. This option implies --measure.",
        set: |o, v| store(&mut o.retry, switch(v)?),
    },
    Flag {
        long: "isolate",
        short: None,
        takes: Takes::OnOr(Isolate::WORDS),
        heading: CONFINING,
        summary: "Stop the job from opening any other GPU",
        detail: "This also holds for EGL, Vulkan and NVML. If the job cannot be isolated, gpuwrap exits with \
                 status 125. With --isolate=auto it says so and runs the job anyway.",
        set: |o, v| {
            let isolate = match switch(v) {
                Ok(true) => Isolate::On,
                Ok(false) => Isolate::Off,
                Err(_) => v.parse()?,
            };
            store(&mut o.isolate, Some(isolate))
        },
    },
    Flag {
        long: "guard",
        short: None,
        takes: Takes::Nothing,
        heading: CONFINING,
        summary: "Keep a program that sets CUDA_VISIBLE_DEVICES on the job's GPUs (default on)",
        detail: "With --guard=off, gpuwrap does not set CUDA_INJECTION64_PATH, and only warns of a command \
                 that is certain to leave its GPUs.",
        set: |o, v| store(&mut o.no_guard, !switch(v)?),
    },
    Flag {
        long: "peers",
        short: None,
        takes: Takes::OneOf(Peers::WORDS),
        heading: CHOOSING,
        summary: "How well the GPUs of one process must be connected (default prefer)",
        detail: "With prefer, the job gets the best-connected GPUs that are free. With p2p, a test copy must \
                 succeed between every pair, and with nvlink every pair must also have NVLink. With off, \
                 gpuwrap ignores the connections, and the limit of 8 peers.",
        set: |o, v| store(&mut o.peers, v.parse()?),
    },
    Flag {
        long: "verify",
        short: None,
        takes: Takes::OneOf(Verify::WORDS),
        heading: CHOOSING,
        summary: "When to test each GPU by creating a CUDA context on it (default auto)",
        detail: "With auto, the test is skipped only if the GPU has plenty of room, did not fail its last \
                 test, and either has a context now or has passed a test in the last 10 seconds.",
        set: |o, v| store(&mut o.verify, v.parse()?),
    },
    Flag {
        long: "no-wait",
        short: None,
        takes: Takes::Nothing,
        heading: EVERYDAY,
        summary: "Exit with status 75 if the GPUs are busy",
        detail: "",
        set: |o, v| {
            // Not waiting is a timeout of zero, so turning it off must leave any other timeout alone.
            if switch(v)? {
                o.timeout = Some(Duration::ZERO);
            } else if o.timeout == Some(Duration::ZERO) {
                o.timeout = None;
            }
            Ok(())
        },
    },
    Flag {
        long: "timeout",
        short: None,
        takes: Takes::Value("DURATION"),
        heading: WAITING,
        summary: "Wait at most this long for GPUs, and then exit with status 75",
        detail: "By default a job waits for ever. One on several nodes with no scheduler waits for 10 \
                 minutes, since two such jobs could wait for each other.",
        set: |o, v| store(&mut o.timeout, Some(parse_duration(v)?)),
    },
    Flag {
        long: "next",
        short: None,
        takes: Takes::Nothing,
        heading: WAITING,
        summary: "Go ahead of your own waiting jobs",
        detail: "It does not move you ahead of other users.",
        set: |o, v| store(&mut o.next, switch(v)?),
    },
    Flag {
        long: "ids",
        short: None,
        takes: Takes::OneOf(Ids::WORDS),
        heading: CONFINING,
        summary: "How to name the GPUs in CUDA_VISIBLE_DEVICES (default auto)",
        detail: "With auto, gpuwrap uses indices. It uses UUIDs instead under MIG or MPS, or if any GPU has \
                 stopped responding.",
        set: |o, v| store(&mut o.ids, v.parse()?),
    },
    Flag {
        long: "remap",
        short: None,
        takes: Takes::List("FLAG"),
        heading: CONFINING,
        summary: "Take the GPUs that the command names in its own FLAG, and rewrite the flag to match",
        detail: "With --remap=--gpu, a command that says --gpu 5 gets GPU 5, and is run with --gpu 0. If the \
                 command has no such flag, gpuwrap picks GPUs as usual.",
        set: |o, v| {
            let flags = v.split(',').map(str::trim).filter(|flag| !flag.is_empty());
            store(&mut o.remap, flags.map(String::from).collect())
        },
    },
    Flag {
        long: "ordinal-base",
        short: None,
        takes: Takes::OneOf(&["0", "1"]),
        heading: CONFINING,
        summary: "Whether the command counts GPUs from 0 or from 1 (default 0)",
        detail: "It applies to --remap, {gpuwrap.ordinal} and {gpuwrap.ordinals}.",
        set: |o, v| match parse_number(v, 0) {
            Ok(base @ (0 | 1)) => store(&mut o.ordinal_base, base),
            _ => Err("write 0 or 1".into()),
        },
    },
    Flag {
        long: "view",
        short: None,
        takes: Takes::OneOf(View::WORDS),
        heading: RANKS,
        summary: "Whether a rank sees only its own GPUs, or all its job's GPUs on the node",
        detail: "The default is own, except under torchrun. Use job for a program that selects its device \
                 by local rank.",
        set: |o, v| store(&mut o.view, Some(v.parse()?)),
    },
    Flag {
        long: "ranks-per-gpu",
        short: None,
        takes: Takes::Value("K"),
        heading: RANKS,
        summary: "Give each GPU to K consecutive ranks",
        detail: "By default, ranks share only if the node has too few working GPUs.",
        set: |o, v| store(&mut o.ranks_per_gpu, Some(parse_number(v, 1)?)),
    },
    Flag {
        long: "uneven",
        short: None,
        takes: Takes::OneOf(Uneven::WORDS),
        heading: RANKS,
        summary: "What to do when some GPUs would get more ranks than others (default warn)",
        detail: "",
        set: |o, v| store(&mut o.uneven, v.parse()?),
    },
    Flag {
        long: "bind-cpus",
        short: None,
        takes: Takes::Nothing,
        heading: RANKS,
        summary: "Bind each rank to its share of the CPUs near its GPU",
        detail: "A rank never gains CPUs, so turn off the launcher's own binding.",
        set: |o, v| store(&mut o.bind_cpus, switch(v)?),
    },
    Flag {
        long: "no-ranks",
        short: None,
        takes: Takes::Nothing,
        heading: RANKS,
        summary: "Treat this process as a job of its own, even under mpirun or srun",
        detail: "",
        set: |o, v| store(&mut o.no_ranks, switch(v)?),
    },
    Flag {
        long: "name",
        short: None,
        takes: Takes::Value("TEXT"),
        heading: WAITING,
        summary: "Show the job under this name, in place of its program's",
        detail: "Every user can see it in gpuwrap status.",
        set: |o, v| store(&mut o.name, Some(job_name(v)?)),
    },
    Flag {
        long: "policy",
        short: None,
        takes: Takes::Path("FILE"),
        heading: GENERAL,
        summary: "Read FILE in place of your own policy file",
        detail: "The site's policy still applies.",
        set: |o, v| store(&mut o.policy, Some(not_empty(v)?.into())),
    },
    Flag {
        long: "profile",
        short: None,
        takes: Takes::Value("NAME"),
        heading: GENERAL,
        summary: "Use the options in the policy's section [profile.NAME]",
        detail: "",
        set: |o, v| store(&mut o.profile, Some(not_empty(v)?.into())),
    },
    Flag {
        long: "machine",
        short: None,
        takes: Takes::Path("NAME|FILE"),
        heading: EVERYDAY,
        summary: "Simulate a machine: k80x16, dgx1, h100x8 or a file",
        detail: "The file holds the output of gpuwrap snapshot or of nvidia-smi topo -m. The job still queues \
                 and runs, but gets no real GPU.",
        set: |o, v| store(&mut o.machine, Some(not_empty(v)?.into())),
    },
    Flag {
        long: "quiet",
        short: Some('q'),
        takes: Takes::Nothing,
        heading: GENERAL,
        summary: "Print only errors and GPU faults",
        detail: "",
        set: |o, v| set_verbosity(o, Verbosity::Quiet, v),
    },
    Flag {
        long: "verbose",
        short: Some('v'),
        takes: Takes::Nothing,
        heading: GENERAL,
        summary: "Also print why each GPU was or was not chosen, the tests that ran, and the variables that \
                  were set",
        detail: "",
        set: |o, v| set_verbosity(o, Verbosity::Verbose, v),
    },
];
