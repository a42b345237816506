//! Gathers what `doctor`'s checks judge. It makes no context.

use crate::command::hardware::Hardware;
use crate::error::{DriverError, Error, Result};
use crate::input::{host, launcher, request};
use crate::lease::ledger::Ledger;
use crate::model::env::Env;
use crate::model::flags::Setting;
use crate::model::policy::Policy;
use crate::probe::inventory::Depth;
use crate::report::checks::{Cuda, Evidence, LeaseDirectory};
use crate::sys::vigil::Vigil;

/// A driver's failure is a finding here, and no reason to stop.
fn finding<T>(outcome: Result<T>) -> Result<std::result::Result<T, DriverError>> {
    match outcome {
        Err(Error::Driver(error)) => Ok(Err(error)),
        other => other.map(Ok),
    }
}

pub fn gather(flags: &[Setting], env: Env) -> Result<Evidence> {
    let with_policy = request::load_policy(flags, &env).and_then(|policy| {
        let files = policy.files.iter().map(|file| file.path.clone()).collect();
        Ok((files, request::with_policy(policy, flags, Vec::new(), env.clone())?))
    });
    let (policy, request) = match with_policy {
        Ok((files, request)) => (Ok(files), request),
        Err(error) => (Err(error), request::with_policy(Policy::default(), flags, Vec::new(), env)?),
    };
    let (mut hardware, vigil) = (Hardware::open(&request)?, &mut Vigil::default());
    let ledger = request::lease_location(&request, hardware.namespace()).and_then(Ledger::open);
    let machine = finding(hardware.read(&request, Depth::Everything, vigil).and_then(|mut machine| {
        hardware.add_topology(
            &request,
            &mut machine,
            ledger.as_ref().ok().map(|ledger| &*ledger.directory),
            vigil,
        )?;
        Ok(machine)
    }))?;
    let real =
        machine.as_ref().ok().filter(|machine| hardware.described.is_none() && !machine.gpus.is_empty());
    let cuda = real.map(|machine| {
        finding(hardware.listing(&request, vigil).map(|listing| Cuda {
            order: listing.uuids(machine),
            shadowed_by_stub: listing.shadowed_by_stub,
        }))
    });
    let translated = real
        .iter()
        .flat_map(|machine| {
            (0..machine.gpus.len()).filter(|&at| host::iommu_translates(&machine.gpus[at].pci))
        })
        .collect();
    let directory = ledger.and_then(inspect_directory);
    Ok(Evidence {
        cuda: cuda.transpose()?,
        translated,
        directory,
        task: launcher::task(&request.env),
        machine,
        policy,
        request,
    })
}

fn inspect_directory(mut ledger: Ledger) -> Result<LeaseDirectory> {
    ledger.directory.check_writable()?;
    let unreadable_leases = ledger.read()?.leases.iter().filter(|lease| lease.unreadable).count();
    let path = ledger.directory.location.path.clone();
    Ok(LeaseDirectory {
        open_to_all: ledger.directory.is_open_to_all(),
        private: host::is_private(&path),
        unreadable_leases,
        path,
    })
}
