//! Setting up an exchange.

use std::sync::Arc;

use moeity::Status;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::ahead::{Demand, announce};
use crate::call::Object;
use crate::device::Device;
use crate::error::{Result, invalid};
use crate::exchange::Exchange;
use crate::exchange_spec::ExchangeSpec;
use crate::exclusive::Exclusive;
use crate::payload::Payload;
use crate::wait::interruptible;

/// One rank of an exchange over peer memory, before it knows the others.
#[pyclass(frozen, module = "moeity")]
pub struct Endpoint {
    unconnected: Exclusive<Option<(moeity::Endpoint, Beforehand)>>,
    /// What the other ranks need of this one.
    #[pyo3(get)]
    address: Py<PyBytes>,
}

#[pymethods]
impl Endpoint {
    #[new]
    #[pyo3(signature = (spec, rank, device = None))]
    fn new(
        py: Python<'_>,
        spec: &ExchangeSpec,
        rank: usize,
        device: Option<Object<'_>>,
    ) -> Result<Self> {
        let device = Device::named(device.as_ref())?;
        let (stream, beforehand) = (device.stream(py)?, Beforehand::new(py, device, spec)?);
        let endpoint = interruptible(py, || moeity::Endpoint::new(&stream, &spec.0, rank))?;
        Ok(Self {
            address: PyBytes::new(py, endpoint.address()).unbind(),
            unconnected: Exclusive::new("Endpoint", Some((endpoint, beforehand))),
        })
    }

    /// Refuses GPUs whose links lose rows or flags. All ranks call this together.
    #[staticmethod]
    fn _try_links(
        py: Python<'_>,
        spec: &ExchangeSpec,
        rank: usize,
        device: Option<Object<'_>>,
        all_gather: Py<PyAny>,
    ) -> Result<()> {
        let stream = Device::named(device.as_ref())?.stream(py)?;
        let gather = |ours: &[u8]| -> Result<Vec<Vec<u8>>> {
            Ok(Python::attach(|py| all_gather.bind(py).call1((ours,))?.extract())?)
        };
        interruptible(py, || Ok(moeity::Exchange::try_links(&stream, &spec.0, rank, gather)))?
    }

    /// Joins the ranks whose addresses these are, in rank order.
    fn connect(&self, py: Python<'_>, addresses: Vec<Vec<u8>>) -> Result<Exchange> {
        let unconnected = self.unconnected.take()?.take();
        let (endpoint, beforehand) =
            unconnected.ok_or_else(|| invalid("endpoint", "is connected already"))?;
        Ok(Exchange::new(interruptible(py, || endpoint.connect(&addresses))?, beforehand))
    }
}

/// What is allocated for an exchange before any peer can be waiting for it.
pub struct Beforehand {
    pub status: Status,
    pub demand: Arc<Demand>,
    pub payload: Payload,
}

impl Beforehand {
    pub fn new(py: Python<'_>, device: Device, spec: &ExchangeSpec) -> Result<Self> {
        let (stream, demand) = (device.stream(py)?, announce(py, device, &spec.0)?);
        Ok(Self { status: interruptible(py, || Status::new(&stream))?, demand, payload: spec.2 })
    }
}
