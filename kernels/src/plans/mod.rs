//! Launch plans: from a validated call to grids and arguments.

mod exchange;
mod low_latency;
mod meeting;
mod multiply;
mod route;
mod rows;
mod sort;
mod tiles;
mod timeline;

use std::sync::atomic::{AtomicU64, Ordering};

use moeity_core::ops::timeline::MarkCall;
use moeity_core::ops::{KernelSet, Operations, RawStream, Runtime};
use moeity_core::{Backend, Result};

use crate::twin::Twin;
use crate::{Device, Family, Kernel, Launch, Target};

/// The backend that runs every operation on `device`.
pub fn backend(device: impl Device) -> Backend {
    Backend::new(Launcher {
        target: device.target(),
        lanes: device.target().lanes() as usize,
        processors: device.info().processors.max(1),
        launches: AtomicU64::new(0),
        device: Box::new(device),
    })
}

/// Every operation, as launches on a device.
struct Launcher {
    device: Box<dyn Device>,
    target: Target,
    lanes: usize,
    processors: usize,
    launches: AtomicU64,
}

#[derive(Clone, Copy, Debug)]
struct Grid {
    blocks: usize,
    threads: usize,
    shared_bytes: usize,
}

/// Room for any kernel's argument.
#[repr(align(8))]
struct ArgumentBytes([u8; 1280]);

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

    fn prepare(&self, set: KernelSet<'_>) -> Result<()> {
        use Family::*;
        let first = |families: &[Family]| families.iter().map(|it| it.kernel()).collect();
        let kernels: Vec<_> = match set {
            KernelSet::Tokens { logits, experts } => {
                let chosen = logits.map(route::kernel_for).into_iter();
                let chosen = chosen.chain([self.sort_kernel(experts)]).collect();
                [chosen, first(&[Count, Permute, Quantize, Combine])].concat()
            }
            KernelSet::Projection => first(&[Multiply]),
            KernelSet::TiledProjection => tiles::Method::Floats.kernels_on(self.target),
            KernelSet::GatedMlp(shape) => self.mlp_kernels(shape)?,
            KernelSet::Exchange => {
                first(&[FindRanks, Handshake, Send, Receive, SendBack, CombineReturns])
            }
            KernelSet::LowLatency => first(&[Handshake, Post, Collect, Answer, CombineReturns]),
            KernelSet::Timeline => first(&[Mark]),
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
