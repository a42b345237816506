//! MIG instances.

use super::{Handle, INVALID_ARGUMENT, NOT_FOUND, NOT_SUPPORTED, on_device, on_gpu, put};
use crate::driver::Out;
use crate::machine::{Gpu, Mig};

/// A capacity, not a count: the indices past the last instance are gaps.
fn capacity(gpu: &Gpu) -> u32 {
    match &gpu.mig {
        Mig::On(instances) => instances.len().max(7) as u32,
        _ => 0,
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigMode(handle: Handle, current: Out<u32>, pending: Out<u32>) -> u32 {
    on_gpu("nvmlDeviceGetMigMode", handle, |_, device| {
        let mode = match device.gpu.mig {
            Mig::Unsupported => return Err(NOT_SUPPORTED),
            Mig::Off => 0,
            Mig::On(_) => 1,
        };
        put(current, mode)?;
        put(pending, mode)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxMigDeviceCount(handle: Handle, out: Out<u32>) -> u32 {
    on_gpu("nvmlDeviceGetMaxMigDeviceCount", handle, |_, device| put(out, capacity(device.gpu)))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(handle: Handle, index: u32, out: Out<Handle>) -> u32 {
    on_gpu("nvmlDeviceGetMigDeviceHandleByIndex", handle, |_, device| {
        match (device.instances().nth(index as usize), capacity(device.gpu)) {
            (Some(instance), _) => put(out, Handle::of(instance.id)),
            (None, 0) => Err(NOT_SUPPORTED),
            (None, capacity) if index < capacity => Err(NOT_FOUND),
            (None, _) => Err(INVALID_ARGUMENT),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstanceId(handle: Handle, out: Out<u32>) -> u32 {
    on_device("nvmlDeviceGetGpuInstanceId", handle, |_, device| {
        put(out, device.instance.ok_or(NOT_SUPPORTED)?.gpu_instance)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeInstanceId(handle: Handle, out: Out<u32>) -> u32 {
    on_device("nvmlDeviceGetComputeInstanceId", handle, |_, device| {
        put(out, device.instance.ok_or(NOT_SUPPORTED)?.compute_instance)
    })
}
