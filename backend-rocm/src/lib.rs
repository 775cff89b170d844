//! The AMD backend: the HIP runtime's calls, for ROCm 6 and 7. Engines use it through the crate
//! `moeity` and its feature `rocm`.
//!
//! Every call goes through one table with integer status codes. It is filled at run time, or with
//! the feature `linked` from hip-sys.

mod api;
mod driver;
mod sys;

use std::ffi::c_char;

use moeity_core::{Backend, DeviceInfo, Result};
pub use moeity_gpu::Embedded;
use moeity_gpu::{Gpu, Images, Target, Vendor};

use crate::api::call;
use crate::driver::HipDevice;
use crate::sys::{Hip, hipDeviceAttributeWallClockRate, hipDeviceProp_tR0600};

/// For a runtime that cannot tell. No card's clock is faster, so no deadline comes early.
const USUAL_CLOCK_RATE: u64 = 100_000_000;

/// The number of visible devices. None is an error that says what is missing.
pub fn device_count() -> Result<usize> {
    Hip::get()?.device_count()
}

/// Opens a device. `embedded` images are preferred to a compiler.
pub fn open(ordinal: usize, embedded: &[Embedded]) -> Result<Backend> {
    let hip = Hip::get()?;
    Vendor::Amd.check_ordinal(ordinal, hip.device_count()?)?;
    let id = ordinal as i32;
    // SAFETY: the device exists, and the outputs are valid. The name of the first function fixes
    // the layout of its struct.
    let (properties, kilohertz, version) = unsafe {
        (
            call!(hip, hipGetDevicePropertiesR0600(id) => hipDeviceProp_tR0600::default())?,
            call!(hip, hipDeviceGetAttribute(hipDeviceAttributeWallClockRate, id) => 0)?,
            call!(hip, hipRuntimeGetVersion() => 0)? as u32,
        )
    };
    let (major, minor) = (version / 10_000_000, version / 100_000 % 100);
    if major < 6 {
        let reason = format!("the runtime is HIP {major}.{minor}, but 6.0 is needed");
        return Err(Vendor::Amd.unavailable(reason));
    }

    let name = text(&properties.name);
    let card = text(&properties.gcnArchName).parse::<Target>();
    let card = card.map_err(|error| Vendor::Amd.unavailable(format!("{name}: {error}")))?;
    let images = Images::new(card, major, embedded)?;
    let clock_rate = if kilohertz > 0 { kilohertz as u64 * 1000 } else { USUAL_CLOCK_RATE };

    let mut info = DeviceInfo::new(Vendor::Amd.backend(), name, card.plain().to_string());
    info.ordinal = ordinal;
    info.processors = properties.multiProcessorCount as usize;
    info.software = format!("HIP {major}.{minor}, {}", images.origin());
    Ok(moeity_kernels::backend(Gpu::new(HipDevice { hip, id }, info, clock_rate, images)))
}

/// A field that ends at its first zero, if it has one.
fn text(field: &[c_char]) -> String {
    let bytes = field.iter().flat_map(|c| c.to_ne_bytes()).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
}
