//! Decides which launches can be measured. gpuwrap must be the parent of the whole job.

use crate::launch::request::Request;
use crate::mps::variables;
use crate::policy::flags::FlagValue;
use crate::policy::options::Options;
use crate::ranks::launchers::LocalSize;

/// This says what the GPUs are claimed for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claimant {
    Command,
    Reservation,
    TaskProlog,
}

/// Removes a policy's `measure`, `retry`, `for` and `mem = "auto"` from a request to which they do not apply. If the
/// user typed one of them, that is an error, which says what works instead.
pub fn settle(mut request: Request, claimant: Claimant, typed: &[FlagValue]) -> Result<Request, String> {
    if !request.options.is_measured() {
        return Ok(request);
    }
    let is_rank = request.is_parallel()
        || request.task.as_ref().is_some_and(|task| task.launcher.size == LocalSize::Untold);
    let (subject, ending) = match claimant {
        Claimant::Command
            if request.options.limit.is_some()
                && (request.options.mps || variables::inherits_own(&request)) =>
        {
            return Err("--for does not go with MPS, where killing one job can harm its neighbours; leave out one of them, \
                or give --mps=off if a policy sets it".into());
        }
        Claimant::Command if !is_rank => return Ok(request),
        Claimant::Command => ("one rank of several", "-n 4 -- mpirun -np 4 gpuwrap -- PROGRAM"),
        Claimant::Reservation => ("a reservation, which runs no command", "-- COMMAND"),
        Claimant::TaskProlog => ("the TaskProlog, which runs no command", "-- COMMAND"),
    };
    let asked = Options::typed(typed);
    let flags = [
        (asked.measure, "--measure"),
        (asked.mem_auto, "--mem auto"),
        (asked.retry, "--retry"),
        (asked.limit.is_some(), "--for DURATION"),
    ];
    if let Some((_, flag)) = flags.into_iter().find(|&(is_typed, _)| is_typed) {
        return Err(format!(
            "{flag} does not apply to {subject}; wrap the whole job: gpuwrap {flag} {ending}"
        ));
    }
    request.options.stop_measuring();
    Ok(request)
}
