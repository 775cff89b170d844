//! hiprtc is a thin layer over the library comgr, which holds LLVM. It aborts the process if comgr
//! is missing or does not know the target, so both are checked here first.

use std::ffi::{c_char, c_int};
use std::path::{Path, PathBuf};

use super::program::Programs;
use super::{Description, Form, Rtc};
use crate::search::{Places, libraries_in, name_of, numbers};
use crate::{SharedLibrary, Vendor, Wanted, text_of};

pub(crate) const HIPRTC: Wanted =
    Wanted { vendor: Vendor::Amd, stem: "libhiprtc", majors: &[7, 6], variable: "MOEITY_HIPRTC" };

const COMGR: Wanted = Wanted { stem: "libamd_comgr", majors: &[3, 2], ..HIPRTC };

/// hiprtc adds their values to our flags.
pub(super) const OPTION_VARIABLES: [&str; 2] =
    ["HIPRTC_COMPILE_OPTIONS_APPEND", "HIPRTC_LINK_OPTIONS_APPEND"];

/// The comgr that `hiprtc` will get when it asks the loader by name: the one beside it, unless one
/// of that major version is in the process already.
pub(super) fn comgr_of(hiprtc: &Path) -> Result<PathBuf, String> {
    let real = hiprtc.canonicalize().unwrap_or_else(|_| hiprtc.into());
    let beside = libraries_in(real.parent().unwrap_or(&real), COMGR.stem).into_iter().next();
    let major = |file: &Path| numbers(name_of(file).split(".so").last()?).first().copied();
    let takes_its_place = |file: &PathBuf| {
        beside.as_deref().and_then(major).is_none_or(|wanted| major(file) == Some(wanted))
    };
    let loaded = Places::of_process().loaded(COMGR.stem).into_iter().find(takes_its_place);
    let found = loaded.or(beside).or_else(|| COMGR.ask_loader().into_iter().next());
    found.ok_or_else(|| format!("{} needs {}.so beside it", hiprtc.display(), COMGR.stem))
}

pub(super) struct Hiprtc {
    comgr: SharedLibrary,
    library: SharedLibrary,
}

impl Hiprtc {
    pub(super) fn load(path: &Path) -> Result<Self, String> {
        let library = SharedLibrary::open(path)?;
        Programs::new(&library, "hiprtc", "Code")?;
        Ok(Self { comgr: SharedLibrary::open(&comgr_of(path)?)?, library })
    }
}

impl Rtc for Hiprtc {
    fn describe(&self) -> Result<Description, String> {
        type Version = unsafe extern "C" fn(*mut usize, *mut usize);
        type Count = unsafe extern "C" fn(*mut usize) -> c_int;
        type Name = unsafe extern "C" fn(usize, *mut *const c_char) -> c_int;
        let (mut major, mut minor, mut count, mut targets) = (0, 0, 0, Vec::new());
        // SAFETY: the types are amd_comgr.h's, the outputs are valid, and the names are static.
        unsafe {
            self.comgr.function::<Version>("amd_comgr_get_version")?(&mut major, &mut minor);
            let mut status = self.comgr.function::<Count>("amd_comgr_get_isa_count")?(&mut count);
            let name_at = self.comgr.function::<Name>("amd_comgr_get_isa_name")?;
            for index in 0..count {
                let mut name = std::ptr::null();
                status |= name_at(index, &mut name);
                targets.push(text_of(name).replace("amdgcn-amd-amdhsa--", ""));
            }
            if status != 0 {
                return Err(format!("{} cannot list its targets", COMGR.stem));
            }
        }
        Ok(Description {
            name: format!("hiprtc (comgr {major}.{minor})"),
            driver_major: 0,
            targets,
        })
    }

    fn compile(
        &self,
        name: &str,
        source: &str,
        flags: &[String],
        form: Form,
    ) -> Result<Vec<u8>, String> {
        let (product, unlinked) = match form {
            Form::Image => ("Code", None),
            Form::Intermediate => ("Bitcode", Some("-fgpu-rdc")),
        };
        let programs = Programs::new(&self.library, "hiprtc", product)?;
        // Parsing HIP's header, which the kernels do not use, would take most of the time. Only
        // ROCm 6.3 and later can leave it out.
        let flags = flags.iter().map(String::as_str).chain(unlinked);
        let lean = flags.clone().chain(["--hiprtc-no-builtin-header"]);
        let compiled = programs.compile(name, source, lean);
        compiled.or_else(|_| programs.compile(name, source, flags))
    }
}
