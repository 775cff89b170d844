//! The caller's hold on a step.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;

use crate::error::{Result, invalid};
use crate::exchange::Exchange;
use crate::halves;

/// What a handle and its step know of each other. The step cannot hold the handle, which must drop.
#[derive(Default)]
pub struct Ticket {
    pub is_dropped: AtomicBool,
    /// Why the handle is of no more use.
    pub ending: OnceLock<&'static str>,
}

/// A step between its dispatch and its combine, which keeps the arrays that were dispatched.
///
/// Dropping it before every round has been sent back ends the exchange on all ranks.
#[pyclass(frozen, module = "moeity")]
pub struct Handle {
    pub exchange: Py<Exchange>,
    pub ticket: Arc<Ticket>,
}

impl Handle {
    /// Refuses any handle but that of the open step of `exchange`.
    pub fn check(&self, exchange: &Bound<'_, Exchange>) -> Result<()> {
        if !self.exchange.is(exchange) {
            return Err(invalid("handle", "is of another exchange"));
        }
        self.ticket.ending.get().map_or(Ok(()), |ending| Err(invalid("handle", *ending)))
    }
}

#[pymethods]
impl Handle {
    /// The batches that are still to be received, the same on every rank. It may wait for the device.
    #[getter]
    fn rounds_left(&self, py: Python<'_>) -> Result<usize> {
        match self.ticket.ending.get() {
            Some(_) => Ok(0),
            None => halves::rounds_left(self.exchange.bind(py), self),
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.ticket.ending.get().is_none() {
            self.ticket.is_dropped.store(true, Ordering::Relaxed);
            // Whoever lets go of the state next ends the step.
            drop(self.exchange.get().state());
        }
    }
}
