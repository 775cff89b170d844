//! Ranges for the vendors' profilers, through whichever of their libraries is present.

mod nvtx;

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::sync::LazyLock;

use libloading::Library;

/// roctracer hears only the second, and rocprofv3 the first.
const ROCTX: [&str; 4] = [
    "librocprofiler-sdk-roctx.so.1",
    "librocprofiler-sdk-roctx.so.0",
    "libroctx64.so.4",
    "libroctx64.so",
];

/// One library's two functions. It is never unloaded.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Ranges {
    push: unsafe extern "C" fn(*const c_char) -> c_int,
    pop: unsafe extern "C" fn() -> c_int,
}

/// The libraries that this process has.
#[derive(Debug)]
pub(crate) struct Annotator(Vec<Ranges>);

impl Annotator {
    pub fn get() -> Option<&'static Self> {
        static FOUND: LazyLock<Annotator> =
            LazyLock::new(|| Annotator([nvtx::attach(), roctx()].into_iter().flatten().collect()));
        Some(&*FOUND).filter(|found| !found.0.is_empty())
    }

    pub fn push(&self, name: &CStr) {
        for ranges in &self.0 {
            // SAFETY: it takes a C string, which it copies.
            unsafe { (ranges.push)(name.as_ptr()) };
        }
    }

    pub fn push_step(&self, number: u64) {
        let mut name = [0; 40];
        let _ = write!(&mut name[..], "ProfilerStep#{number}");
        self.push(CStr::from_bytes_until_nul(&name).unwrap_or_default());
    }

    pub fn pop(&self) {
        for ranges in &self.0 {
            // SAFETY: it takes nothing, and only returns an error if no range is open.
            unsafe { (ranges.pop)() };
        }
    }
}

/// The library in `MOEITY_ROCTX`, or else one that a profiler has loaded, or else any.
fn roctx() -> Option<Ranges> {
    // SAFETY: loading runs the library's initialisers, and ROCTx's ask nothing of us.
    let load = |name: &std::ffi::OsStr| unsafe { Library::new(name) }.ok();
    let library = match std::env::var_os("MOEITY_ROCTX") {
        Some(path) => load(&path)?,
        None => (ROCTX.into_iter().find_map(already_loaded))
            .or_else(|| ROCTX.into_iter().find_map(|name| load(name.as_ref())))?,
    };
    // SAFETY: these are the types in `roctx.h`, and the library stays loaded.
    let ranges = unsafe {
        Ranges {
            push: *library.get(c"roctxRangePushA").ok()?,
            pop: *library.get(c"roctxRangePop").ok()?,
        }
    };
    std::mem::forget(library);
    Some(ranges)
}

#[cfg(target_os = "linux")]
fn already_loaded(name: &str) -> Option<Library> {
    use libloading::os::unix;
    const RTLD_NOLOAD: c_int = 4;
    // SAFETY: with this flag nothing is loaded, so no initialiser runs.
    unsafe { unix::Library::open(Some(name), unix::RTLD_LAZY | RTLD_NOLOAD) }.ok().map(Into::into)
}

#[cfg(not(target_os = "linux"))]
fn already_loaded(_: &str) -> Option<Library> {
    None
}
