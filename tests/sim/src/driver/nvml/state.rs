//! Modes and health.

use super::{Handle, NOT_SUPPORTED, on_gpu, put};
use crate::driver::Out;

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeMode(handle: Handle, out: Out<u32>) -> u32 {
    on_gpu("nvmlDeviceGetComputeMode", handle, |_, device| put(out, device.gpu.compute_mode as u32))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetDisplayActive(handle: Handle, out: Out<u32>) -> u32 {
    on_gpu("nvmlDeviceGetDisplayActive", handle, |_, device| put(out, device.gpu.display.into()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPersistenceMode(handle: Handle, out: Out<u32>) -> u32 {
    on_gpu("nvmlDeviceGetPersistenceMode", handle, |_, device| put(out, device.gpu.persistence.into()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetRemappedRows(
    handle: Handle,
    correctable: Out<u32>,
    uncorrectable: Out<u32>,
    pending: Out<u32>,
    failed: Out<u32>,
) -> u32 {
    on_gpu("nvmlDeviceGetRemappedRows", handle, |_, device| {
        if !device.gpu.remaps_rows {
            return Err(NOT_SUPPORTED);
        }
        put(correctable, 0)?;
        put(uncorrectable, device.gpu.reset_pending.into())?;
        put(pending, device.gpu.reset_pending.into())?;
        put(failed, device.gpu.remap_once_failed.into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetRetiredPagesPendingStatus(handle: Handle, out: Out<u32>) -> u32 {
    on_gpu("nvmlDeviceGetRetiredPagesPendingStatus", handle, |_, device| {
        if device.gpu.remaps_rows {
            return Err(NOT_SUPPORTED);
        }
        put(out, device.gpu.reset_pending.into())
    })
}
