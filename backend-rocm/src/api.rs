//! The runtime's functions, with errors.

use std::sync::OnceLock;

use moeity_core::{Error, Result};
use moeity_gpu::{Vendor, text_of};

use crate::sys::{self, Hip, hipError_t, hipErrorNoDevice, hipSuccess};

/// Calls a function of the table. With `=> initial`, the first argument is an output that starts
/// as `initial` and is returned.
macro_rules! call {
    ($hip:expr, $name:ident($($argument:expr),*)) => {
        $hip.check(stringify!($name), $hip.$name($($argument),*))
    };
    ($hip:expr, $name:ident($($argument:expr),*) => $initial:expr) => {{
        let mut output = $initial;
        call!($hip, $name(&mut output $(, $argument)*)).map(|()| output)
    }};
}
pub(crate) use call;

impl Hip {
    pub(crate) fn get() -> Result<&'static Self> {
        static HIP: OnceLock<Result<Hip, String>> = OnceLock::new();
        HIP.get_or_init(sys::table).as_ref().map_err(|reason| Vendor::Amd.unavailable(reason))
    }

    pub(crate) fn check(&self, call: &'static str, status: hipError_t) -> Result<()> {
        if status == hipSuccess {
            return Ok(());
        }
        // SAFETY: neither call has a precondition, and the string is static.
        let message = unsafe {
            // Otherwise the engine would find our error after its next launch.
            self.hipGetLastError();
            text_of(self.hipGetErrorString(status))
        };
        Err(Error::Driver { call, code: status as i32, message })
    }

    /// Starts the runtime, and counts its devices: at least one.
    pub(crate) fn device_count(&self) -> Result<usize> {
        moeity_gpu::claim_drivers()?;
        // Counting comes first, since `hipInit` calls having no device an invalid one.
        // SAFETY: the output is valid.
        let count = unsafe {
            let count = call!(self, hipGetDeviceCount() => 0);
            count.and_then(|count| call!(self, hipInit(0)).map(|()| count))
        };
        Err(Vendor::Amd.unavailable(match count {
            Ok(count @ 1..) => return Ok(count as usize),
            Err(error) if !is(&error, hipErrorNoDevice) => error.to_string(),
            _ => {
                "no AMD device is visible (see HIP_VISIBLE_DEVICES, and access to /dev/kfd)".into()
            }
        }))
    }
}

/// Whether `error` is the runtime's `status`.
pub(crate) fn is(error: &Error, status: hipError_t) -> bool {
    matches!(error, Error::Driver { code, .. } if *code == status as i32)
}
