//! Loading and launching kernels.

use std::ffi::CString;
use std::sync::PoisonError;

use moeity_core::ops::RawStream;
use moeity_core::{Error, Result};
use moeity_kernels::{Device, Kernel, Launch, Target};

use super::{Driver, Gpu};

/// The dynamic shared memory that every target gives a block without being asked.
const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

/// One loaded kernel.
pub(super) struct Module {
    handle: u64,
    function: u64,
    /// HIP does not copy an image, and reads its ELF headers in place.
    _image: Vec<u64>,
}

impl<D: Driver> Gpu<D> {
    fn load_one(&self, kernel: Kernel, bytes: &[u8]) -> Result<Module> {
        let mut image = vec![0_u64; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut image)[..bytes.len()].copy_from_slice(bytes);
        let unfit = |reason: String| Error::Compile {
            kernel: kernel.name(),
            target: self.info.target.clone(),
            reason: format!("{}: {reason}", self.images.origin()),
        };
        let name = CString::new(kernel.name()).map_err(|error| unfit(error.to_string()))?;
        // SAFETY: the device is current, and the image lives as long as the module.
        let (handle, function) = unsafe {
            // Under lazy loading, the default of both vendors, it takes these two calls to put the
            // code on the device. Left to the first launch, that could wait for a running kernel.
            let resolve = |driver: &D, handle| {
                let function = driver.function(handle, &name)?;
                let (limit, needed) = (driver.max_threads(function)?, kernel.max_threads());
                if limit < needed {
                    return Err(unfit(format!("it fits {limit} threads a block, not {needed}")));
                }
                let shared_bytes = kernel.shared_bytes_on(self.images.target());
                if shared_bytes > DEFAULT_SHARED_BYTES {
                    driver.allow_shared_bytes(function, shared_bytes)?;
                }
                Ok((handle, function))
            };
            let make = |driver: &D| {
                let handle = driver.load_module(image.as_ptr().cast())?;
                resolve(driver, handle).inspect_err(|_| _ = driver.unload_module(handle))
            };
            self.driver.acquire(make, |driver, (handle, _)| driver.unload_module(handle))?
        };
        Ok(Module { handle, function, _image: image })
    }
}

// SAFETY: the images are the kernels' source, built for a target with the card's lanes.
unsafe impl<D: Driver> Device for Gpu<D> {
    fn target(&self) -> Target {
        self.images.target()
    }

    fn clock_rate(&self) -> u64 {
        self.clock_rate
    }

    fn load(&self, kernels: &[Kernel]) -> Result<()> {
        let is_missing = |kernel: &Kernel| self.modules[kernel.index()].get().is_none();
        if !kernels.iter().any(is_missing) {
            return Ok(());
        }
        super::claim_drivers()?;
        let _loading = self.loading.lock().unwrap_or_else(PoisonError::into_inner);
        let mut missing: Vec<_> = kernels.iter().copied().filter(is_missing).collect();
        missing.sort_by_key(|kernel| kernel.index());
        missing.dedup();
        for (&kernel, image) in missing.iter().zip(self.images.get(&missing)?) {
            let module = self.load_one(kernel, &image)?;
            self.modules[kernel.index()].get_or_init(|| module);
        }
        Ok(())
    }

    unsafe fn launch(&self, stream: RawStream, launch: &Launch<'_>) -> Result<()> {
        let kernel = launch.kernel;
        let refuse = |reason| Err(Error::invalid("kernel", format!("{} {reason}", kernel.name())));
        let Some(module) = self.modules[kernel.index()].get() else {
            return refuse("is not loaded");
        };
        // The driver reads as many bytes as the image says.
        if launch.argument.len() != kernel.argument_bytes() {
            return refuse("takes an argument of another size");
        }
        // SAFETY: the device is current, the function is its own, and our caller covers the rest.
        self.driver.within(|driver| unsafe { driver.launch(stream, module.function, launch) })
    }
}

impl<D: Driver> Drop for Gpu<D> {
    fn drop(&mut self) {
        for module in self.modules.iter().filter_map(|slot| slot.get()) {
            // SAFETY: the device is current, and every stream and graph of ours has gone.
            let unload = |driver: &D| unsafe { driver.unload_module(module.handle) };
            let _ = self.driver.beside_captures(unload);
        }
    }
}
