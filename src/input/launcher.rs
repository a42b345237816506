//! Finds the launcher above this process.

use crate::error::{Error, Result};
use crate::lease::process::Processes;
use crate::model::env::Env;
use crate::model::launchers::{self, Ancestor, LAUNCHERS, SLURM_TASK_PID, SRUN, Task};
use crate::sys;

fn misread(problem: String) -> Error {
    Error::Misuse(format!("{problem}; if the variable is left over, unset it or give --no-ranks"))
}

pub fn task(env: &Env) -> Result<Option<Task>> {
    if LAUNCHERS.iter().all(|launcher| env.bytes(launcher.rank).is_none()) {
        return Ok(None);
    }
    let processes = Processes::new();
    let ancestors = processes.lineage(processes.me.pid).filter(|child| child.parent != 0);
    let ancestors =
        ancestors.map(|child| Ancestor { pid: child.parent, env: processes.environment(child.parent) });
    let mut task = launchers::innermost(env, processes.me.pid, ancestors).map_err(misread)?;
    if let Some(task) = &mut task {
        // Hydra's socket names its proxy even to a rank that has left its parent.
        let socket = env.number("PMI_FD").filter(|_| task.launcher.rank == "MPI_LOCALRANKID");
        let proxy = socket.and_then(|fd| sys::socket_peer(fd.try_into().ok()?));
        // The first process adopts orphans, and a lease must not last as long as it does.
        task.launcher_pid = proxy.or(task.launcher_pid.filter(|&pid| pid != 1));
    }
    Ok(task)
}

/// In a TaskProlog: the task that is about to start, and its pid.
pub fn coming_task(env: &Env) -> Result<Option<(Task, u32)>> {
    let Some(pid) = env.number(SLURM_TASK_PID).and_then(|pid| u32::try_from(pid).ok()) else {
        return Ok(None);
    };
    let step = Processes::new().stat(pid).map(|stat| stat.parent);
    Ok(SRUN.task(env, step).map_err(misread)?.map(|task| (task, pid)))
}
