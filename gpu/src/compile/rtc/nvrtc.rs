use std::ffi::c_int;
use std::path::Path;

use super::program::Programs;
use super::{Description, Form, Rtc};
use crate::search::libraries_in;
use crate::{SharedLibrary, Vendor, Wanted};

pub(crate) const NVRTC: Wanted = Wanted {
    vendor: Vendor::Nvidia,
    stem: "libnvrtc",
    majors: &[12, 13],
    variable: "MOEITY_NVRTC",
};

type Query = unsafe extern "C" fn(*mut c_int) -> c_int;

pub(super) struct Nvrtc {
    library: SharedLibrary,
    programs: Programs,
    version: (c_int, c_int),
}

impl Nvrtc {
    pub(super) fn load(path: &Path) -> Result<Self, String> {
        let library = SharedLibrary::open(path)?;
        let programs = Programs::new(&library, "nvrtc", "CUBIN")?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the type is nvrtc.h's, and the outputs are valid.
        let status = unsafe {
            type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
            library.function::<Version>("nvrtcVersion")?(&mut major, &mut minor)
        };
        if status != 0 {
            return Err(format!("{} has no version; it may be a stub", path.display()));
        }
        // NVRTC opens this by name, and a wheel's copy has no run path to find it by. If it is not
        // here, the loader may still know it, and otherwise the compiler's log names it.
        let real = path.canonicalize().unwrap_or_else(|_| path.into());
        let beside = libraries_in(real.parent().unwrap_or(&real), "libnvrtc-builtins");
        let suffix = format!(".so.{major}.{minor}");
        if let Some(builtins) = beside.iter().find(|file| file.to_string_lossy().contains(&suffix))
        {
            SharedLibrary::open(builtins)?;
        }
        Ok(Self { library, programs, version: (major, minor) })
    }
}

impl Rtc for Nvrtc {
    fn describe(&self) -> Result<Description, String> {
        let mut count = 0;
        // SAFETY: the types are nvrtc.h's, and the list has the length that the library gives.
        let numbers = unsafe {
            let count_targets = self.library.function::<Query>("nvrtcGetNumSupportedArchs")?;
            let list_targets = self.library.function::<Query>("nvrtcGetSupportedArchs")?;
            self.programs.check(count_targets(&mut count))?;
            let mut numbers = vec![0; count.max(0) as usize];
            self.programs.check(list_targets(numbers.as_mut_ptr()))?;
            numbers
        };
        let (major, minor) = self.version;
        Ok(Description {
            name: format!("NVRTC {major}.{minor}"),
            driver_major: major as u32,
            targets: numbers.iter().map(|number| format!("sm_{number}")).collect(),
        })
    }

    fn compile(
        &self,
        name: &str,
        source: &str,
        flags: &[String],
        form: Form,
    ) -> Result<Vec<u8>, String> {
        let product = if form == Form::Image { "CUBIN" } else { "PTX" };
        let programs = Programs::new(&self.library, "nvrtc", product)?;
        // From 12.9 on NVRTC would store a second copy, in the driver's cache.
        let no_cache = (self.version >= (12, 9)).then_some("--no-cache");
        programs.compile(name, source, flags.iter().map(String::as_str).chain(no_cache))
    }
}
