//! The driver's functions. cudarc panics on a missing library or symbol, so they are probed first.

use std::ffi::c_int;
use std::sync::OnceLock;

use cudarc::driver::sys::{CUevent, CUresult};
use moeity_core::{Error, Result};
use moeity_gpu::{SharedLibrary, Vendor, text_of};

macro_rules! functions {
    ($($name:ident)*) => {
        pub(crate) mod probed {
            pub(crate) use cudarc::driver::sys::{$($name),*};
        }
        const PROBED: &[&str] = &[$(stringify!($name)),*];
    };
}

// All of these are in CUDA 12.0, and cudarc declares them for every later version.
functions! {
    cuInit cuGetErrorString
    cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetAttribute cuDeviceCanAccessPeer
    cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2
    cuCtxGetCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxGetDevice cuCtxEnablePeerAccess
    cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc cuMemFreeHost
    cuIpcGetMemHandle cuIpcOpenMemHandle_v2 cuIpcCloseMemHandle cuMemGetAddressRange_v2
    cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyAsync cuMemsetD8Async
    cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize cuStreamQuery cuStreamWaitEvent
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventSynchronize
    cuStreamBeginCapture_v2 cuStreamIsCapturing cuStreamEndCapture cuThreadExchangeStreamCaptureMode
    cuGraphInstantiateWithFlags cuGraphDestroy cuGraphLaunch cuGraphExecDestroy
    cuModuleLoadData cuModuleUnload cuModuleGetFunction cuFuncGetAttribute cuFuncSetAttribute
    cuLaunchKernel
}

/// Calls a probed function, once [`Api::get`] has succeeded. With `=> initial`, the first argument
/// is an output that starts as `initial` and is returned.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::api::check(stringify!($name), $crate::api::probed::$name($($argument),*))
    };
    ($name:ident($($argument:expr),*) => $initial:expr) => {{
        let mut output = $initial;
        call!($name(&mut output $(, $argument)*)).map(|()| output)
    }};
}
pub(crate) use call;

pub(crate) fn check(call: &'static str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the output is valid, and is left null or set to a static string.
    let message = unsafe {
        probed::cuGetErrorString(status, &mut text);
        text_of(text)
    };
    Err(Error::Driver { call, code: status as i32, message })
}

/// Proof that the driver is there and has every function.
pub(crate) struct Api {
    pub(crate) major: u32,
    pub(crate) minor: u32,
    /// cudarc's bindings for CUDA 13 have only a successor, which drivers before 12.8 lack.
    pub(crate) elapsed_time: unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult,
}

impl Api {
    pub(crate) fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api, String>> = OnceLock::new();
        API.get_or_init(Self::probe).as_ref().map_err(|reason| Vendor::Nvidia.unavailable(reason))
    }

    fn probe() -> Result<Self, String> {
        // In cudarc's order, to examine the library that it will load.
        let open = |name: &str| SharedLibrary::open(name.as_ref());
        let library = open("libcuda.so").or_else(|_| open("libcuda.so.1"));
        let library = library.map_err(|reason| format!("no NVIDIA driver: {reason}"))?;

        let mut version = 0;
        // SAFETY: the type is cuda.h's, and the output is valid.
        let status = unsafe {
            type Version = unsafe extern "C" fn(*mut c_int) -> c_int;
            library.function::<Version>("cuDriverGetVersion")?(&mut version)
        };
        let (major, minor) = (version as u32 / 1000, version as u32 % 1000 / 10);
        if status == CUresult::CUDA_ERROR_STUB_LIBRARY as c_int {
            return Err(STUB.into());
        } else if status != 0 {
            return Err(format!("cuDriverGetVersion failed with code {status}"));
        } else if major < 12 {
            return Err(format!("the driver supports CUDA {major}.{minor}, but 12.0 is needed"));
        }
        // SAFETY: the first are taken as mere addresses, and the last has cuda.h's type.
        unsafe {
            PROBED.iter().try_for_each(|name| library.function::<*const ()>(name).map(drop))?;
            Ok(Self { major, minor, elapsed_time: library.function("cuEventElapsedTime")? })
        }
    }

    /// Starts the driver, and counts its devices: at least one.
    pub(crate) fn device_count(&self) -> Result<usize> {
        moeity_gpu::claim_drivers()?;
        // SAFETY: the output is valid.
        let count = unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount() => 0)) };
        Err(Vendor::Nvidia.unavailable(match count {
            Ok(count @ 1..) => return Ok(count as usize),
            Err(error) if !is(&error, CUresult::CUDA_ERROR_NO_DEVICE) => error.to_string(),
            _ => "no NVIDIA device is visible (see CUDA_VISIBLE_DEVICES)".into(),
        }))
    }
}

const STUB: &str = "libcuda is the toolkit's stub, not a driver; \
                    install the driver, or take the stubs directory off LD_LIBRARY_PATH";

/// Whether `error` is the driver's `status`.
pub(crate) fn is(error: &Error, status: CUresult) -> bool {
    matches!(error, Error::Driver { code, .. } if *code == status as i32)
}
