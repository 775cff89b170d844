//! A device over a vendor's driver: the order of the calls, and the undoing when one fails.

mod driver;
mod modules;
mod runtime;

use std::sync::{Mutex, OnceLock};

pub use driver::{Direction, Driver, IpcHandle, claim_drivers, text_of};
use moeity_core::DeviceInfo;
use moeity_kernels::Kernel;

use crate::Images;

/// A GPU of either vendor, as a [`Device`](moeity_kernels::Device).
pub struct Gpu<D: Driver> {
    driver: D,
    info: DeviceInfo,
    clock_rate: u64,
    images: Images,
    /// By [`Kernel::index`]. A launch reads its slot without a lock.
    modules: Box<[OnceLock<modules::Module>]>,
    /// Held while compiling and loading, so that no kernel is loaded twice.
    loading: Mutex<()>,
}

impl<D: Driver> Gpu<D> {
    /// `images` must run on the card, and `clock_rate` is that of the kernels' clock, in hertz.
    pub fn new(driver: D, info: DeviceInfo, clock_rate: u64, images: Images) -> Self {
        let modules = Kernel::ALL.iter().map(|_| OnceLock::new()).collect();
        Self { driver, info, clock_rate, images, modules, loading: Mutex::new(()) }
    }
}
