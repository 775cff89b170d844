//! A whole MoE block in one call.

use moeity::{DType, Forward, Projection, Shape, Status, View};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::batch::{Chosen, begin_reading, bundled};
use crate::call::{Call, Object, With, with_status};
use crate::device::Device;
use crate::error::{Result, invalid, wrong_type};
use crate::exchange::{Exchange, State};
use crate::exclusive::Exclusive;
use crate::exposed::Exposed;
use crate::plan::Replicas;
use crate::profile::Profiler;
use crate::record::Record;
use crate::spec::{Layout, Spec, layout_or_sorted};
use crate::wait::interruptible;

/// The workspace of a model's MoE blocks, on one device or over an exchange. It holds no weights.
///
/// On one device, it starts at `max_tokens` and grows when a batch needs more.
#[pyclass(frozen, module = "moeity")]
pub struct Layer(Exclusive<Path>);

enum Path {
    Local {
        spec: moeity::Spec,
        layout: moeity::Layout,
        least_tokens: usize,
        /// The present one last, after those that graphs have captured.
        workspaces: Vec<Py<Workspace>>,
    },
    Parallel(Py<Exchange>),
}

/// An object of its own, so that arrays of its memory can outlive a layer's growth.
#[pyclass(module = "moeity")]
struct Workspace {
    layer: moeity::Layer,
    status: Status,
    exposed: Exposed,
    device: Device,
    largest: Shape,
    is_captured: bool,
}

enum Source<'a> {
    Gate(View<'a>),
    /// Ids and weights.
    Routes(View<'a>, View<'a>),
}

/// Checked here, where the argument's name is known.
fn floats<'a>(argument: &'static str, view: View<'a>) -> Result<View<'a>> {
    match view.dtype() {
        DType::F32 | DType::F16 | DType::BF16 if view.cols() > 0 => Ok(view),
        DType::F32 | DType::F16 | DType::BF16 => Err(invalid(argument, "has no columns")),
        other => {
            Err(wrong_type(argument, format!("has type {other}, expected f32 or f16 or bf16")))
        }
    }
}

impl Path {
    /// The object that holds a layer large enough for the call.
    fn holder<'py>(&mut self, call: &Call<'py>) -> Result<Object<'py>> {
        let (py, input) = (call.like.py(), call.first());
        let (spec, layout, least_tokens, workspaces) = match self {
            Path::Parallel(exchange) => return Ok(exchange.bind(py).clone().into_any()),
            Path::Local { spec, layout, least_tokens, workspaces } => {
                (&*spec, *layout, *least_tokens, workspaces)
            }
        };
        if let Some(present) = workspaces.last().map(|it| it.bind(py)) {
            let Workspace { device, largest: (dtype, tokens, hidden), .. } = *present.borrow();
            if (device, dtype, hidden) == (call.device, input.dtype(), input.cols())
                && input.rows() <= tokens
            {
                present.borrow_mut().is_captured |= call.stream.is_capturing()?;
                return Ok(present.clone().into_any());
            }
        }
        let largest =
            (input.dtype(), input.rows().next_multiple_of(64).max(least_tokens), input.cols());
        let (layer, status) = call.run(|stream| {
            // The old workspace waits only for the stream that it was made on.
            stream.synchronize()?;
            Ok((moeity::Layer::local(stream, spec, layout, largest)?, Status::new(stream)?))
        })?;
        let made = Bound::new(
            py,
            Workspace {
                layer,
                status,
                exposed: Exposed::default(),
                device: call.device,
                largest,
                is_captured: false,
            },
        )?;
        workspaces.retain(|old| old.borrow(py).is_captured);
        workspaces.push(made.clone().unbind());
        Ok(made.into_any())
    }
}

#[pymethods]
impl Layer {
    #[new]
    #[pyo3(signature = (spec, layout = None, *, max_tokens = 0))]
    fn new(spec: &Spec, layout: Option<&Layout>, max_tokens: usize) -> Self {
        Self(Exclusive::new(
            "Layer",
            Path::Local {
                spec: spec.0,
                layout: layout_or_sorted(layout),
                least_tokens: max_tokens,
                workspaces: Vec::new(),
            },
        ))
    }

    /// One rank of a layer whose experts are spread over `exchange`, which receives by expert.
    #[staticmethod]
    fn parallel(exchange: Bound<'_, Exchange>) -> Result<Self> {
        let (py, mut ours) = (exchange.py(), exchange.get().idle()?);
        let (stream, holder) = (exchange.get().device.stream(py)?, &mut ours.holder);
        if holder.exchange().spec().is_by_token() {
            return Err(invalid(
                "exchange",
                "receives by token, but a layer's experts take rows by expert",
            ));
        }
        interruptible(py, || {
            // A gate comes only with a step, which must find its kernel loaded.
            Projection::new(stream.backend(), View::vector(&[0_f32]))?;
            holder.layer(&stream).map(drop)
        })?;
        Ok(Self(Exclusive::new("Layer", Path::Parallel(exchange.clone().unbind()))))
    }

    /// Routes `hidden` by its products with `gate`, [experts, hidden], and runs the block.
    ///
    /// In place of the matrix, `gate` may be a tuple of the ids and the f32 weights of your own router.
    #[pyo3(signature = (
        hidden, gate, experts, *, bias = None, shared = None, shared_gate = None, expert_map = None,
        replicas = None, layer = 0, record = None, profiler = None, out = None
    ))]
    fn forward<'py>(
        &self,
        hidden: Object<'py>,
        gate: Object<'py>,
        experts: Object<'py>,
        bias: Option<Object<'py>>,
        shared: Option<Object<'py>>,
        shared_gate: Option<Object<'py>>,
        expert_map: Option<Object<'py>>,
        replicas: Option<&Replicas>,
        layer: usize,
        record: Option<&Record>,
        profiler: Option<&Profiler>,
        out: Option<Object<'py>>,
    ) -> Result<Object<'py>> {
        let (call, mut path) = (Call::new("hidden", &hidden)?, self.0.take()?);
        let (input, holder) = (floats("hidden", call.first())?, path.holder(&call)?);
        let (mut exchange, mut workspace);
        let (ours, status, exposed) = if let Ok(parallel) = holder.cast::<Exchange>() {
            exchange = parallel.get().idle()?;
            call.admit("exchange", parallel.get().device)?;
            let State { holder, status, exposed, .. } = &mut *exchange;
            (holder.layer(&call.stream)?, &*status, exposed)
        } else {
            workspace = holder.cast::<Workspace>().map_err(PyErr::from)?.borrow_mut();
            let Workspace { layer, status, exposed, .. } = &mut *workspace;
            (layer, &*status, exposed)
        };

        let source = match gate.cast::<PyTuple>() {
            Ok(routes) => {
                let (ids, weights) = routes.extract()?;
                Source::Routes(call.input("ids", &ids)?, call.input("weights", &weights)?)
            }
            Err(_) => Source::Gate(floats("gate", call.input("gate", &gate)?)?),
        };
        let shared_gate = call.optional("shared_gate", &shared_gate)?;
        let shared_gate = shared_gate.map(|it| floats("shared_gate", it)).transpose()?;
        let (bias, expert_map) =
            (call.optional("bias", &bias)?, call.optional("expert_map", &expert_map)?);
        let (out, view) = call.output("out", out, input.dtype(), &call.dimensions(input.cols()))?;
        let _reading = begin_reading(&experts)?;
        let shared = shared.as_ref().map(|it| {
            bundled(&call, "shared", it, input.rows())?
                .ok_or_else(|| wrong_type("shared", "must be a GatedMlp"))
        });
        let (mut shared, mut mlp) =
            (shared.transpose()?, bundled(&call, "experts", &experts, ours.max_rows()?)?);
        let mut chosen = Chosen::new(&call, &experts, mlp.as_deref_mut(), &holder, exposed)?;
        let recorder = record.map(|it| it.lend(hidden.py())).transpose()?;
        let (replicas, mut profiler) =
            (replicas.map(Replicas::lend).transpose()?, profiler.map(Profiler::lend).transpose()?);
        let (shared_mlp, replicas) = (shared.as_mut().map(|it| &mut it.mlp), replicas.as_deref());
        let (record, profiler) =
            (recorder.as_ref().map(|lent| lent.record()), profiler.as_deref_mut());
        let done = call.run(|stream| {
            let project = |weight| Projection::new(stream.backend(), weight);
            let shared_gate = shared_gate.map(project).transpose()?;
            with_status(stream, status, |status| {
                let mut gate = None;
                let pass = match source {
                    Source::Gate(weight) => {
                        Forward::new(input, gate.insert(project(weight)?), view)
                    }
                    Source::Routes(ids, weights) => Forward::with_routes(input, ids, weights, view),
                };
                let pass = pass
                    .status(status)
                    .with(bias, Forward::bias)
                    .with(shared_mlp, Forward::shared)
                    .with(shared_gate.as_ref(), Forward::shared_gate)
                    .with(expert_map, Forward::expert_map)
                    .with(replicas, |pass, all| pass.replicas(all, layer))
                    .with(record, Forward::record)
                    .with(profiler, |pass, profiler| pass.profile(profiler, layer));
                ours.forward(stream, pass, &mut chosen)
            })
        });
        chosen.conclude(&call, done)?;
        shared.map_or(Ok(()), |shared| shared.confirm(&call)).map(|()| out)
    }

    /// Waits for the stream, and raises what only the device could see.
    fn check(&self, py: Python<'_>) -> Result<()> {
        match &*self.0.take()? {
            Path::Parallel(exchange) => exchange.get().synchronize(py),
            Path::Local { workspaces, .. } => workspaces.iter().try_for_each(|workspace| {
                let Workspace { status, device, .. } = &mut *workspace.borrow_mut(py);
                let stream = device.stream(py)?;
                interruptible(py, || stream.synchronize().and_then(|()| status.check()))
            }),
        }
    }
}
