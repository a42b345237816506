//! What joins two GPUs. The numbers of `Level` and `P2p` are NVML's.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Link {
    pub level: Level,
    /// What the driver advertises. Neither `level` nor `nvlinks` implies it.
    pub p2p: P2p,
    /// Direct links. Those to NVSwitch belong to the GPU.
    pub nvlinks: u32,
    pub fault: Option<PeerFault>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pair {
    /// Positions in the machine's `gpus`, in either order.
    pub gpus: [usize; 2],
    pub link: Link,
}

impl Pair {
    pub(crate) fn joins(&self, a: usize, b: usize) -> bool {
        self.gpus == [a, b] || self.gpus == [b, a]
    }
}

/// The nearest common ancestor in the PCIe tree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Board = 0,
    Switch = 10,
    Switches = 20,
    #[default]
    HostBridge = 30,
    Node = 40,
    System = 50,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum P2p {
    Ok = 0,
    #[default]
    ChipsetUnsupported = 1,
    GpuUnsupported = 2,
    TopologyUnsupported = 3,
    Disabled = 4,
    Unsupported = 5,
    Unknown = 6,
}

/// How an advertised pair breaks its promise. A copy goes wrong only with peer access enabled,
/// since without it the driver stages through the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerFault {
    /// Enabling gives 217.
    Refuse,
    Corrupt,
    Hang,
}
