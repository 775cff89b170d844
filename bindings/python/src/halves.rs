//! Dispatch and combine as separate calls, each with a send half and a receive half.

use std::sync::Arc;

use moeity::{CombineInto, Dispatch, Error, Shared, Status, Step, Stream, View, ViewMut};
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;

use crate::call::{Call, Object, With, shared_rows};
use crate::device::{Device, arrays};
use crate::dlpack::span_of;
use crate::error::{Result, invalid, wrong_type};
use crate::exchange::{Exchange, Held, State};
use crate::exposed::Exporter;
use crate::handle::{Handle, Ticket};
use crate::plan::Replicas;
use crate::record::Record;
use crate::step::{Open, Stage, advance};

/// The arguments of a dispatch.
pub struct Tokens<'a, 'py> {
    pub hidden: Object<'py>,
    pub ids: Object<'py>,
    pub weights: Object<'py>,
    pub scales: Option<Object<'py>>,
    pub replicas: Option<&'a Replicas>,
    pub layer: usize,
    pub record: Option<Py<Record>>,
}

/// The arguments of a combine's receive half.
pub struct Sum<'py> {
    pub shared: Option<Object<'py>>,
    pub shared_gate: Option<Object<'py>>,
    pub identity_input: Option<Object<'py>>,
    pub out: Option<Object<'py>>,
}

pub fn send<'py>(this: &Bound<'py, Exchange>, tokens: Tokens<'_, 'py>) -> Result<Handle> {
    let Tokens { hidden, ids, weights, scales, replicas, layer, record } = tokens;
    let (py, payload) = (this.py(), this.get().payload);
    let (call, mut state) = (payload.call(&hidden)?, this.get().idle()?);
    call.admit("exchange", this.get().device)?;
    if let Some(element) = payload.beyond_numpy
        && !arrays(py)?.call_method1("is_tensor", (&hidden,))?.is_truthy()?
    {
        let reason = format!("must be a PyTorch tensor, since the batch has {}", element.name);
        return Err(wrong_type("hidden", reason));
    }
    let State { holder, status: lasting, exposed, open } = &mut *state;
    let exchange = holder.exchange();
    let status = (call.device == Device::HOST).then(|| Status::new(&call.stream)).transpose()?;
    let recorder = record.as_ref().map(|it| it.get().lend(py)).transpose()?;
    let tables = replicas.map(Replicas::lend).transpose()?;
    let dispatch =
        Dispatch::new(call.first(), call.input("ids", &ids)?, call.input("weights", &weights)?)
            .status(status.as_ref().unwrap_or(lasting))
            .with(payload.scales(&call, &scales)?, Dispatch::scales)
            .with(tables.as_ref(), |dispatch, all| dispatch.replicas(all, layer))
            .with(recorder.as_ref().map(|lent| lent.record()), Dispatch::record);
    exposed.refuse_in(&call)?;
    call.anchor()?;
    let is_captured = call.stream.is_capturing()?;
    let mut is_sent = false;
    let done = call.run(|stream| {
        exchange.dispatch(stream, dispatch).map_err(with_our_names)?.suspend();
        is_sent = true;
        Ok(())
    });
    drop(recorder);

    // Ctrl-C may have come although the rows have left. Dropping the handle then tells the peers.
    let ticket = Arc::new(Ticket::default());
    *open = is_sent.then(|| Open {
        ticket: ticket.clone(),
        stage: Stage::Sent,
        stream: call.stream.clone(),
        is_captured,
        like: hidden.unbind(),
        dimensions: call.dimensions(exchange.spec().largest_batch().2),
        arrays: call.into_arrays(),
        status,
        record,
        _replicas: replicas.map(Replicas::keep),
        batch: None,
    });
    let handle = Handle { exchange: this.clone().unbind(), ticket };
    done.map(|()| handle)
}

fn with_our_names(mut error: Error) -> Error {
    if let Error::DType { argument, .. } | Error::Shape { argument, .. } = &mut error
        && *argument == "rows"
    {
        *argument = "hidden";
    }
    error
}

/// Begins a call with `handle`, which must come after one of `stages`.
fn take_up<'a, 'py>(
    this: &'a Bound<'py, Exchange>,
    handle: &Handle,
    stages: &[Stage],
) -> Result<(Call<'py>, Held<'a>)> {
    handle.check(this)?;
    let state = this.get().state()?;
    let open = opened(&state);
    open.stage.require(stages)?;
    Ok((Call::continuing("handle", open.like.bind(this.py()), this.get().device)?, state))
}

fn opened(state: &State) -> &Open {
    state.open.as_ref().expect("a step is open until its handle has an ending")
}

/// A refused step has no rounds. That is an error already, unless `synchronize` has raised it.
fn refused() -> Error {
    Error::invalid("handle", "is of a step that was refused, since it needed too many rounds")
}

pub fn rounds_left(this: &Bound<'_, Exchange>, handle: &Handle) -> Result<usize> {
    let (call, mut state) =
        take_up(this, handle, &[Stage::Sent, Stage::Received, Stage::SentBack])?;
    let State { holder, open, .. } = &mut *state;
    advance(open, holder.exchange(), &call, |step, _| {
        let left = step.rounds_left()?;
        if step.is_open() { Ok(left) } else { Err(refused()) }
    })
}

pub fn receive<'py>(this: &Bound<'py, Exchange>, handle: &Handle) -> Result<Object<'py>> {
    let (call, mut state) = take_up(this, handle, &[Stage::Sent, Stage::SentBack])?;
    let State { holder, exposed, open, .. } = &mut *state;
    let by_token = holder.exchange().spec().is_by_token();
    let owner = this.clone().into_any().unbind();
    let mut exporter = Exporter { owner, device: call.device, exposed };
    let fields = advance(open, holder.exchange(), &call, |step, stage| {
        let Some(mut round) = step.next_round()? else {
            return Err(match stage {
                Stage::Sent => refused(),
                _ => Error::invalid("handle", "has no rounds left; call combine_receive"),
            });
        };
        *stage = Stage::Received;
        Ok(match by_token {
            true => exporter.by_token(round.tokens()?),
            false => exporter.by_expert(round.batch()?),
        })
    })??;
    let batch = arrays(this.py())?.call_method1("adopt_batch", (&call.like, fields))?;
    if let Some(open) = open {
        open.batch = Some(PyWeakrefReference::new(&batch)?.unbind());
    }
    Ok(batch)
}

/// The rows that `outputs` stands for, which is an array or the latest batch.
fn outputs_in<'c, 'py>(
    call: &'c Call<'py>,
    open: &Open,
    outputs: &Object<'py>,
) -> Result<View<'c>> {
    let py = outputs.py();
    if !outputs.is_instance(&arrays(py)?.getattr("Batch")?)? {
        return call.input("outputs", outputs);
    }
    match open.batch.as_ref().and_then(|latest| latest.bind(py).upgrade()) {
        Some(latest) if latest.is(outputs) => call.input("outputs", &outputs.getattr("output")?),
        _ => Err(invalid("outputs", "is a batch of another exchange, step or round than `handle`")),
    }
}

/// Copies the experts' outputs to where the exchange reads them, unless they are there.
fn place(stream: &Stream, rows: View<'_>, target: ViewMut<'_>) -> moeity::Result<()> {
    let (argument, ours) = ("outputs", target.as_view());
    let (found, expected) = ([rows.rows(), rows.cols()], [ours.rows(), ours.cols()]);
    let (from, to) = (span_of(rows), span_of(ours));
    if rows.dtype() != ours.dtype() {
        Err(Error::DType { argument, found: rows.dtype(), expected: ours.dtype().to_string() })
    } else if found != expected {
        Err(Error::Shape { argument, found, expected: format!("{expected:?}, as in the batch") })
    } else if from == to {
        Ok(())
    } else if from.end - from.start != to.end - to.start {
        Err(Error::invalid(argument, "has gaps between its rows; it must be contiguous"))
    } else if from.start < to.end && to.start < from.end {
        Err(Error::invalid(argument, "overlaps a part of `batch.output`"))
    } else {
        stream.copy(rows, target)
    }
}

fn return_round(
    step: &mut Step<'_>,
    stage: &mut Stage,
    stream: &Stream,
    by_token: bool,
    rows: View<'_>,
) -> moeity::Result<()> {
    let mut round = step.current_round().expect("its batch has been received");
    match by_token {
        true => place(stream, rows, round.tokens()?.output()),
        false => place(stream, rows, round.batch()?.output()),
    }?;
    round.send_back()?;
    *stage = Stage::SentBack;
    Ok(())
}

pub fn send_back<'py>(
    this: &Bound<'py, Exchange>,
    handle: &Handle,
    outputs: Object<'py>,
) -> Result<()> {
    let (call, mut state) = take_up(this, handle, &[Stage::Received])?;
    let (rows, stream) = (outputs_in(&call, opened(&state), &outputs)?, &call.stream);
    let State { holder, open, .. } = &mut *state;
    let by_token = holder.exchange().spec().is_by_token();
    advance(open, holder.exchange(), &call, |step, stage| {
        return_round(step, stage, stream, by_token, rows)
    })
}

/// The receive half of a combine, after its send half if there are `outputs`.
pub fn sum<'py>(
    this: &Bound<'py, Exchange>,
    handle: &Handle,
    outputs: Option<Object<'py>>,
    Sum { shared, shared_gate, identity_input, out }: Sum<'py>,
) -> Result<Object<'py>> {
    let follows = if outputs.is_some() { Stage::Received } else { Stage::SentBack };
    let (call, mut state) = take_up(this, handle, &[follows])?;
    let (spec, stream) = (*state.holder.exchange().spec(), &call.stream);
    let shared = shared_rows(&call, &shared, &shared_gate)?;
    let identity = call.optional("identity_input", &identity_input)?;
    let (out, mut view) =
        call.output("out", out, spec.largest_batch().0, &opened(&state).dimensions)?;
    state.exposed.refuse_in(&call)?;
    // Engines sum into the tokens' own memory, which only identity experts still read.
    let reads_tokens = spec.model().identity_experts > 0 && identity.is_none();
    for (argument, array) in &opened(&state).arrays {
        if reads_tokens || *argument != "hidden" {
            call.keep_outputs_from(array.span(), || format!("`{argument}`"))?;
        }
    }
    let rows = outputs.map(|it| outputs_in(&call, opened(&state), &it)).transpose()?;

    let State { holder, open, .. } = &mut *state;
    advance(open, holder.exchange(), &call, |step, stage| {
        // Nothing is sent before all is checked, so the same call can be made again.
        step.check_combine(combine_into(view.reborrow(), shared, identity))?;
        if let left @ 1.. = step.rounds_left()? {
            let due = if rows.is_some() {
                "combine_send and dispatch_receive"
            } else {
                "dispatch_receive and combine_send"
            };
            let reason =
                format!("has rounds_left = {left}; call {due} for each, and then this again");
            return Err(Error::invalid("handle", reason));
        }
        if let Some(rows) = rows {
            return_round(step, stage, stream, spec.is_by_token(), rows)?;
        }
        step.combine_in_place(combine_into(view, shared, identity))?;
        *stage = Stage::Combined;
        Ok(())
    })?;
    Ok(out)
}

fn combine_into<'a>(
    out: ViewMut<'a>,
    shared: Option<Shared<'a>>,
    identity: Option<View<'a>>,
) -> CombineInto<'a> {
    CombineInto::new(out)
        .with(shared, CombineInto::shared)
        .with(identity, CombineInto::identity_input)
}
