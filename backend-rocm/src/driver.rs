#![expect(unsafe_op_in_unsafe_fn, reason = "each body is a call under the trait's one contract")]

use std::ffi::CStr;
use std::ptr::null_mut;

use moeity_core::ops::{Address, MemoryKind, RawEvent, RawGraph, RawStream};
use moeity_core::{DeviceInfo, Error, Result};
use moeity_gpu::{Direction, Driver, IpcHandle};
use moeity_kernels::Launch;

use crate::api::{call, is};
use crate::sys::{self, Hip};

/// A device that exists. HIP has no context to hold.
pub(crate) struct HipDevice {
    pub(crate) hip: &'static Hip,
    pub(crate) id: i32,
}

// SAFETY: each method is the runtime's call of that name.
unsafe impl Driver for HipDevice {
    /// The thread's own device.
    type Outer = i32;

    fn enter(&self) -> Result<Option<i32>> {
        // SAFETY: the output is valid, and the device exists.
        unsafe {
            match call!(self.hip, hipGetDevice() => 0)? {
                current if current == self.id => Ok(None),
                outer => call!(self.hip, hipSetDevice(self.id)).map(|()| Some(outer)),
            }
        }
    }

    unsafe fn leave(&self, outer: i32) -> Result<()> {
        call!(self.hip, hipSetDevice(outer))
    }

    unsafe fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<Address> {
        let pointer = match kind {
            MemoryKind::Local => call!(self.hip, hipMalloc(bytes) => null_mut()),
            // Ordinary memory is coherent with peers only between kernels.
            MemoryKind::Peer => {
                let flags = sys::hipDeviceMallocUncached;
                call!(self.hip, hipExtMallocWithFlags(bytes, flags) => null_mut())
            }
            MemoryKind::Mapped => {
                let flags = sys::hipHostMallocPortable
                    | sys::hipHostMallocMapped
                    | sys::hipHostMallocCoherent;
                call!(self.hip, hipHostMalloc(bytes, flags) => null_mut())
            }
        };
        match pointer {
            Ok(pointer) if !pointer.is_null() => Ok(Address(pointer as u64)),
            Err(error) if !is(&error, sys::hipErrorOutOfMemory) => Err(error),
            _ => Err(Error::OutOfMemory { bytes }),
        }
    }

    unsafe fn free(&self, address: Address, kind: MemoryKind) -> Result<()> {
        match kind {
            MemoryKind::Local | MemoryKind::Peer => call!(self.hip, hipFree(address.0 as _)),
            MemoryKind::Mapped => call!(self.hip, hipHostFree(address.0 as _)),
        }
    }

    unsafe fn enable_peer(&self, peer: &DeviceInfo) -> Result<bool> {
        let peer = peer.ordinal as i32;
        if peer == self.id {
            return Ok(true);
        } else if call!(self.hip, hipDeviceCanAccessPeer(self.id, peer) => 0)? == 0 {
            return Ok(false);
        }
        match call!(self.hip, hipDeviceEnablePeerAccess(peer, 0)) {
            Err(error) if is(&error, sys::hipErrorPeerAccessAlreadyEnabled) => Ok(true),
            enabled => enabled.map(|()| true),
        }
    }

    unsafe fn export(&self, address: Address) -> Result<IpcHandle> {
        let handle = call!(self.hip, hipIpcGetMemHandle(address.0 as _) => Default::default())?;
        Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
    }

    unsafe fn import(&self, handle: IpcHandle) -> Result<Address> {
        let handle = sys::hipIpcMemHandle_t { reserved: handle.map(|byte| byte as _) };
        let flags = sys::hipIpcMemLazyEnablePeerAccess;
        Ok(Address(call!(self.hip, hipIpcOpenMemHandle(handle, flags) => null_mut())? as u64))
    }

    unsafe fn allocation_bytes(&self, address: Address) -> Result<usize> {
        let mut bytes = 0;
        let base =
            call!(self.hip, hipMemGetAddressRange(&mut bytes, address.0 as _) => null_mut())?;
        Ok(bytes - (address.0 - base as u64) as usize)
    }

    unsafe fn close_import(&self, address: Address) -> Result<()> {
        call!(self.hip, hipIpcCloseMemHandle(address.0 as _))
    }

    unsafe fn copy(
        &self,
        stream: RawStream,
        direction: Direction,
        from: Address,
        to: Address,
        bytes: usize,
    ) -> Result<()> {
        let kind = match direction {
            Direction::Upload => sys::hipMemcpyHostToDevice,
            Direction::Download => sys::hipMemcpyDeviceToHost,
            // Either side may be mapped memory.
            Direction::Within => sys::hipMemcpyDefault,
        };
        call!(self.hip, hipMemcpyAsync(to.0 as _, from.0 as _, bytes, kind, stream.0 as _))
    }

    unsafe fn fill(&self, stream: RawStream, to: Address, byte: u8, bytes: usize) -> Result<()> {
        call!(self.hip, hipMemsetAsync(to.0 as _, byte.into(), bytes, stream.0 as _))
    }

    unsafe fn create_stream(&self) -> Result<RawStream> {
        let flags = sys::hipStreamNonBlocking;
        Ok(RawStream(call!(self.hip, hipStreamCreateWithFlags(flags) => null_mut())? as u64))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        call!(self.hip, hipStreamDestroy(stream.0 as _))
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        call!(self.hip, hipStreamSynchronize(stream.0 as _))
    }

    unsafe fn is_idle(&self, stream: RawStream) -> Result<bool> {
        match self.hip.hipStreamQuery(stream.0 as _) {
            sys::hipErrorNotReady => Ok(false),
            status => self.hip.check("hipStreamQuery", status).map(|()| true),
        }
    }

    unsafe fn create_event(&self) -> Result<RawEvent> {
        Ok(RawEvent(call!(self.hip, hipEventCreate() => null_mut())? as u64))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        call!(self.hip, hipEventDestroy(event.0 as _))
    }

    unsafe fn record(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        call!(self.hip, hipEventRecord(event.0 as _, stream.0 as _))
    }

    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        call!(self.hip, hipStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    unsafe fn wait_for(&self, event: RawEvent) -> Result<()> {
        call!(self.hip, hipEventSynchronize(event.0 as _))
    }

    unsafe fn milliseconds(&self, start: RawEvent, end: RawEvent) -> Result<f32> {
        call!(self.hip, hipEventElapsedTime(start.0 as _, end.0 as _) => 0.0)
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        call!(self.hip, hipStreamBeginCapture(stream.0 as _, sys::hipStreamCaptureModeThreadLocal))
    }

    unsafe fn exchange_capture_mode(&self, mode: u32) -> Result<u32> {
        call!(self.hip, hipThreadExchangeStreamCaptureMode() => mode)
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let mut status = sys::hipStreamCaptureStatusNone;
        call!(self.hip, hipStreamIsCapturing(stream.0 as _, &mut status))?;
        Ok(status != sys::hipStreamCaptureStatusNone)
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<u64> {
        let mut recording = null_mut();
        call!(self.hip, hipStreamEndCapture(stream.0 as _, &mut recording))?;
        Ok(recording as u64)
    }

    unsafe fn instantiate(&self, recording: u64) -> Result<RawGraph> {
        let graph = call!(self.hip, hipGraphInstantiateWithFlags(recording as _, 0) => null_mut())?;
        Ok(RawGraph(graph as u64))
    }

    unsafe fn destroy_recording(&self, recording: u64) -> Result<()> {
        call!(self.hip, hipGraphDestroy(recording as _))
    }

    unsafe fn replay(&self, stream: RawStream, graph: RawGraph) -> Result<()> {
        call!(self.hip, hipGraphLaunch(graph.0 as _, stream.0 as _))
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        call!(self.hip, hipGraphExecDestroy(graph.0 as _))
    }

    unsafe fn load_module(&self, image: *const u8) -> Result<u64> {
        Ok(call!(self.hip, hipModuleLoadData(image.cast()) => null_mut())? as u64)
    }

    unsafe fn unload_module(&self, module: u64) -> Result<()> {
        call!(self.hip, hipModuleUnload(module as _))
    }

    unsafe fn function(&self, module: u64, name: &CStr) -> Result<u64> {
        Ok(call!(self.hip, hipModuleGetFunction(module as _, name.as_ptr()) => null_mut())? as u64)
    }

    unsafe fn max_threads(&self, function: u64) -> Result<u32> {
        let which = sys::HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
        Ok(call!(self.hip, hipFuncGetAttribute(which, function as _) => 0)? as u32)
    }

    /// On AMD a launch may have all that the card has, without asking.
    unsafe fn allow_shared_bytes(&self, _function: u64, _bytes: u32) -> Result<()> {
        Ok(())
    }

    unsafe fn launch(&self, stream: RawStream, function: u64, launch: &Launch<'_>) -> Result<()> {
        let Launch { blocks, threads, shared_bytes: shared, argument, .. } = *launch;
        // The hardware counts a grid's threads in 32 bits. HIP checks that, but not in a capture.
        if blocks.checked_mul(threads).is_none() {
            let value = blocks as usize * threads as usize;
            return Err(Error::Limit { what: "a grid's size", value, limit: u32::MAX as usize });
        }
        let mut arguments = [argument.as_ptr().cast_mut().cast()];
        let (code, stream, list) = (function as _, stream.0 as _, arguments.as_mut_ptr());
        call!(
            self.hip,
            hipModuleLaunchKernel(
                code,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared,
                stream,
                list,
                null_mut()
            )
        )
    }
}
