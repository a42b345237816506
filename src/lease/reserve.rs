//! Implements `gpuwrap reserve`, which takes a lease for a process that is already running.

use crate::policy::options::Options;
use std::io::IsTerminal;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::launch::acquired::LeaseOwner;
use crate::launch::job_env::JobEnv;
use crate::launch::warning::Remark;
use crate::launch::{acquire, announce, inputs};
use crate::lease::record::{LeaseKind, Restore};
use crate::measure::measurable::Claimant;
use crate::output;
use crate::output::{shell, viewer};
use crate::policy::env;
use crate::policy::env::{Changes, Env};
use crate::policy::flags::FlagValue;
use crate::policy::options::Format;
use crate::sys::poller::Poller;
use crate::sys::processes::Processes;

pub fn run(flags: &[FlagValue], env: Env, pid: Option<u32>, format: Option<Format>) -> Result<u8> {
    let format = format.unwrap_or_else(shell::format);
    // Even an interrupted reservation must print a command that fails.
    let mut poller = Poller::default();
    poller.hold_interrupts();
    // Here `--for` ends the lease, and not a job.
    let others: Vec<_> = flags.iter().filter(|given| given.flag.long != "for").cloned().collect();
    let outcome = holder(pid, Options::typed(flags).limit)
        .and_then(|owner| reserve(&others, env, &owner, pid, format, &mut poller));
    outcome.inspect_err(|error| output::print_failure(error, format)).map(|()| 0)
}

fn holder(pid: Option<u32>, duration: Option<Duration>) -> Result<LeaseOwner> {
    let processes = Processes::new();
    let pid = pid
        .or_else(|| shell::calling_shell(&processes).map(|shell| shell.pid))
        .unwrap_or_else(std::os::unix::process::parent_id);
    if processes.identify(pid).is_none() {
        return Err(Error::NoSuchProcess(format!(
            "there is no process {pid} to hold the GPUs for; name one with --pid"
        )));
    }
    let program = processes.stat(pid).map_or("reserved".into(), |stat| stat.name);
    Ok(LeaseOwner { kind: LeaseKind::Reservation, pid: Some(pid), program, duration, group: None })
}

/// `named_pid` is the value of `--pid`. Without it, the owner is the calling shell.
fn reserve(
    flags: &[FlagValue],
    env: Env,
    owner: &LeaseOwner,
    named_pid: Option<u32>,
    format: Format,
    poller: &mut Poller,
) -> Result<()> {
    let mut asked = inputs::for_claim(flags, Vec::new(), env, Claimant::Reservation, |_| Ok(None))?;
    asked.reserver = named_pid;
    let acquired = acquire(&asked, owner, poller)?;
    let request = &acquired.request;
    let job_env = JobEnv::new(request, &acquired.grant);
    let variables = job_env.variables(Some(acquired.lease_id()));

    let mut changes: Changes = variables.iter().cloned().map(|(name, value)| (name, Some(value))).collect();
    changes.extend(owner.pid.into_iter().flat_map(|pid| acquired.adopt(pid)));
    let names = changes.iter().map(|(name, _)| name.as_str()).chain([env::RESTORE]);
    let before = names.map(|name| (name.into(), request.env.get(name).map(Into::into))).collect();
    let namespace = acquired.claim.as_ref().and_then(|claim| claim.directory.location.namespace);
    let restore = Restore { lease: acquired.lease_id().into(), mask: job_env.mask(), before, namespace };
    changes.push((env::RESTORE.into(), Some(restore.encode())));
    // The shell may still have the variables of a lease that has ended, such as its cap.
    let mut outdated = asked.env.changes_to(&request.env);
    outdated.retain(|(name, _)| changes.iter().all(|(new, _)| new != name));
    changes.extend(outdated);

    let end = match acquired.claim {
        None => None,
        Some(_) if named_pid.is_none() => Some(Remark::ends_with_shell(owner.duration)),
        Some(_) => owner.duration.map(Remark::ends_after),
    };
    announce(&acquired, &variables, end);
    output::print(&shell::script(&changes, Some(acquired.lease_id()), format))?;
    let Some(claim) = acquired.claim else { return Ok(()) };
    if std::io::stdout().is_terminal() && format != Format::Json {
        let (id, right) = (viewer::short_id(&claim.lease), shell::evaluation("reserve", format));
        let state = "the GPUs are held, but this shell's variables are unchanged";
        let advice = format!("run the lines above, or gpuwrap release {id} and then {right}");
        output::inform(request, &format!("{state}: {advice}"));
    }
    claim.leave_standing();
    Ok(())
}
