//! The table of functions, filled from the library that hip-sys links.

use std::mem::transmute;

use hip_sys::hiprt;

use super::*;

// hip-sys has HIP 5's bindings, which predate this one.
unsafe extern "C" {
    fn hipGetDevicePropertiesR0600();
}

/// hip-sys gives only the addresses. Its enums cannot hold a newer runtime's status codes, so the
/// types are ours.
macro_rules! table {
    ($($function:ident)*) => {
        Hip {
            __library: libloading::os::unix::Library::this().into(),
            hipGetDevicePropertiesR0600: transmute(hipGetDevicePropertiesR0600 as *const ()),
            $($function: transmute(hiprt::$function as *const ()),)*
        }
    };
}

#[expect(clippy::missing_transmute_annotations, reason = "the fields have the types")]
pub fn table() -> Result<Hip, String> {
    // SAFETY: each field has the type of the function whose name it has.
    Ok(unsafe {
        table! {
            hipInit hipRuntimeGetVersion hipGetErrorString hipGetLastError
            hipGetDeviceCount hipGetDevice hipSetDevice hipDeviceGetAttribute
            hipDeviceCanAccessPeer hipDeviceEnablePeerAccess
            hipMalloc hipExtMallocWithFlags hipFree hipHostMalloc hipHostFree
            hipIpcGetMemHandle hipIpcOpenMemHandle hipIpcCloseMemHandle hipMemGetAddressRange
            hipMemcpyAsync hipMemsetAsync
            hipStreamCreateWithFlags hipStreamDestroy hipStreamSynchronize hipStreamQuery
            hipStreamWaitEvent
            hipEventCreate hipEventDestroy hipEventRecord hipEventSynchronize hipEventElapsedTime
            hipStreamBeginCapture hipStreamIsCapturing hipStreamEndCapture hipThreadExchangeStreamCaptureMode
            hipGraphInstantiateWithFlags hipGraphDestroy hipGraphLaunch hipGraphExecDestroy
            hipModuleLoadData hipModuleUnload hipModuleGetFunction hipFuncGetAttribute
            hipModuleLaunchKernel
        }
    })
}
