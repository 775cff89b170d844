//! Dispatch and combine between ranks.

use std::mem::ManuallyDrop;
use std::sync::{Arc, MutexGuard};

use moeity::collective::{NcclId, nccl};
use moeity::{CombineInto, Dispatch, Experts, Status, Stream};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::ahead::{Demand, announce};
use crate::batch::{Chosen, Exposed, begin_reading, bundled};
use crate::call::{Call, Object, With, shared_rows, with_status};
use crate::device::Device;
use crate::error::{Result, invalid};
use crate::exchange_spec::ExchangeSpec;
use crate::exclusive::Exclusive;
use crate::plan::Replicas;
use crate::record::Record;
use crate::wait::{abandonable, drop_interruptibly, interruptible};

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
struct Beforehand {
    status: Status,
    demand: Arc<Demand>,
}

impl Beforehand {
    fn new(py: Python<'_>, device: Device, spec: &ExchangeSpec) -> Result<Self> {
        let (stream, demand) = (device.stream(py)?, announce(py, device, &spec.0)?);
        Ok(Self { status: interruptible(py, || Status::new(&stream))?, demand })
    }
}

/// Starts an NCCL or RCCL group. One rank calls this, and hands the bytes to all.
#[pyfunction]
pub fn nccl_id(device: Object<'_>) -> Result<Vec<u8>> {
    Ok(NcclId::new(&Device::named(Some(&device))?.backend()?)?.0.into())
}

/// One rank's end of an all-to-all.
#[pyclass(frozen, module = "moeity")]
pub struct Exchange {
    state: ManuallyDrop<Exclusive<State>>,
    _demand: Arc<Demand>,
    pub device: Device,
    /// This rank.
    #[pyo3(get)]
    rank: usize,
}

pub struct State {
    pub holder: Holder,
    pub status: Status,
    pub exposed: Exposed,
}

/// An exchange moves into a layer when the first `Layer` is made over it.
pub struct Holder {
    alone: Option<moeity::Exchange>,
    layer: Option<moeity::Layer>,
}

impl Holder {
    pub fn exchange(&mut self) -> &mut moeity::Exchange {
        let held = self.alone.as_mut().or(self.layer.as_mut().and_then(moeity::Layer::exchange));
        held.expect("it is alone until a layer has it")
    }

    /// If no layer can be made, the exchange stays: a function may have kept arrays of its memory.
    pub fn layer(&mut self, stream: &Stream) -> moeity::Result<&mut moeity::Layer> {
        match &mut self.layer {
            Some(layer) => Ok(layer),
            none => Ok(none.insert(moeity::Layer::take_exchange(stream, &mut self.alone)?)),
        }
    }
}

impl Exchange {
    fn new(exchange: moeity::Exchange, Beforehand { status, demand }: Beforehand) -> Self {
        let (rank, holder) = (exchange.rank(), Holder { alone: Some(exchange), layer: None });
        let state =
            Exclusive::new("Exchange", State { holder, status, exposed: Exposed::default() });
        Self { state: ManuallyDrop::new(state), device: demand.device, _demand: demand, rank }
    }

    pub fn state(&self) -> PyResult<MutexGuard<'_, State>> {
        self.state.take()
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        drop_interruptibly(unsafe { ManuallyDrop::take(&mut self.state) });
    }
}

fn step(
    exchange: &mut moeity::Exchange,
    stream: &Stream,
    dispatch: Dispatch<'_>,
    experts: &mut Chosen<'_>,
    into: CombineInto<'_>,
) -> moeity::Result<()> {
    let by_token = exchange.spec().is_by_token();
    let mut step = exchange.dispatch(stream, dispatch)?;
    while let Some(mut round) = step.next_round()? {
        if by_token {
            experts.run_tokens(round.tokens()?)
        } else {
            experts.run(stream, round.batch()?)
        }?;
        round.send_back()?;
    }
    step.combine(into).map(drop)
}

#[pymethods]
impl Exchange {
    /// Joins the NCCL or RCCL group `id`. All ranks call this together.
    #[staticmethod]
    fn over_nccl(
        py: Python<'_>,
        spec: &ExchangeSpec,
        rank: usize,
        id: &[u8],
        device: Object<'_>,
    ) -> Result<Self> {
        let id = NcclId(id.try_into().map_err(|_| invalid("id", "is not from nccl_id"))?);
        let device = Device::named(Some(&device))?;
        let (stream, beforehand) = (device.stream(py)?, Beforehand::new(py, device, spec)?);
        let spec = spec.0;
        let join = move || {
            moeity::Exchange::over(
                &stream,
                &spec,
                &nccl(stream.backend(), &id, rank, spec.ranks())?,
            )
        };
        Ok(Self::new(abandonable(py, join)?, beforehand))
    }

    /// Sends tokens to their experts, runs `experts` on what arrives, and sums what comes back.
    #[pyo3(signature = (
        hidden, ids, weights, experts, *, shared = None, shared_gate = None, replicas = None, layer = 0,
        record = None, out = None
    ))]
    fn forward<'py>(
        this: &Bound<'py, Self>,
        hidden: Object<'py>,
        ids: Object<'py>,
        weights: Object<'py>,
        experts: Object<'py>,
        shared: Option<Object<'py>>,
        shared_gate: Option<Object<'py>>,
        replicas: Option<&Replicas>,
        layer: usize,
        record: Option<&Record>,
        out: Option<Object<'py>>,
    ) -> Result<Object<'py>> {
        let (call, mut ours) = (Call::new("hidden", &hidden)?, this.get().state()?);
        call.admit("exchange", this.get().device)?;
        let (rows, recorder) = (call.first(), record.map(|it| it.lend(this.py())).transpose()?);
        let replicas = replicas.map(Replicas::lend).transpose()?;
        let dispatch =
            Dispatch::new(rows, call.input("ids", &ids)?, call.input("weights", &weights)?)
                .with(replicas.as_ref(), |dispatch, all| dispatch.replicas(all, layer))
                .with(recorder.as_ref().map(|lent| lent.record()), Dispatch::record);
        let State { holder, status, exposed } = &mut *ours;
        let exchange = holder.exchange();
        let (dtype, _, width) = exchange.spec().largest_batch();
        let shared = shared_rows(&call, &shared, &shared_gate)?;
        let (out, view) = call.output("out", out, dtype, &call.dimensions(width))?;
        let into = CombineInto::new(view).with(shared, CombineInto::shared);
        let _reading = begin_reading(&experts)?;
        let mut mlp = bundled(&call, "experts", &experts, exchange.spec().size()?.batch_rows)?;
        let mut chosen = Chosen::new(&call, &experts, mlp.as_deref_mut(), this.as_any(), exposed)?;
        let done = call.run(|stream| {
            with_status(stream, status, |status| {
                step(exchange, stream, dispatch.status(status), &mut chosen, into)
            })
        });
        chosen.conclude(&call, done).map(|()| out)
    }

    /// Waits for the stream, and raises what the device has seen: a lost rank, too many rounds, a bad id.
    pub fn synchronize(&self, py: Python<'_>) -> Result<()> {
        let stream = self.device.stream(py)?;
        let State { holder, status, .. } = &mut *self.state()?;
        interruptible(py, || holder.exchange().synchronize(&stream).and_then(|()| status.check()))
    }

    /// Ends the exchange, so that the other ranks fail at once.
    fn abandon(&self, py: Python<'_>) -> Result<()> {
        let stream = self.device.stream(py)?;
        let State { holder, .. } = &mut *self.state()?;
        interruptible(py, || holder.exchange().abandon(&stream))
    }

    /// The rounds of the latest step.
    #[getter]
    fn rounds(&self) -> Result<usize> {
        Ok(self.state()?.holder.exchange().rounds())
    }

    /// The capacity at which every step so far would have taken one round.
    #[getter]
    fn high_water(&self) -> Result<usize> {
        Ok(self.state()?.holder.exchange().high_water())
    }
}
