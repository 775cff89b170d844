use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::ops::{Operations, RawStream, Runtime};
use crate::{Result, Stream};

/// One device and the operations on it. Clones are cheap, and are the same backend.
#[derive(Clone)]
pub struct Backend {
    pub(crate) ops: Arc<dyn Operations>,
    pub(crate) id: u64,
}

/// What a backend runs on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// `reference`, `cpu`, `sim32`, `sim64`, `cuda` or `rocm`.
    pub backend: &'static str,
    /// The device's own name.
    pub name: String,
    /// The instruction set, such as `sm_90`, `gfx942` or `avx2`.
    pub target: String,
    /// Versions of the driver and the compiler, for a bug report.
    pub software: String,
    /// Tells the devices of one backend apart within a process.
    pub ordinal: usize,
    /// Multiprocessors of a GPU, or threads of a CPU backend.
    pub processors: usize,
    /// Whether memory is the host's and every call finishes before it returns.
    pub is_host: bool,
}

impl DeviceInfo {
    /// For backends, which then set the other fields.
    #[doc(hidden)]
    pub fn new(backend: &'static str, name: impl Into<String>, target: impl Into<String>) -> Self {
        Self {
            backend,
            name: name.into(),
            target: target.into(),
            software: String::new(),
            ordinal: 0,
            processors: 1,
            is_host: false,
        }
    }
}

impl Backend {
    /// For backends: puts their operations under the validating layer.
    #[doc(hidden)]
    pub fn new(ops: impl Operations) -> Self {
        Self { ops: Arc::new(ops), id: unique_id() }
    }

    /// What the backend runs on.
    pub fn info(&self) -> &DeviceInfo {
        self.runtime().info()
    }

    /// Creates a stream.
    pub fn stream(&self) -> Result<Stream> {
        Stream::create(self)
    }

    /// Wraps an engine's `CUstream` or `hipStream_t`, which is never destroyed here. It allocates
    /// nothing, so it can be done for each call.
    ///
    /// # Safety
    ///
    /// The handle must be a stream of this backend's device and context, and stay valid while the
    /// result, its clones and the buffers allocated on it live. A borrowed stream accepts every
    /// [`Buffer`](crate::Buffer) of the backend, whichever stream it is tied to: the caller orders
    /// that work with the buffer's other uses, and lets it finish before the buffer is dropped.
    /// While the stream captures, the contract of [`Stream::capture`] holds too.
    ///
    /// Cloning is safe, so any code that is lent the stream can keep it: an [`Experts`](crate::Experts),
    /// or whatever is made on it, such as a [`GatedMlp`](crate::GatedMlp). The caller answers for those
    /// clones too. Lend it to code that you do not know only if the handle is never destroyed, and
    /// only if you would trust that code with the rules above.
    pub unsafe fn borrow_stream(&self, handle: u64) -> Stream {
        Stream::borrowed(self, RawStream(handle))
    }

    /// The device's launches so far; `None` on a backend that runs no kernels.
    pub fn launches(&self) -> Option<u64> {
        self.ops.launches()
    }

    /// For transports.
    #[doc(hidden)]
    pub fn runtime(&self) -> &dyn Runtime {
        self.ops.runtime()
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().fmt(f)
    }
}

pub(crate) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
