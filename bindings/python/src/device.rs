//! Devices as DLPack names them, and each one's backend.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use moeity::backend::{Cpu, cuda, rocm};
use moeity::{Backend, Stream};
use moeity_core::fork::PerProcess;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::{Result, invalid};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_PINNED: i32 = 3;
const ROCM: i32 = 10;
const ROCM_PINNED: i32 = 11;

/// A `DLDevice`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Device {
    pub kind: i32,
    pub ordinal: i32,
}

/// A forked child starts threads of its own, and is refused a GPU that its parent has used.
static BACKENDS: PerProcess<Vec<(Device, Backend)>> = PerProcess::new();
/// From `set_num_threads`, or 0. A child inherits it.
static THREADS: AtomicUsize = AtomicUsize::new(0);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The Python half of handling arrays.
pub fn arrays(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(MODULE.get_or_try_init(py, || py.import("moeity._arrays").map(Bound::unbind))?.bind(py))
}

/// Sets the CPU threads, the caller's included, of everything made from now on.
#[pyfunction]
pub fn set_num_threads(threads: usize) -> Result<()> {
    let (backend, mut all) = (Cpu::new().threads(threads).backend()?, BACKENDS.lock());
    all.retain(|(device, _)| *device != Device::HOST);
    all.push((Device::HOST, backend));
    THREADS.store(threads, Ordering::Relaxed);
    Ok(())
}

impl Device {
    pub const HOST: Self = Self { kind: CPU, ordinal: 0 };

    pub fn new(argument: &'static str, (kind, ordinal): (i32, i32)) -> Result<Self> {
        match kind {
            CPU | CUDA_PINNED | ROCM_PINNED => Ok(Self::HOST),
            CUDA | ROCM if ordinal >= 0 => Ok(Self { kind, ordinal }),
            _ => Err(invalid(
                argument,
                format!("is on DLPack device type {kind}, not a CPU, CUDA or ROCm"),
            )),
        }
    }

    /// From what PyTorch takes for a device; by default the CPU.
    pub fn named(device: Option<&Bound<'_, PyAny>>) -> Result<Self> {
        let Some(device) = device else { return Ok(Self::HOST) };
        Self::new(
            "device",
            arrays(device.py())?.call_method1("device_named", (device,))?.extract()?,
        )
    }

    pub fn backend(self) -> moeity::Result<Backend> {
        let mut all = BACKENDS.lock();
        if let Some((_, backend)) = all.iter().find(|(device, _)| *device == self) {
            return Ok(backend.clone());
        }
        let backend = match self.kind {
            CUDA => cuda(self.ordinal as usize),
            ROCM => rocm(self.ordinal as usize),
            _ => match THREADS.load(Ordering::Relaxed) {
                0 => Cpu::new().backend(),
                threads => Cpu::new().threads(threads).backend(),
            },
        }?;
        all.push((self, backend.clone()));
        Ok(backend)
    }

    /// On a GPU, PyTorch's current stream.
    pub fn stream(self, py: Python<'_>) -> Result<Stream> {
        let backend = self.backend()?;
        if self == Self::HOST {
            return Ok(backend.stream()?);
        }
        let handle = arrays(py)?.call_method1("current_stream", (self.ordinal,))?.extract()?;
        // SAFETY: PyTorch never destroys its streams, and works in the primary context as we do.
        // Ordering work on several streams is its user's task, as with any tensor.
        Ok(unsafe { backend.borrow_stream(handle) })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            CUDA => write!(f, "cuda:{}", self.ordinal),
            ROCM => write!(f, "rocm:{}", self.ordinal),
            _ => f.write_str("cpu"),
        }
    }
}
