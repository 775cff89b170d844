//! The NVIDIA backend: the CUDA driver's calls, through cudarc. Engines use it through the crate
//! `moeity` and its feature `cuda`.
//!
//! It uses cudarc's raw bindings only. The safe types own their handles, so they cannot borrow an
//! engine's, and they leave their context current on the caller's thread.

mod api;
mod context;
mod driver;

use cudarc::driver::sys::CUdevice_attribute::{self, *};
use moeity_core::{Backend, DeviceInfo, Result};
pub use moeity_gpu::Embedded;
use moeity_gpu::{Gpu, Images, Target, Vendor, text_of};

use crate::api::{Api, call};
use crate::context::Context;

/// The kernels read `%globaltimer`, which counts nanoseconds.
const CLOCK_RATE: u64 = 1_000_000_000;

/// The number of visible devices. None is an error that says what is missing.
pub fn device_count() -> Result<usize> {
    Api::get()?.device_count()
}

/// Opens a device in its primary context. `embedded` images are preferred to a compiler.
pub fn open(ordinal: usize, embedded: &[Embedded]) -> Result<Backend> {
    backend(Context::primary(ordinal)?, embedded)
}

/// Opens the device of an engine's `CUcontext`, which is never destroyed here.
///
/// # Safety
///
/// The context must stay alive until the backend and everything made from it have been dropped.
pub unsafe fn open_in_context(context: u64, embedded: &[Embedded]) -> Result<Backend> {
    // SAFETY: as the caller says.
    backend(unsafe { Context::borrowed(context) }?, embedded)
}

fn backend(context: Context, embedded: &[Embedded]) -> Result<Backend> {
    let Context { api, device, ordinal, .. } = context;
    // SAFETY: the device exists, and the output is valid.
    let attribute =
        |which: CUdevice_attribute| unsafe { call!(cuDeviceGetAttribute(which, device) => 0) };
    let mut name = [0; 256];
    // SAFETY: the driver is told of all bytes but the last, which stays zero.
    let name = unsafe {
        call!(cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
        text_of(name.as_ptr())
    };

    let unfit = |reason: &str| Vendor::Nvidia.unavailable(format!("{name}: {reason}"));
    let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let card = format!("sm_{major}{minor}").parse::<Target>();
    let card = card.map_err(|error| unfit(&error.to_string()))?;
    // Mapped and peer memory have one address for everyone.
    if attribute(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)? == 0 {
        return Err(unfit("unified addressing is off"));
    }
    let images = Images::new(card, api.major, embedded)?;

    let mut info = DeviceInfo::new(Vendor::Nvidia.backend(), name, card.to_string());
    info.ordinal = ordinal;
    info.processors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
    info.software = format!("driver for CUDA {}.{}, {}", api.major, api.minor, images.origin());
    context.register(&mut info);
    Ok(moeity_kernels::backend(Gpu::new(context, info, CLOCK_RATE, images)))
}
