//! `gpuwrap snapshot`.

use super::hardware::Hardware;
use super::output;
use crate::error::Result;
use crate::input::request;
use crate::lease::directory::Directory;
use crate::model::env::Env;
use crate::model::flags::Setting;
use crate::model::snapshot;
use crate::probe::inventory::Depth;
use crate::sys::vigil::Vigil;

pub fn run(flags: &[Setting], env: Env) -> Result<u8> {
    let request = request::to_look(flags, env)?;
    let (mut hardware, vigil) = (Hardware::open(&request)?, &mut Vigil::default());
    let mut machine = hardware.read(&request, Depth::Everything, vigil)?;
    // Only the cached trials come from there, and a bug report must not depend on it.
    let cache = request::lease_location(&request, hardware.namespace()).and_then(Directory::open).ok();
    hardware.add_topology(&request, &mut machine, cache.as_ref(), vigil)?;
    for position in 0..machine.gpus.len() {
        machine.gpus[position].near_cpus = hardware.near_cpus(&request, &machine, position, vigil)?;
    }
    output::print(&snapshot::write(&machine))?;
    Ok(0)
}
