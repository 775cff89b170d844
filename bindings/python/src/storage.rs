//! Where PyTorch has a tensor's memory now.
//!
//! A capsule keeps a tensor, but not its memory: `share_memory_` and `resize_` move that, and free
//! the old. Holding the storage keeps it through `set_`; the rest can only be noticed.

use std::ops::Range;

use pyo3::intern;
use pyo3::prelude::*;

use crate::error::{Result, invalid};

/// An `UntypedStorage`, and where it was when it was last read.
pub struct Storage {
    object: Py<PyAny>,
    address: u64,
    bytes: u64,
}

fn address_of(storage: &Bound<'_, PyAny>) -> PyResult<u64> {
    storage.call_method0(intern!(storage.py(), "data_ptr"))?.extract()
}

fn bytes_of(storage: &Bound<'_, PyAny>) -> PyResult<u64> {
    storage.call_method0(intern!(storage.py(), "nbytes"))?.extract()
}

impl Storage {
    pub fn new(object: Bound<'_, PyAny>) -> PyResult<Self> {
        let (address, bytes) = (address_of(&object)?, bytes_of(&object)?);
        Ok(Self { object: object.unbind(), address, bytes })
    }

    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self { object: self.object.clone_ref(py), ..*self }
    }

    pub fn object<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.object.bind(py)
    }

    /// Equal for tensors of one storage.
    pub fn identity(&self) -> usize {
        self.object.as_ptr().addr()
    }

    pub fn has_moved(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(address_of(self.object.bind(py))? != self.address)
    }

    /// Memory that was freed may come back at its old address, and smaller.
    pub fn has_changed(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.has_moved(py)? || bytes_of(self.object.bind(py))? != self.bytes)
    }

    /// Refuses an array whose `span` is not within the storage.
    pub fn check(&self, argument: &'static str, span: Range<u64>) -> Result<()> {
        if span.is_empty() || (self.address <= span.start && span.end <= self.address + self.bytes)
        {
            return Ok(());
        }
        Err(invalid(argument, "has lost its memory: its storage was freed, shrunk or moved"))
    }

    /// The storage as it is now, and where `span` lies in that.
    pub fn follow(&self, py: Python<'_>, span: Range<u64>) -> PyResult<(Self, Range<u64>)> {
        let now = Self::new(self.object.bind(py).clone())?;
        let shift = |address: u64| address.wrapping_sub(self.address).wrapping_add(now.address);
        let span = shift(span.start)..shift(span.end);
        Ok((now, span))
    }
}
