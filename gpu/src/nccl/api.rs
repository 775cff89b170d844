//! The library's functions, as `nccl.h` declares them. RCCL has the same names.

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

use crate::{SharedLibrary, Vendor, Wanted, text_of};
use moeity_core::{Backend, Error, Result};

pub const IN_PROGRESS: c_int = 7;
pub const UINT8: c_int = 1;
/// 2.10.3, from 2021. Every function here is older.
const OLDEST: c_int = 21_003;

/// An `ncclComm_t`, a stream or a buffer.
pub type Pointer = usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; super::ID_BYTES]);

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[expect(non_snake_case, reason = "they are the library's names")]
        pub struct Api {
            pub name: &'static str,
            error_string: unsafe extern "C" fn(c_int) -> *const c_char,
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl Api {
            fn resolve(name: &'static str, library: &SharedLibrary) -> Result<Self, String> {
                // SAFETY: each field has the type of the function whose name it has.
                unsafe {
                    let error_string = library.function("ncclGetErrorString")?;
                    Ok(Self { name, error_string, $($name: library.function(stringify!($name))?,)* })
                }
            }
        }
    };
}

functions! {
    ncclGetVersion(*mut c_int);
    ncclGetUniqueId(*mut UniqueId);
    ncclCommInitRank(*mut Pointer, c_int, UniqueId, c_int);
    ncclCommDestroy(Pointer);
    ncclCommAbort(Pointer);
    ncclCommCount(Pointer, *mut c_int);
    ncclCommUserRank(Pointer, *mut c_int);
    ncclCommCuDevice(Pointer, *mut c_int);
    ncclCommGetAsyncError(Pointer, *mut c_int);
    ncclGroupStart();
    ncclGroupEnd();
    ncclSend(Pointer, usize, c_int, c_int, Pointer, Pointer);
    ncclRecv(Pointer, usize, c_int, c_int, Pointer, Pointer);
}

/// Calls a function, with its status as an error.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        $api.check(stringify!($name), ($api.$name)($($argument),*))
    };
}
pub(crate) use call;

impl Api {
    /// The library that goes with a backend's cards.
    pub fn of(backend: &Backend) -> Result<&'static Self> {
        match backend.info().backend {
            "cuda" => Self::get(Vendor::Nvidia),
            "rocm" => Self::get(Vendor::Amd),
            other => Err(Error::invalid(
                "backend",
                format!("is {other}, but NCCL and RCCL need cuda or rocm"),
            )),
        }
    }

    pub fn get(vendor: Vendor) -> Result<&'static Self> {
        static LOADED: [OnceLock<Result<Api, String>>; 2] = [const { OnceLock::new() }; 2];
        let (slot, name, stem, majors, variable): (_, _, _, &[_], _) = match vendor {
            Vendor::Nvidia => (&LOADED[0], "NCCL", "libnccl", &[2], "MOEITY_NCCL"),
            Vendor::Amd => (&LOADED[1], "RCCL", "librccl", &[1], "MOEITY_RCCL"),
        };
        // The first file is the engine's if it has one, and only that knows its communicators.
        let load = || {
            let wanted = Wanted { vendor, stem, majors, variable };
            let path = wanted.files().next().ok_or_else(|| wanted.not_found())?;
            let api = Self::resolve(name, &SharedLibrary::open(&path)?)?;
            match api.version().map_err(|error| error.to_string())? {
                OLDEST.. => Ok(api),
                version => {
                    Err(format!("{} has version {version}, but {OLDEST} is needed", path.display()))
                }
            }
        };
        slot.get_or_init(load).as_ref().map_err(|reason| vendor.unavailable(reason))
    }

    pub fn version(&self) -> Result<c_int> {
        let mut version = 0;
        // SAFETY: the output is valid.
        unsafe { call!(self, ncclGetVersion(&mut version)) }.map(|()| version)
    }

    /// Work in progress is no error: the caller polls the communicator.
    pub fn check(&self, call: &'static str, code: c_int) -> Result<()> {
        if let 0 | IN_PROGRESS = code {
            return Ok(());
        }
        // SAFETY: any code has a static string.
        Err(Error::Driver { call, code, message: unsafe { text_of((self.error_string)(code)) } })
    }
}
