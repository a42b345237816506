//! Joins the flags, the policy and the environment into a request.

use std::ffi::OsString;

use super::policy;
use crate::error::{Error, Result};
use crate::lease::directory::{DEFAULT_PATH, Location};
use crate::model::env::{self, Env};
use crate::model::flags::Setting;
use crate::model::launchers::{SRUN, Task};
use crate::model::options::Options;
use crate::model::policy::Policy;
use crate::model::request::{Request, program_name};
use crate::model::scheduler;
use crate::model::text::quoted;
use crate::plan::remap;
use crate::sys;

pub fn load_policy(flags: &[Setting], env: &Env) -> Result<Policy> {
    let mut typed = Options::default();
    typed.apply(flags);
    policy::load(env, typed.policy.as_deref())
}

/// The request of a process that is no launcher's task.
pub fn with_policy(policy: Policy, flags: &[Setting], command: Vec<OsString>, env: Env) -> Result<Request> {
    Ok(Request {
        options: policy.options(program_name(&command).as_deref(), flags).map_err(Error::Misuse)?,
        settings: policy.settings,
        allocation: scheduler::allocation(&env, &sys::host_name()),
        uid: nix::unistd::geteuid().as_raw(),
        command,
        env,
        ..Request::default()
    })
}

/// For a subcommand that only looks at the machine.
pub fn to_look(flags: &[Setting], env: Env) -> Result<Request> {
    with_policy(load_policy(flags, &env)?, flags, Vec::new(), env)
}

/// `find_task` tells which launcher's task the process is.
pub fn to_claim(
    flags: &[Setting],
    command: Vec<OsString>,
    env: Env,
    find_task: impl FnOnce(&Env) -> Result<Option<Task>>,
) -> Result<Request> {
    let mut request = with_policy(load_policy(flags, &env)?, flags, command, env)?;
    let options = &request.options;
    if options.share && options.mem.is_none_or(|size| size.of(u64::MAX) == 0) {
        return Err(Error::Misuse(
            "sharing a GPU needs a budget: add --mem SIZE, as in --share --mem 10G".into(),
        ));
    }
    request.named =
        remap::named(&request.command, &options.remap, options.ordinal_base).map_err(Error::Misuse)?;
    let typed_count = options.gpus.filter(|_| flags.iter().any(|setting| setting.flag.long == "gpus"));
    if let Some((count, named)) = typed_count.zip(request.named.as_ref().map(Vec::len))
        && !(count.min..=count.max).contains(&named)
    {
        return Err(Error::Misuse(format!(
            "-n {count} disagrees with the {named} that the command's own flag names; leave out -n"
        )));
    }
    if !options.no_ranks {
        request.task = find_task(&request.env)?;
    }
    request.bound = request.task.as_ref().is_some_and(|task| *task.launcher == SRUN)
        && request.job().is_some()
        && scheduler::binds_tasks(&request.env);
    Ok(request)
}

/// `namespace` is a described machine's.
pub fn lease_location(request: &Request, namespace: Option<u64>) -> Result<Location> {
    let path = policy::path_in(&request.env, env::STATE_DIR).or_else(|| request.settings.state_dir.clone());
    match path.unwrap_or_else(|| DEFAULT_PATH.into()) {
        path if path.is_absolute() => Ok(Location { path, namespace }),
        path => Err(Error::Misuse(format!(
            "{} is {}; make it an absolute path, so that launches from every directory agree",
            env::STATE_DIR,
            quoted(&path.to_string_lossy())
        ))),
    }
}
