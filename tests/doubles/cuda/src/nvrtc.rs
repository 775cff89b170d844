//! An NVRTC that hands every call to the real one, and bundles each cubin with its program's PTX.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MOEITY_DOUBLE_NVRTC` | The real library. |
//! | `MOEITY_DOUBLE_PLANT` | `OLD => NEW` plants a fault: it replaces that text in each source. |

use std::env;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::LazyLock;

use libloading::Library;
use moeity_double_model::bundle;

type Program = *mut c_void;
type Texts = *const *const c_char;

static REAL: LazyLock<Library> = LazyLock::new(|| {
    let path =
        env::var_os("MOEITY_DOUBLE_NVRTC").expect("MOEITY_DOUBLE_NVRTC names the real NVRTC");
    // SAFETY: loading NVRTC has no precondition.
    unsafe { Library::new(path) }.expect("the real NVRTC loads")
});

/// Calls the real function, whose type in `nvrtc.h` is that of the arguments and the result.
macro_rules! real {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {
        REAL.get::<unsafe extern "C" fn($($type),*) -> $result>(stringify!($name))
            .expect("NVRTC has the function")($($argument),*)
    };
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: it is the same function, with the same contract.
            unsafe { real!($name($($argument => $type),*) -> $result) }
        }
    )*};
}

forward! {
    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> c_int;
    fn nvrtcGetErrorString(status: c_int) -> *const c_char;
    fn nvrtcGetNumSupportedArchs(count: *mut c_int) -> c_int;
    fn nvrtcGetSupportedArchs(numbers: *mut c_int) -> c_int;
    fn nvrtcCompileProgram(program: Program, count: c_int, flags: Texts) -> c_int;
    fn nvrtcDestroyProgram(program: *mut Program) -> c_int;
    fn nvrtcGetProgramLogSize(program: Program, size: *mut usize) -> c_int;
    fn nvrtcGetProgramLog(program: Program, log: *mut c_char) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCreateProgram(
    program: *mut Program,
    source: *const c_char,
    name: *const c_char,
    count: c_int,
    headers: Texts,
    header_names: Texts,
) -> c_int {
    // SAFETY: the C function's contract. NVRTC copies the source.
    unsafe {
        let source = planted(CStr::from_ptr(source));
        real!(nvrtcCreateProgram(
            program => *mut Program, source.as_ptr() => *const c_char, name => *const c_char,
            count => c_int, headers => Texts, header_names => Texts
        ) -> c_int)
    }
}

fn planted(source: &CStr) -> CString {
    let Ok(fault) = env::var("MOEITY_DOUBLE_PLANT") else { return source.into() };
    let (old, new) = fault.split_once(" => ").expect("MOEITY_DOUBLE_PLANT is `OLD => NEW`");
    CString::new(source.to_string_lossy().replace(old, new)).expect("neither holds a NUL")
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcGetCUBINSize(program: Program, size: *mut usize) -> c_int {
    // SAFETY: the C function's contract.
    unsafe { image(program).map(|image| size.write(image.len())).err().unwrap_or(0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcGetCUBIN(program: Program, to: *mut u8) -> c_int {
    // SAFETY: the C function's contract: `to` has the size that the function above gave.
    unsafe { image(program).map(|it| to.copy_from(it.as_ptr(), it.len())).err().unwrap_or(0) }
}

/// The bundle of a live program, or NVRTC's status.
unsafe fn image(program: Program) -> Result<Vec<u8>, c_int> {
    let check = |status| if status == 0 { Ok(()) } else { Err(status) };
    macro_rules! fetch {
        ($size:ident, $get:ident) => {{
            let mut size = 0;
            check(real!($size(program => Program, &raw mut size => *mut usize) -> c_int))?;
            let mut bytes = vec![0; size];
            check(real!($get(program => Program, bytes.as_mut_ptr() => *mut u8) -> c_int))?;
            bytes
        }};
    }
    // SAFETY: the caller's promise, and each buffer has the size that NVRTC asks for.
    unsafe {
        let ptx = fetch!(nvrtcGetPTXSize, nvrtcGetPTX);
        Ok(bundle(&ptx, &fetch!(nvrtcGetCUBINSize, nvrtcGetCUBIN)))
    }
}
