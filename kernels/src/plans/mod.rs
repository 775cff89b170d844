//! Launch plans: from a validated call to grids and arguments.

mod exchange;
mod multiply;
mod route;
mod rows;
mod sort;
mod timeline;

use std::sync::atomic::{AtomicU64, Ordering};

use moeity_core::ops::timeline::MarkCall;
use moeity_core::ops::{KernelSet, Operations, RawStream, Runtime};
use moeity_core::{Backend, Result};

use crate::twin::Twin;
use crate::{Device, Kernel, Launch};

/// The backend that runs every operation on `device`.
pub fn backend(device: impl Device) -> Backend {
    Backend::new(Launcher {
        lanes: device.lanes() as usize,
        processors: device.info().processors.max(1),
        launches: AtomicU64::new(0),
        device: Box::new(device),
    })
}

struct Launcher {
    device: Box<dyn Device>,
    lanes: usize,
    processors: usize,
    launches: AtomicU64,
}

#[derive(Clone, Copy)]
struct Grid {
    blocks: usize,
    threads: usize,
    shared_bytes: usize,
}

/// Room for any kernel's argument.
#[repr(align(8))]
struct ArgumentBytes([u8; 1024]);

impl Launcher {
    /// # Safety
    ///
    /// As for [`Device::launch`].
    unsafe fn launch<A: Twin>(
        &self,
        stream: RawStream,
        kernel: Kernel,
        grid: Grid,
        argument: &A,
    ) -> Result<()> {
        const { assert!(size_of::<A>() <= size_of::<ArgumentBytes>()) };
        let mut bytes = ArgumentBytes([0; _]);
        argument.store(&mut bytes.0);
        let launch = Launch {
            kernel,
            blocks: grid.blocks as u32,
            threads: grid.threads as u32,
            shared_bytes: grid.shared_bytes as u32,
            argument: &bytes.0[..size_of::<A>()],
        };
        self.launches.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.device.launch(stream, &launch) }
    }
}

impl Operations for Launcher {
    fn runtime(&self) -> &dyn Runtime {
        &*self.device
    }

    fn prepare(&self, set: KernelSet) -> Result<()> {
        use Kernel::*;
        let kernels = match set {
            KernelSet::Tokens { logits } => {
                let router = logits.map(route::kernel_for);
                router.into_iter().chain([Count, Sort, Permute, Quantize, Combine]).collect()
            }
            KernelSet::Projection => vec![Project],
            KernelSet::GatedMlp => vec![GateAndUp, Down],
            KernelSet::Exchange => vec![FindRanks, Handshake, Send, Receive, SendBack],
            KernelSet::Timeline => vec![Mark],
        };
        self.device.load(&kernels)
    }

    fn launches(&self) -> Option<u64> {
        Some(self.launches.load(Ordering::Relaxed))
    }

    unsafe fn mark(&self, stream: RawStream, call: &MarkCall) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_mark(stream, call) }
    }
}
