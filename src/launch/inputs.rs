//! Joins the flags, the policy and the environment into a request.

use std::ffi::OsString;

use crate::error::{Error, Result};
use crate::launch::remap;
use crate::launch::request::{Request, program_name};
use crate::lease::directory::{DEFAULT_PATH, Location};
use crate::measure::measurable;
use crate::measure::measurable::Claimant;
use crate::policy::env::Env;
use crate::policy::flags::FlagValue;
use crate::policy::options::Options;
use crate::policy::{Policy, env, files};
use crate::ranks::launchers::{SRUN, Task};
use crate::slurm::scheduler;
use crate::sys;
use crate::sys::host;
use crate::text::quoted;

pub fn load_policy(flags: &[FlagValue], env: &Env) -> Result<Policy> {
    files::load(env, Options::typed(flags).policy.as_deref())
}

/// Builds a request without looking for a launcher.
pub fn with_policy(policy: Policy, flags: &[FlagValue], command: Vec<OsString>, env: Env) -> Result<Request> {
    let options = policy.options(program_name(&command).as_deref(), flags).map_err(Error::UnknownProfile)?;
    Ok(with_options(options, policy, command, env))
}

fn with_options(options: Options, policy: Policy, command: Vec<OsString>, env: Env) -> Request {
    let gpu_file = files::path_in(&env, scheduler::GPU_FILE).map(|path| host::read_lossy(&path));
    Request {
        options,
        policy: policy.machine,
        allocation: scheduler::allocation(&env, &sys::host_name(), &gpu_file.unwrap_or_default()),
        uid: nix::unistd::geteuid().as_raw(),
        command,
        env,
        ..Request::default()
    }
}

/// Builds the request of a subcommand that must find the leases even if a policy has a mistake, since
/// otherwise a GPU could stay leased for good. The request follows the keys that can be read, and the caller
/// reports the mistakes.
pub fn despite_mistakes(flags: &[FlagValue], env: Env) -> (Request, Vec<Error>) {
    let (policy, mut mistakes) = files::load_despite_mistakes(&env, Options::typed(flags).policy.as_deref());
    let options = policy.options(None, flags).unwrap_or_else(|unknown_profile| {
        // After another mistake, the profile may be among what could not be read.
        if mistakes.is_empty() {
            mistakes.push(Error::UnknownProfile(unknown_profile));
        }
        policy.layered(None, None, flags)
    });
    (with_options(options, policy, Vec::new(), env), mistakes)
}

/// Builds the request of a subcommand that only looks at the machine.
pub fn for_inspection(flags: &[FlagValue], env: Env) -> Result<Request> {
    with_policy(load_policy(flags, &env)?, flags, Vec::new(), env)
}

/// Builds the request of a subcommand that claims GPUs. `find_task` says which launcher's task the process
/// is.
pub fn for_claim(
    flags: &[FlagValue],
    command: Vec<OsString>,
    env: Env,
    claimant: Claimant,
    find_task: impl FnOnce(&Env) -> Result<Option<Task>>,
) -> Result<Request> {
    ready_to_claim(with_policy(load_policy(flags, &env)?, flags, command, env)?, flags, claimant, find_task)
}

/// Checks the options that only a claim needs, and adds the launcher's task.
pub fn ready_to_claim(
    request: Request,
    flags: &[FlagValue],
    claimant: Claimant,
    find_task: impl FnOnce(&Env) -> Result<Option<Task>>,
) -> Result<Request> {
    let options = &request.options;
    if options.share && !options.mem_auto && options.mem.is_none_or(|size| size.of(u64::MAX) == 0) {
        return Err(Error::Misuse(
            "sharing a GPU needs a budget: add --mem SIZE, as in --share --mem 10G, or --mem auto".into(),
        ));
    }
    let named =
        remap::named(&request.command, &options.remap, options.ordinal_base).map_err(Error::Misuse)?;
    let is_count_typed = flags.iter().any(|given| given.flag.long == "gpus");
    if is_count_typed
        && let Some((count, named)) = options.gpus.zip(named.as_deref())
        && !(count.min..=count.max).contains(&named.len())
    {
        return Err(Error::Misuse(remap::disagreement(count, named, request.env.mask().as_deref())));
    }
    let task = if options.no_ranks { None } else { find_task(&request.env)? };
    let has_own_mask = task.as_ref().is_some_and(|task| *task.launcher == SRUN)
        && request.job().is_some()
        && scheduler::binds_tasks(&request.env, std::process::id());
    measurable::settle(Request { named, task, has_own_mask, ..request }, claimant, flags)
        .map_err(Error::Misuse)
}

/// `namespace` is given for a simulated machine.
pub fn lease_location(request: &Request, namespace: Option<u64>) -> Result<Location> {
    let path = files::path_in(&request.env, env::STATE_DIR).or_else(|| request.policy.state_dir.clone());
    match path.unwrap_or_else(|| DEFAULT_PATH.into()) {
        path if path.is_absolute() => {
            Ok(Location { path, namespace, slurm_user: request.policy.slurm_user().into() })
        }
        path => Err(Error::BadVariable(format!(
            "{} is {}; make it an absolute path, so that all jobs use the same directory",
            env::STATE_DIR,
            quoted(&path.to_string_lossy())
        ))),
    }
}
