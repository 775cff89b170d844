#![expect(unsafe_op_in_unsafe_fn, reason = "each body is a call under the trait's one contract")]

use std::ffi::CStr;
use std::ptr::null_mut;

use cudarc::driver::sys::CUfunction_attribute::{
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
};
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUevent_flags, CUipcMem_flags,
    CUipcMemHandle, CUresult, CUstream_flags,
};
use moeity_core::ops::{Address, MemoryKind, RawEvent, RawGraph, RawStream};
use moeity_core::{DeviceInfo, Error, Result};
use moeity_gpu::{Direction, Driver, IpcHandle};
use moeity_kernels::Launch;

use crate::api::{call, check, is, probed};
use crate::context::Context;

// SAFETY: each method is the driver's call of that name.
unsafe impl Driver for Context {
    /// The thread's stack of contexts remembers.
    type Outer = ();

    fn enter(&self) -> Result<Option<()>> {
        // SAFETY: the output is valid, and the context is alive.
        unsafe {
            if call!(cuCtxGetCurrent() => null_mut())? as u64 == self.handle {
                return Ok(None);
            }
            call!(cuCtxPushCurrent_v2(self.handle as _)).map(Some)
        }
    }

    unsafe fn leave(&self, (): ()) -> Result<()> {
        call!(cuCtxPopCurrent_v2() => null_mut()).map(drop)
    }

    unsafe fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<Address> {
        let address = match kind {
            MemoryKind::Local | MemoryKind::Peer => call!(cuMemAlloc_v2(bytes) => 0),
            MemoryKind::Mapped => {
                let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
                call!(cuMemHostAlloc(bytes, flags) => null_mut()).map(|host| host as u64)
            }
        };
        address.map(Address).map_err(|error| match is(&error, CUresult::CUDA_ERROR_OUT_OF_MEMORY) {
            true => Error::OutOfMemory { bytes },
            false => error,
        })
    }

    unsafe fn free(&self, address: Address, kind: MemoryKind) -> Result<()> {
        match kind {
            MemoryKind::Local | MemoryKind::Peer => call!(cuMemFree_v2(address.0)),
            MemoryKind::Mapped => call!(cuMemFreeHost(address.0 as _)),
        }
    }

    unsafe fn enable_peer(&self, peer: &DeviceInfo) -> Result<bool> {
        self.reach(peer)
    }

    unsafe fn export(&self, address: Address) -> Result<IpcHandle> {
        let handle = call!(cuIpcGetMemHandle(address.0) => CUipcMemHandle { reserved: [0; 64] })?;
        Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
    }

    unsafe fn import(&self, handle: IpcHandle) -> Result<Address> {
        let handle = CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        call!(cuIpcOpenMemHandle_v2(handle, flags) => 0).map(Address)
    }

    unsafe fn allocation_bytes(&self, address: Address) -> Result<usize> {
        let mut bytes = 0;
        let base = call!(cuMemGetAddressRange_v2(&mut bytes, address.0) => 0)?;
        Ok(bytes - (address.0 - base) as usize)
    }

    unsafe fn close_import(&self, address: Address) -> Result<()> {
        call!(cuIpcCloseMemHandle(address.0))
    }

    unsafe fn copy(
        &self,
        stream: RawStream,
        direction: Direction,
        Address(from): Address,
        Address(to): Address,
        bytes: usize,
    ) -> Result<()> {
        let stream = stream.0 as _;
        match direction {
            Direction::Upload => call!(cuMemcpyHtoDAsync_v2(to, from as _, bytes, stream)),
            Direction::Download => call!(cuMemcpyDtoHAsync_v2(to as _, from, bytes, stream)),
            // Not the device-to-device call: either side may be mapped memory.
            Direction::Within => call!(cuMemcpyAsync(to, from, bytes, stream)),
        }
    }

    unsafe fn fill(&self, stream: RawStream, to: Address, byte: u8, bytes: usize) -> Result<()> {
        call!(cuMemsetD8Async(to.0, byte, bytes, stream.0 as _))
    }

    unsafe fn create_stream(&self) -> Result<RawStream> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        Ok(RawStream(call!(cuStreamCreate(flags) => null_mut())? as u64))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        call!(cuStreamDestroy_v2(stream.0 as _))
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        call!(cuStreamSynchronize(stream.0 as _))
    }

    unsafe fn is_idle(&self, stream: RawStream) -> Result<bool> {
        match probed::cuStreamQuery(stream.0 as _) {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuStreamQuery", status).map(|()| true),
        }
    }

    unsafe fn create_event(&self) -> Result<RawEvent> {
        let flags = CUevent_flags::CU_EVENT_DEFAULT as u32;
        Ok(RawEvent(call!(cuEventCreate(flags) => null_mut())? as u64))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        call!(cuEventDestroy_v2(event.0 as _))
    }

    unsafe fn record(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        call!(cuEventRecord(event.0 as _, stream.0 as _))
    }

    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        call!(cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    unsafe fn wait_for(&self, event: RawEvent) -> Result<()> {
        call!(cuEventSynchronize(event.0 as _))
    }

    unsafe fn milliseconds(&self, start: RawEvent, end: RawEvent) -> Result<f32> {
        let mut time = 0.0;
        let status = (self.api.elapsed_time)(&mut time, start.0 as _, end.0 as _);
        check("cuEventElapsedTime", status).map(|()| time)
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        call!(cuStreamBeginCapture_v2(stream.0 as _, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    }

    unsafe fn exchange_capture_mode(&self, mut mode: u32) -> Result<u32> {
        call!(cuThreadExchangeStreamCaptureMode((&raw mut mode).cast())).map(|()| mode)
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
        call!(cuStreamIsCapturing(stream.0 as _, &mut status))?;
        Ok(status != CU_STREAM_CAPTURE_STATUS_NONE)
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<u64> {
        let mut recording = null_mut();
        call!(cuStreamEndCapture(stream.0 as _, &mut recording)).map(|()| recording as u64)
    }

    unsafe fn instantiate(&self, recording: u64) -> Result<RawGraph> {
        Ok(RawGraph(call!(cuGraphInstantiateWithFlags(recording as _, 0) => null_mut())? as u64))
    }

    unsafe fn destroy_recording(&self, recording: u64) -> Result<()> {
        call!(cuGraphDestroy(recording as _))
    }

    unsafe fn replay(&self, stream: RawStream, graph: RawGraph) -> Result<()> {
        call!(cuGraphLaunch(graph.0 as _, stream.0 as _))
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        call!(cuGraphExecDestroy(graph.0 as _))
    }

    unsafe fn load_module(&self, image: *const u8) -> Result<u64> {
        Ok(call!(cuModuleLoadData(image.cast()) => null_mut())? as u64)
    }

    unsafe fn unload_module(&self, module: u64) -> Result<()> {
        call!(cuModuleUnload(module as _))
    }

    unsafe fn function(&self, module: u64, name: &CStr) -> Result<u64> {
        Ok(call!(cuModuleGetFunction(module as _, name.as_ptr()) => null_mut())? as u64)
    }

    unsafe fn max_threads(&self, function: u64) -> Result<u32> {
        let which = CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
        Ok(call!(cuFuncGetAttribute(which, function as _) => 0)? as u32)
    }

    unsafe fn allow_shared_bytes(&self, function: u64, bytes: u32) -> Result<()> {
        let which = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        call!(cuFuncSetAttribute(function as _, which, bytes as i32))
    }

    unsafe fn launch(&self, stream: RawStream, function: u64, launch: &Launch<'_>) -> Result<()> {
        let Launch { blocks, threads, shared_bytes: shared, argument, .. } = *launch;
        let mut arguments = [argument.as_ptr().cast_mut().cast()];
        let (code, stream, list) = (function as _, stream.0 as _, arguments.as_mut_ptr());
        call!(cuLaunchKernel(code, blocks, 1, 1, threads, 1, 1, shared, stream, list, null_mut()))
    }
}
