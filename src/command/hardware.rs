//! The machine, from the driver or from a description, with what has been learnt of it so far.

use crate::error::Result;
use crate::input::{host, machine::Described};
use crate::lease::directory::Directory;
use crate::model::machine::{Machine, Memory};
use crate::model::request::Request;
use crate::model::topology::{Link, Topology, Trial};
use crate::plan::bounds;
use crate::probe::inventory::{Depth, Inventory};
use crate::probe::trials::{self, Listing};
use crate::sys::vigil::Vigil;

pub struct Hardware {
    pub described: Option<Described>,
    /// The child stays while the launch may have more to ask.
    inventory: Option<Inventory>,
    /// One that is killed and not yet reaped.
    dismissed: Option<Inventory>,
    /// With the UUIDs of the GPUs that it is for.
    topology: Option<(Vec<String>, Topology)>,
    listing: Option<Listing>,
}

fn uuids(machine: &Machine) -> Vec<String> {
    machine.gpus.iter().map(|gpu| gpu.uuid.clone()).collect()
}

impl Hardware {
    pub fn open(request: &Request) -> Result<Self> {
        let described = request.options.machine.as_deref().map(Described::load).transpose()?;
        Ok(Self { described, inventory: None, dismissed: None, topology: None, listing: None })
    }

    pub fn namespace(&self) -> Option<u64> {
        self.described.as_ref().map(Described::namespace)
    }

    fn inventory(&mut self, request: &Request) -> Result<&mut Inventory> {
        let inventory = self.inventory.take().map_or_else(|| Inventory::start(&request.settings), Ok)?;
        Ok(self.inventory.insert(inventory))
    }

    /// Memory is always read afresh.
    pub fn read(&mut self, request: &Request, depth: Depth, vigil: &mut Vigil) -> Result<Machine> {
        let mut machine = match &self.described {
            Some(described) => described.machine.clone(),
            None => self.ask_driver(request, depth, vigil)?,
        };
        if let Some((_, topology)) = self.topology.as_ref().filter(|(own, _)| *own == uuids(&machine)) {
            machine.topology = Some(topology.clone());
        }
        Ok(machine)
    }

    fn ask_driver(&mut self, request: &Request, depth: Depth, vigil: &mut Vigil) -> Result<Machine> {
        let everything = depth == Depth::Everything;
        let mut machine = self.inventory(request)?.machine(depth, vigil)?;
        machine.mps = host::mps_is_running(&request.env);
        if everything || bounds::needs_node_indices(request) {
            host::add_node_indices(&mut machine);
        }
        // With unified memory NVML knows no sizes. CUDA tells the total now, and verification the rest.
        let lacks_size = machine.gpus.iter().any(|gpu| gpu.fault.is_none() && gpu.memory.is_none());
        if lacks_size && request.options.mem.is_some() {
            let totals: Vec<_> = self.listing(request, vigil)?.devices(&machine).collect();
            for (position, total) in totals {
                if let Some(gpu) = position.map(|at| &mut machine.gpus[at]).filter(|gpu| gpu.memory.is_none())
                {
                    (gpu.memory, gpu.memory_assumed) = (Some(Memory::empty(total)), true);
                }
            }
        }
        Ok(machine)
    }

    pub fn listing(&mut self, request: &Request, vigil: &mut Vigil) -> Result<&Listing> {
        let listing =
            self.listing.take().map_or_else(|| trials::list(request.settings.probe_timeout(), vigil), Ok)?;
        Ok(self.listing.insert(listing))
    }

    /// CUDA's own order of the UUIDs, if the inherited mask counts in it.
    pub fn cuda_order(
        &mut self,
        request: &Request,
        machine: &Machine,
        vigil: &mut Vigil,
    ) -> Result<Option<Vec<String>>> {
        let needed = self.described.is_none() && bounds::needs_cuda_order(request);
        needed.then(|| Ok(self.listing(request, vigil)?.uuids(machine))).transpose()
    }

    /// From the cache if it can.
    pub fn add_topology(
        &mut self,
        request: &Request,
        machine: &mut Machine,
        cache: Option<&Directory>,
        vigil: &mut Vigil,
    ) -> Result<()> {
        if machine.topology.is_some() {
            return Ok(());
        }
        let topology = match cache.and_then(|cache| cache.cached_topology(machine)) {
            Some(topology) => topology,
            None => {
                let (topology, is_complete) = self.inventory(request)?.topology(machine, vigil)?;
                cache.filter(|_| is_complete).inspect(|cache| cache.cache_topology(machine, &topology));
                topology
            }
        };
        machine.topology = Some(topology.clone());
        self.topology = Some((uuids(machine), topology));
        Ok(())
    }

    /// Remembers what trying pairs of `machine` showed.
    pub fn record(&mut self, machine: &Machine, trials: &[(usize, usize, Trial)], cache: &Directory) {
        let mut topology = machine.topology.clone().unwrap_or_default();
        trials.iter().for_each(|&(a, b, trial)| topology.record(a, b, trial));
        if self.described.is_none() {
            cache.cache_trials(machine, trials);
        }
        self.topology = Some((uuids(machine), topology));
    }

    pub fn forget_passing_trials(&mut self) {
        if let Some((uuids, topology)) = &mut self.topology {
            let renew = |link: Link| {
                if link.trial == Trial::NoSlot { Link { trial: Trial::Untested, ..link } } else { link }
            };
            *topology = Topology::from_fn(uuids.len(), |a, b| renew(topology.link(a, b)));
        }
    }

    pub fn near_cpus(
        &mut self,
        request: &Request,
        machine: &Machine,
        position: usize,
        vigil: &mut Vigil,
    ) -> Result<Vec<usize>> {
        let gpu = &machine.gpus[position];
        match host::near_cpus(&gpu.pci) {
            _ if self.described.is_some() => Ok(gpu.near_cpus.clone()),
            Some(cpus) => Ok(cpus),
            None => self.inventory(request)?.near_cpus(gpu, vigil),
        }
    }

    /// The driver's child takes some milliseconds to die, which it can spend while the launch claims.
    pub fn dismiss(&mut self) {
        if let Some(inventory) = self.inventory.take() {
            inventory.dismiss();
            self.dismissed = Some(inventory);
        }
    }

    /// Leaves no child of the driver's.
    pub fn rest(&mut self) -> Result<()> {
        [self.dismissed.take(), self.inventory.take()].into_iter().flatten().try_for_each(Inventory::end)
    }
}
