//! Images, and the functions in them.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use moeity_image::{Entry, Image};

use crate::bundle::unbundle;
use crate::context::capability;
use crate::state::State;
use crate::{Driver, Handle, Result, Status};

pub(crate) struct Module {
    pub context: Handle,
    image: Image,
    ptx: Option<Arc<moeity_ptx::Module>>,
}

#[derive(Clone)]
pub(crate) struct Function {
    pub module: Handle,
    pub entry: Entry,
    pub ptx: Option<Arc<moeity_ptx::Kernel>>,
    /// The most dynamic shared memory that a launch may ask for.
    pub dynamic_bytes: u32,
}

/// A cubin runs on its own and later minor versions. A code object needs its own processor, and
/// the device's setting of each feature that it names.
fn runs_on(image: &str, device: &str) -> bool {
    if let (Some(image), Some(device)) = (capability(image), capability(device)) {
        return image.0 == device.0 && image.1 <= device.1;
    }
    image.split(':').all(|part| device.split(':').any(|own| own == part))
}

impl Driver {
    /// Loads an image into the current context. That may wait for the device, so here it does.
    ///
    /// # Safety
    ///
    /// As for [`Image::parse_at`], unless `image` is null or a whole bundle.
    pub unsafe fn load_module(&mut self, image: *const u8) -> Result<Handle> {
        let context = self.current()?;
        self.refuse_during_capture()?;
        Status::InvalidValue.unless(!image.is_null(), "the image is null")?;
        // SAFETY: the caller's promise.
        let (ptx, image) = unsafe {
            let (ptx, code) = unbundle(image);
            (ptx, Image::parse_at(code))
        };
        let image = image.map_err(|reason| Status::InvalidImage.because(reason))?;
        let device = &self.device_of(context)?.target;
        if !runs_on(&image.target, device) {
            return Err(Status::NoBinaryForGpu.because(format!("{} on {device}", image.target)));
        }
        let is_known = image.cuda_major.is_none_or(|major| major as i32 <= self.version() / 1000);
        Status::InvalidImage.unless(is_known, "the cubin is of a later CUDA than the driver")?;
        let ptx = ptx.map(|text| moeity_ptx::Module::load(&text)).transpose();
        let ptx = ptx.map_err(|reason| Status::InvalidPtx.because(reason))?;
        self.drain_device(context)?;
        Ok(self.modules.add(Module { context, image, ptx }))
    }

    /// Unloads a module of the current context, once the device is idle.
    pub fn unload_module(&mut self, module: Handle) -> Result {
        let context = self.current()?;
        self.refuse_during_capture()?;
        let is_own = self.modules.get(module)?.context == context;
        Status::InvalidContext.unless(is_own, "the module is another context's")?;
        self.drain_device(context)?;
        self.functions.retain(|function| function.module != module);
        self.modules.remove(module)
    }
}

impl State {
    /// Finds a kernel in a module.
    ///
    /// # Safety
    ///
    /// `name` is null or a C string.
    pub unsafe fn find_function(&mut self, module: Handle, name: *const c_char) -> Result<Handle> {
        let current = self.current()?;
        Status::InvalidValue.unless(!name.is_null(), "the name is null")?;
        // SAFETY: the caller's promise.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let Module { context, image, ptx } = self.modules.get(module)?;
        Status::InvalidHandle.unless(*context == current, "the module is another context's")?;
        let missing = || Status::NotFound.because(format!("the image holds no {name}"));
        let entry = image.entry(&name).ok_or_else(missing)?.clone();
        let ptx = ptx.as_ref().map(|module| module.kernel(&name)).transpose();
        let ptx = ptx.map_err(|reason| Status::NotFound.because(reason))?;
        let default = self.device_of(current)?.limits.default_shared_bytes;
        let dynamic_bytes = default.saturating_sub(entry.shared_bytes);
        let known = self.functions.find(|known| known.module == module && known.entry.name == name);
        Ok(known
            .unwrap_or_else(|| self.functions.add(Function { module, entry, ptx, dynamic_bytes })))
    }

    /// What the image says of a function. The vendors number the attributes alike.
    pub fn function_attribute(&mut self, function: Handle, attribute: u32) -> Result<i32> {
        self.current()?;
        let entry = &self.functions.get(function)?.entry;
        let value = match attribute {
            0 => entry.max_threads,
            1 => entry.shared_bytes,
            3 => entry.local_bytes,
            4 => entry.registers,
            _ => return Err(Status::InvalidValue.because("an attribute that is not modelled")),
        };
        Ok(value as i32)
    }

    /// Sets the most dynamic shared memory of a function's launches.
    pub fn allow_shared(&mut self, function: Handle, bytes: i32) -> Result {
        let context = self.current()?;
        let limit = self.device_of(context)?.limits.block_shared_bytes;
        let function = self.functions.get(function)?;
        let fits = bytes >= 0 && bytes as u32 + function.entry.shared_bytes <= limit;
        Status::InvalidValue.unless(fits, "more shared memory than a block can have")?;
        function.dynamic_bytes = bytes as u32;
        Ok(())
    }
}
