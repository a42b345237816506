//! The symbols that came with driver 510.

#![allow(unsafe_code, non_snake_case, reason = "NVIDIA's C interface")]

use crate::driver::device::Memory;
use crate::driver::nvml::usage::{List, ProcessInfo, memory, processes};
use crate::driver::nvml::{Handle, INVALID_ARGUMENT, on_device};

const ARGUMENT_VERSION_MISMATCH: u32 = 25;

/// `nvmlMemory_v2_t`.
#[repr(C)]
struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(handle: Handle, out: Option<&mut MemoryV2>) -> u32 {
    on_device("nvmlDeviceGetMemoryInfo_v2", handle, |call, device| {
        let out = out.ok_or(INVALID_ARGUMENT)?;
        let version = size_of::<MemoryV2>() as u32 | (2 << 24);
        if out.version != version {
            return Err(ARGUMENT_VERSION_MISMATCH);
        }
        let Memory { total, reserved, used, free } = memory(call, device)?;
        *out = MemoryV2 { version, total, reserved, free, used };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    handle: Handle,
    count: Option<&mut u32>,
    infos: *mut ProcessInfo,
) -> u32 {
    let name = "nvmlDeviceGetComputeRunningProcesses_v3";
    // SAFETY: the caller gives the array's true length.
    unsafe { processes(name, List::Compute, handle, count, infos) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetGraphicsRunningProcesses_v3(
    handle: Handle,
    count: Option<&mut u32>,
    infos: *mut ProcessInfo,
) -> u32 {
    let name = "nvmlDeviceGetGraphicsRunningProcesses_v3";
    // SAFETY: the caller gives the array's true length.
    unsafe { processes(name, List::Graphics, handle, count, infos) }
}
