//! Dispatch and combine between ranks.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, MutexGuard};

use moeity::collective::{NcclId, nccl};
use moeity::{CombineInto, Dispatch, Experts, Status, Stream};
use pyo3::prelude::*;

use crate::ahead::Demand;
use crate::batch::{Chosen, begin_reading, bundled};
use crate::call::{Object, With, shared_rows, with_status};
use crate::device::Device;
use crate::endpoint::Beforehand;
use crate::error::{Result, invalid};
use crate::exchange_spec::ExchangeSpec;
use crate::exclusive::Exclusive;
use crate::exposed::Exposed;
use crate::halves::{self, Sum, Tokens};
use crate::handle::Handle;
use crate::payload::Payload;
use crate::plan::Replicas;
use crate::record::Record;
use crate::step::Open;
use crate::wait::{abandonable, drop_interruptibly, interruptible};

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
    pub payload: Payload,
    /// This rank.
    #[pyo3(get)]
    rank: usize,
}

pub struct State {
    pub holder: Holder,
    pub status: Status,
    pub exposed: Exposed,
    /// The step of a handle, until it is combined.
    pub open: Option<Open>,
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

/// The state, for the length of a call.
pub struct Held<'a>(MutexGuard<'a, State>);

impl Deref for Held<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

impl DerefMut for Held<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.0
    }
}

impl Drop for Held<'_> {
    /// A handle that is dropped during another call cannot end its step, so that call does.
    fn drop(&mut self) {
        if let Some(open) = self.0.open.take_if(|open| open.is_orphaned()) {
            open.leave(self.0.holder.exchange());
        }
    }
}

impl Exchange {
    pub fn new(exchange: moeity::Exchange, beforehand: Beforehand) -> Self {
        let Beforehand { status, demand, payload } = beforehand;
        let (rank, holder) = (exchange.rank(), Holder { alone: Some(exchange), layer: None });
        let state = State { holder, status, exposed: Exposed::carrying(payload), open: None };
        let state = ManuallyDrop::new(Exclusive::new("Exchange", state));
        Self { state, device: demand.device, _demand: demand, payload, rank }
    }

    pub fn state(&self) -> PyResult<Held<'_>> {
        self.state.take().map(Held)
    }

    /// The state, for a call that would end the exchange if it came in the middle of a step.
    pub fn idle(&self) -> Result<Held<'_>> {
        let state = self.state()?;
        if state.open.is_some() {
            let reason = "has a step that has not been combined; each micro-batch in flight needs its own exchange";
            return Err(invalid("exchange", reason));
        }
        Ok(state)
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
        record = None, out = None, scales = None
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
        scales: Option<Object<'py>>,
    ) -> Result<Object<'py>> {
        let (call, mut ours) = (this.get().payload.call(&hidden)?, this.get().idle()?);
        call.admit("exchange", this.get().device)?;
        let (rows, recorder) = (call.first(), record.map(|it| it.lend(this.py())).transpose()?);
        let replicas = replicas.map(Replicas::lend).transpose()?;
        let dispatch =
            Dispatch::new(rows, call.input("ids", &ids)?, call.input("weights", &weights)?)
                .with(this.get().payload.scales(&call, &scales)?, Dispatch::scales)
                .with(replicas.as_ref(), |dispatch, all| dispatch.replicas(all, layer))
                .with(recorder.as_ref().map(|lent| lent.record()), Dispatch::record);
        let State { holder, status, exposed, .. } = &mut *ours;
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

    /// Sends tokens to their experts, and returns the batch that arrives and a handle for `combine`.
    #[pyo3(signature = (hidden, ids, weights, *, scales = None, replicas = None, layer = 0, record = None))]
    fn dispatch<'py>(
        this: &Bound<'py, Self>,
        hidden: Object<'py>,
        ids: Object<'py>,
        weights: Object<'py>,
        scales: Option<Object<'py>>,
        replicas: Option<&Replicas>,
        layer: usize,
        record: Option<Py<Record>>,
    ) -> Result<(Object<'py>, Handle)> {
        let handle =
            Self::dispatch_send(this, hidden, ids, weights, scales, replicas, layer, record)?;
        Ok((halves::receive(this, &handle)?, handle))
    }

    /// The send half of `dispatch`. Its arrays must stay unchanged until the step is combined.
    #[pyo3(signature = (hidden, ids, weights, *, scales = None, replicas = None, layer = 0, record = None))]
    fn dispatch_send<'py>(
        this: &Bound<'py, Self>,
        hidden: Object<'py>,
        ids: Object<'py>,
        weights: Object<'py>,
        scales: Option<Object<'py>>,
        replicas: Option<&Replicas>,
        layer: usize,
        record: Option<Py<Record>>,
    ) -> Result<Handle> {
        halves::send(this, Tokens { hidden, ids, weights, scales, replicas, layer, record })
    }

    /// The receive half of `dispatch`. After `combine_send`, it gives the batch of the next round.
    fn dispatch_receive<'py>(this: &Bound<'py, Self>, handle: &Handle) -> Result<Object<'py>> {
        halves::receive(this, handle)
    }

    /// Sends the experts' outputs back, and sums those of this rank's tokens.
    ///
    /// `outputs` is the batch, whose `output` has been written, or an array to be copied there.
    #[pyo3(signature = (outputs, handle, *, shared = None, shared_gate = None, identity_input = None, out = None))]
    fn combine<'py>(
        this: &Bound<'py, Self>,
        outputs: Object<'py>,
        handle: &Handle,
        shared: Option<Object<'py>>,
        shared_gate: Option<Object<'py>>,
        identity_input: Option<Object<'py>>,
        out: Option<Object<'py>>,
    ) -> Result<Object<'py>> {
        halves::sum(this, handle, Some(outputs), Sum { shared, shared_gate, identity_input, out })
    }

    /// The send half of `combine`, once for each round.
    fn combine_send<'py>(
        this: &Bound<'py, Self>,
        outputs: Object<'py>,
        handle: &Handle,
    ) -> Result<()> {
        halves::send_back(this, handle, outputs)
    }

    /// The receive half of `combine`, after the last round.
    #[pyo3(signature = (handle, *, shared = None, shared_gate = None, identity_input = None, out = None))]
    fn combine_receive<'py>(
        this: &Bound<'py, Self>,
        handle: &Handle,
        shared: Option<Object<'py>>,
        shared_gate: Option<Object<'py>>,
        identity_input: Option<Object<'py>>,
        out: Option<Object<'py>>,
    ) -> Result<Object<'py>> {
        halves::sum(this, handle, None, Sum { shared, shared_gate, identity_input, out })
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
        let State { holder, open, .. } = &mut *self.state()?;
        if let Some(open) = open.take() {
            open.abandon(holder.exchange());
        }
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
