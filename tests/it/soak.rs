//! Launches from three users, some killed at random: no GPU is given twice, and no launch is lost.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::Signal;

use crate::rig::shared::{USER_A, USER_B, USER_C};
use crate::rig::{HOLD, Job, Rig, cards, is_root};

const USERS: [u32; 3] = [USER_A, USER_B, USER_C];
const WORKERS: usize = 6;
const USER_LIMIT: usize = 3;
/// Options, the counts that they allow, and the halves of a GPU that they take.
const KINDS: [(&str, [usize; 2], usize); 5] = [
    ("", [1, 1], 2),
    ("", [1, 1], 2),
    ("-n 2", [2, 2], 2),
    ("-n all", [1, USER_LIMIT], 2),
    ("--share --mem 30G", [1, 1], 1),
];

struct Use {
    job: u32,
    user: u32,
    gpu: String,
    halves: usize,
}

struct Soak {
    rig: Rig,
    /// A job is entered after it has started, and taken out before it is told to end.
    uses: Mutex<Vec<Use>>,
    killed: AtomicUsize,
}

fn pause(rng: &mut Rng, most_micros: u64) {
    std::thread::sleep(Duration::from_micros(rng.u64(..most_micros)));
}

impl Soak {
    fn new() -> Self {
        let rig = Rig::new(cards(4)).for_all_users();
        let policy = rig.write("policy.toml", format!("[limits]\nmax_gpus_per_user = {USER_LIMIT}"));
        fs::set_permissions(policy, fs::Permissions::from_mode(0o644)).unwrap();
        Self { rig, uses: Mutex::default(), killed: AtomicUsize::new(0) }
    }

    fn launch(&self, user: u32, rng: &mut Rng) {
        let (options, [least, most], halves) = KINDS[rng.usize(..KINDS.len())];
        let mut command = self.rig.command(self.rig.path("bin/gpuwrap"));
        command.uid(user).gid(user);
        command.args(["--policy", "policy.toml"]).args(options.split_whitespace());
        let mut job = Job::spawn(command.args(["/bin/sh", "-c", HOLD]));
        if rng.u8(..10) == 0 {
            // The claim is over in a few milliseconds, and a wait takes longer.
            let scale = 1 << rng.u8(10..16);
            pause(rng, scale);
            return self.kill(job);
        }

        let line = job.line();
        assert!((least..=most).contains(&line.split(',').count()), "{options} got {line}");
        let mut uses = self.uses.lock().unwrap();
        for gpu in line.split(',') {
            uses.push(Use { job: job.pid(), user, gpu: gpu.into(), halves });
            let load: usize = uses.iter().filter(|other| other.gpu == gpu).map(|other| other.halves).sum();
            assert!(load <= 2, "GPU {gpu} is given twice");
        }
        let held: BTreeSet<_> = uses.iter().filter(|own| own.user == user).map(|own| &own.gpu).collect();
        assert!(held.len() <= USER_LIMIT, "user {user} holds {held:?}");
        drop(uses);

        pause(rng, 3000);
        self.uses.lock().unwrap().retain(|other| other.job != job.pid());
        if rng.u8(..10) == 0 { self.kill(job) } else { assert_eq!(job.finish().ok(), "") }
    }

    fn kill(&self, mut job: Job) {
        job.signal(Signal::SIGKILL);
        assert_eq!(job.wait(), 137, "{:?}", job.finish());
        self.killed.fetch_add(1, Relaxed);
    }
}

#[test]
fn three_users_with_random_kills_never_overlap_and_lose_no_launch() {
    if !is_root("the soak") {
        return;
    }
    let launches = std::env::var("SOAK_LAUNCHES").map_or(600, |text| text.parse().unwrap());
    let (soak, begun) = (&Soak::new(), &AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for worker in 0..WORKERS {
            let mut rng = Rng::with_seed(worker as u64);
            scope.spawn(move || {
                while let number = begun.fetch_add(1, Relaxed)
                    && number < launches
                {
                    soak.launch(USERS[worker % USERS.len()], &mut rng);
                    if (number + 1) % 5000 == 0 {
                        eprintln!("{} launches", number + 1);
                    }
                }
            });
        }
    });
    eprintln!("{launches} launches, {} of them killed", soak.killed.load(Relaxed));
    assert_eq!(soak.rig.mask("-n 4").ok(), "0,1,2,3");
    soak.rig.assert_tidy();
}
