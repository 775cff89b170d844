//! One strict model of a GPU driver, under the doubles of `libcuda` and `libamdhip64`.
//!
//! It follows `cuda.h` and the source of HIP's runtime. Where they leave something undefined, it
//! refuses. Every refusal of a misuse is also printed and counted, since a destructor would hide it.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MOEITY_DOUBLE_DEVICES` | The target of each device, such as `sm_90,sm_90`. None by default. |
//! | `MOEITY_DOUBLE_VERSION` | The version that the driver reports. |
//! | `MOEITY_DOUBLE_LOSES` | `rows` or `flags`: what writes into another process's memory lose. |

mod bundle;
mod capture;
mod collective;
mod context;
mod control;
mod counting;
mod launch;
mod memory;
mod module;
mod queue;
mod sharing;
mod state;
mod status;
mod stream;

pub use bundle::bundle;
pub use collective::UniqueId;
pub use context::Device;
pub use control::{Census, Effect, Hook, call, census, set_hook};
pub use counting::{Counted, begin_counting, end_counting};
pub use launch::Arguments;
pub use memory::{Direction, Residence};
pub use sharing::IpcHandle;
pub use state::{Driver, Handle, Vendor};
pub use status::{Refusal, Result, Status};

use std::ffi::{c_char, c_int};

/// Where a call puts a result.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Stores the result, unless the caller passed null.
    pub fn set(self, value: T) -> Result {
        Status::InvalidValue.unless(!self.0.is_null(), "the result's pointer is null")?;
        // SAFETY: an `Out` only arrives as the argument of a driver call, whose caller vouches for it.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// The value that the caller has put there.
    pub(crate) fn get(self) -> Result<T> {
        Status::InvalidValue.unless(!self.0.is_null(), "the argument's pointer is null")?;
        // SAFETY: as for `set`.
        Ok(unsafe { self.0.read_unaligned() })
    }

    /// Stores the result, if the caller wants it.
    pub fn offer(self, value: T) -> Result {
        if self.0.is_null() { Ok(()) } else { self.set(value) }
    }
}

impl Out<c_char> {
    /// Stores as much of a string as fits in `capacity` bytes with its terminator.
    pub fn set_text(self, capacity: c_int, text: &str) -> Result {
        Status::InvalidValue.unless(!self.0.is_null() && capacity > 0, "no room for the text")?;
        let bytes = text.bytes().take(capacity as usize - 1).chain([0]);
        bytes.enumerate().try_for_each(|(i, byte)| Self(self.0.wrapping_add(i)).set(byte as c_char))
    }
}

/// Exports driver functions. Each names its [`Effect`], and its body has the locked [`Driver`].
#[macro_export]
macro_rules! entry_points {
    ($vendor:ident, $driver:ident:
     $($effect:ident fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            let (vendor, effect) = ($crate::Vendor::$vendor, $crate::Effect::$effect);
            $crate::call(vendor, stringify!($name), effect, |$driver| {
                let _ = &$driver;
                $body
            })
        }
    )*};
}

/// Exports what tests use to watch and steer a double.
#[macro_export]
macro_rules! control_points {
    () => {
        #[unsafe(no_mangle)]
        extern "C" fn moeity_double_census() -> $crate::Census {
            $crate::census()
        }

        #[unsafe(no_mangle)]
        extern "C" fn moeity_double_set_hook(hook: Option<$crate::Hook>) {
            $crate::set_hook(hook);
        }

        #[unsafe(no_mangle)]
        extern "C" fn moeity_double_begin_counting(start: usize, end: usize) {
            $crate::begin_counting(start..end);
        }

        #[unsafe(no_mangle)]
        extern "C" fn moeity_double_end_counting() -> $crate::Counted {
            $crate::end_counting()
        }
    };
}
