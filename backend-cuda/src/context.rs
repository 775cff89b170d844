//! Contexts: retaining or borrowing one, and finding a peer's.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{CUcontext, CUdevice, CUresult};
use moeity_core::{DeviceInfo, Error, Result};
use moeity_gpu::{Driver, Vendor};

use crate::api::{Api, call, is};

/// A context that is alive for as long as this is.
pub(crate) struct Context {
    pub(crate) api: &'static Api,
    pub(crate) handle: u64,
    pub(crate) device: CUdevice,
    pub(crate) ordinal: usize,
    is_retained: bool,
    id: u64,
}

/// An open backend. Peer access is between contexts, but a peer is named by its description.
struct Open {
    id: u64,
    info: DeviceInfo,
    handle: u64,
    device: CUdevice,
}

fn registry() -> MutexGuard<'static, Vec<Open>> {
    static OPEN: Mutex<Vec<Open>> = Mutex::new(Vec::new());
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Context {
    pub(crate) fn primary(ordinal: usize) -> Result<Self> {
        let api = Api::get()?;
        Vendor::Nvidia.check_ordinal(ordinal, api.device_count()?)?;
        // SAFETY: the ordinal exists, and the outputs are valid.
        let (device, handle) = unsafe {
            let device = call!(cuDeviceGet(ordinal as i32) => 0)?;
            (device, call!(cuDevicePrimaryCtxRetain(device) => null_mut())? as u64)
        };
        Ok(Self { api, handle, device, ordinal, is_retained: true, id: next_id() })
    }

    /// # Safety
    ///
    /// `handle` is null, or a context that outlives the result.
    pub(crate) unsafe fn borrowed(handle: u64) -> Result<Self> {
        if handle == 0 {
            return Err(Error::invalid("context", "is null"));
        }
        let api = Api::get()?;
        let count = api.device_count()?;
        let mut context =
            Self { api, handle, device: 0, ordinal: 0, is_retained: false, id: next_id() };
        // SAFETY: the context is current, and the output is valid.
        context.device = context.within(|_| unsafe { call!(cuCtxGetDevice() => 0) })?;
        for ordinal in 0..count {
            // SAFETY: the ordinal exists, and the output is valid.
            if unsafe { call!(cuDeviceGet(ordinal as i32) => 0) }? == context.device {
                context.ordinal = ordinal;
                return Ok(context);
            }
        }
        Err(Error::invalid("context", "is of no visible device"))
    }

    /// Lets peers find this context by `info`, which it makes distinct from that of another
    /// context on the same device.
    pub(crate) fn register(&self, info: &mut DeviceInfo) {
        let Self { id, handle, device, .. } = *self;
        if !self.is_retained {
            info.software += &format!(", context {handle:#x}");
        }
        registry().push(Open { id, info: info.clone(), handle, device });
    }

    /// # Safety
    ///
    /// This context is current.
    pub(crate) unsafe fn reach(&self, peer: &DeviceInfo) -> Result<bool> {
        // The lock keeps the peer's context alive.
        let registry = registry();
        let Some(peer) = registry.iter().find(|open| open.info == *peer) else {
            return Err(Error::invalid("peer", "is not an open CUDA backend of this process"));
        };
        if peer.handle == self.handle {
            return Ok(true);
        } else if peer.device == self.device {
            let reason = "is another context on the same device; ranks on one card must share one";
            return Err(Error::invalid("peer", reason));
        }
        // SAFETY: both devices and both contexts exist, and the output is valid.
        unsafe {
            if call!(cuDeviceCanAccessPeer(self.device, peer.device) => 0)? == 0 {
                return Ok(false);
            }
            match call!(cuCtxEnablePeerAccess(peer.handle as CUcontext, 0)) {
                Err(error) if is(&error, CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => {
                    Ok(true)
                }
                enabled => enabled.map(|()| true),
            }
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if moeity_gpu::claim_drivers().is_err() {
            return;
        }
        registry().retain(|open| open.id != self.id);
        if self.is_retained {
            // SAFETY: this gives back the one reference that `primary` took.
            let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
        }
    }
}

fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
