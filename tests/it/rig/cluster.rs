//! A real Slurm of one node, over a rig's machine. Everything of it is in the rig's directory.

use std::fs;
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;

use gpusim::Machine;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::parallel::{PrivateNetwork, example};
use super::{GPUWRAP, Job, Outcome, Rig, artifacts};

pub struct Cluster {
    daemons: Vec<Job>,
    pub rig: Rig,
    _network: PrivateNetwork,
}

impl Deref for Cluster {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

impl Cluster {
    pub fn new(machine: Machine) -> Self {
        Self::start(Rig::for_ranks(machine), "")
    }

    /// With the hooks and the `slurm.conf` lines of `examples/slurm`, moved into the rig.
    pub fn with_hooks(machine: Machine) -> Self {
        let rig = Rig::for_ranks(machine);
        let path = |name| rig.path(name).display().to_string();
        let installed = |name: &str| {
            let text = fs::read_to_string(example("slurm").join(name)).unwrap();
            text.replace("/usr/local/bin", &path("site")).replace("/etc/slurm", &path("hooks"))
        };
        for hook in ["prolog", "task-prolog", "epilog"] {
            rig.script(&format!("hooks/gpuwrap-{hook}"), &installed(&format!("gpuwrap-{hook}")));
        }
        // A Prolog has none of the rig's variables.
        let (home, driver) = (path(""), artifacts().driver.display());
        let variables =
            "GPUWRAP_STATE_DIR=$HOME/state GPUSIM_DIR=$HOME/sim CUDA_MPS_PIPE_DIRECTORY=$HOME/mps";
        rig.script(
            "site/gpuwrap",
            &format!(
                "#!/bin/sh\nexport HOME={home}\nexport {variables} LD_LIBRARY_PATH={driver}\nexec {GPUWRAP} \"$@\""
            ),
        );
        rig.script("site/logger", &format!("#!/bin/sh\ncat >>{}", rig.write("syslog", "").display()));
        let lines = installed("slurm.conf");
        Self::start(rig, &lines)
    }

    fn start(rig: Rig, extra: &str) -> Self {
        let network = PrivateNetwork::enter();
        let root = rig.path("slurm").display().to_string();
        let rig = rig.with_env("SLURM_CONF", &format!("{root}/slurm.conf"));
        configure(&rig, &root, extra);
        let mut cluster = Self { daemons: Vec::new(), rig, _network: network };
        let files =
            ["socket", "key-file", "pid-file", "seed-file"].map(|name| format!("--{name}={root}/{name}"));
        cluster.daemon(&format!("munged --foreground --force {}", files.join(" ")), "work thread");
        cluster.daemon("slurmctld -D -c", "Running as primary controller");
        cluster.daemon("slurmd -D -c", "slurmd started");
        cluster.settle();
        cluster
    }

    fn daemon(&mut self, command: &str, ready: &str) {
        let mut daemon = self.start_shell(&format!("PATH=$PATH:/usr/sbin exec {command}"));
        daemon.says(ready);
        self.daemons.push(daemon);
    }

    /// Waits until the node is up, and earlier jobs have ended, Epilog and all.
    #[track_caller]
    pub fn settle(&self) {
        self.shell("srun --exclusive -n1 true").ok();
    }

    /// Runs a batch job to its end. sbatch's own `--wait` looks only every few seconds.
    #[track_caller]
    pub fn batch(&self, arguments: &str) -> Outcome {
        self.shell(&format!(
            "rm -f out err; mkfifo out err; sbatch -Q -o out -e err {arguments} && {{ cat err >&2 & cat out; wait; }}"
        ))
    }

    pub fn syslog(&self) -> String {
        fs::read_to_string(self.path("syslog")).unwrap()
    }
}

fn configure(rig: &Rig, root: &str, extra: &str) {
    let key: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(64).collect();
    fs::set_permissions(rig.write("slurm/key-file", key), fs::Permissions::from_mode(0o600)).unwrap();
    let gpus = rig.machine.gpus.len();
    // Slurm sets no mask unless these are devices. Each is another /dev/null.
    for index in 0..gpus {
        mknod(&*format!("{root}/nvidia{index}"), SFlag::S_IFCHR, Mode::S_IRUSR, makedev(1, 3)).unwrap();
    }
    rig.write("slurm/gres.conf", format!("Name=gpu File={root}/nvidia[0-{}]\n", gpus - 1));
    let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
    let host = host.split('.').next().unwrap();
    // The node claims more CPUs than it has, and nothing uses cgroups.
    let conf = format!(
        "ClusterName=rig
         SlurmctldHost={host}(127.0.0.1)
         NodeName={host} NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:{gpus}
         PartitionName=all Nodes={host} Default=YES
         GresTypes=gpu
         SelectType=select/cons_tres
         SelectTypeParameters=CR_CPU
         SchedulerParameters=sched_interval=1,sched_min_interval=0,batch_sched_delay=0
         SlurmdParameters=config_overrides
         ProctrackType=proctrack/linuxproc
         TaskPlugin=task/none
         MailProg=/bin/true
         MessageTimeout=60
         KillWait=1
         AuthInfo=socket={root}/socket
         StateSaveLocation={root}/controller
         SlurmdSpoolDir={root}/node
         SlurmctldPidFile={root}/controller.pid
         SlurmdPidFile={root}/node.pid
         {extra}"
    );
    rig.write("slurm/slurm.conf", conf);
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Steps have sessions of their own, so they would outlive the daemons.
        if self.daemons.len() == 3 {
            let script = "scancel --partition=all; while squeue --noheader | grep -q .; do sleep 0.1; done";
            let _ = self.command("timeout").args(["60", "sh", "-c", script]).output();
        }
    }
}
