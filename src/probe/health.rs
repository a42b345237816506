//! Whether a GPU must be reset before it takes new work.
#![forbid(unsafe_code)]

use super::nvml::{Call, Device, optional};

/// A reset, a reboot, draining peers, draining and a reset, a bus reset, and a system reboot.
/// The one between them concerns a fabric of several nodes, and not the GPU.
const RECOVERIES_OF_THE_GPU: [u32; 6] = [1, 2, 3, 4, 6, 7];

/// The driver's recovery action decides. It covers faults that leave no bad row on record, and
/// NVIDIA's guide to memory errors allows new work while a row waits to be remapped. Drivers up to
/// 560 have no such verdict, and there the rows must do, though they take a hundred times as long.
pub fn needs_reset(device: Device) -> Call<bool> {
    let verdict = match optional(device.recovery_action())? {
        Some(action) => Some(RECOVERIES_OF_THE_GPU.contains(&action)),
        None => optional(device.has_rows_to_remap())?,
    };
    // Before Ampere a GPU retires pages instead, and goes on using them until its reset.
    Ok(verdict == Some(true) || optional(device.has_pages_to_retire())? == Some(true))
}
