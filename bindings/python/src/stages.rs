//! Routing, sorting, permuting and combining, each alone.

use std::sync::{Arc, Mutex, PoisonError, RwLock};

use moeity::{Combine, DType, Permute, RouteInput, Sort, Status, Stream};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::ahead::{self, Allocates, Demand};
use crate::call::{Call, Object, With, shared_rows, with_status};
use crate::device::{Device, lock};
use crate::element::dtype_named;
use crate::error::{Result, invalid};
use crate::plan::Replicas;
use crate::record::Record;
use crate::spec::{Layout, Spec, layout_or_sorted, scale_layout};
use crate::wait::interruptible;

/// The stages of one model's MoE layers, on whichever device the arrays are.
#[pyclass(frozen, module = "moeity")]
pub struct Moe {
    spec: moeity::Spec,
    plans: Arc<Plans>,
}

struct Plans {
    spec: moeity::Spec,
    /// Locked only with the GIL, so that no fork finds it held.
    all: Mutex<Vec<Arc<Planned>>>,
}

struct Planned {
    device: Device,
    moe: moeity::Moe,
    status: RwLock<Status>,
}

impl Plans {
    fn on(&self, py: Python<'_>, device: Device) -> Result<Arc<Planned>> {
        if let Some(known) = lock(&self.all).iter().find(|it| it.device == device) {
            return Ok(known.clone());
        }
        let stream = device.stream(py)?;
        let (moe, status) = interruptible(py, || {
            Ok((moeity::Moe::plan(stream.backend(), &self.spec)?, Status::new(&stream)?))
        })?;
        let planned = Arc::new(Planned { device, moe, status: RwLock::new(status) });
        lock(&self.all).push(planned.clone());
        Ok(planned)
    }
}

impl Allocates for Plans {
    fn prepare(&self, py: Python<'_>, demand: &Demand) -> Result<()> {
        self.on(py, demand.device).map(drop)
    }
}

impl Moe {
    fn planned(&self, call: &Call<'_>) -> Result<Arc<Planned>> {
        self.plans.on(call.like.py(), call.device)
    }

    fn run(
        &self,
        call: &Call<'_>,
        work: impl FnOnce(&moeity::Moe, &Stream, &Status) -> moeity::Result<()> + Send,
    ) -> Result<()> {
        let planned = self.planned(call)?;
        call.run(|stream| {
            let lasting = planned.status.read().unwrap_or_else(PoisonError::into_inner);
            with_status(stream, &lasting, |status| work(&planned.moe, stream, status))
        })
    }
}

#[pymethods]
impl Moe {
    #[new]
    fn new(py: Python<'_>, spec: &Spec) -> Result<Self> {
        let plans = Arc::new(Plans { spec: spec.0, all: Mutex::default() });
        ahead::enrol(py, plans.clone()).map(|()| Self { spec: spec.0, plans })
    }

    /// Returns each token's expert ids (int32) and weights (float32).
    #[pyo3(signature = (
        logits, *, bias = None, expert_scales = None, mask = None, token_count = None, hash_table = None,
        input_ids = None, out = None
    ))]
    fn route<'py>(
        &self,
        logits: Object<'py>,
        bias: Option<Object<'py>>,
        expert_scales: Option<Object<'py>>,
        mask: Option<Object<'py>>,
        token_count: Option<Object<'py>>,
        hash_table: Option<Object<'py>>,
        input_ids: Option<Object<'py>>,
        out: Option<(Object<'py>, Object<'py>)>,
    ) -> Result<(Object<'py>, Object<'py>)> {
        if hash_table.is_some() != input_ids.is_some() {
            return Err(invalid("hash_table", "and `input_ids` go together"));
        }
        let call = Call::new("logits", &logits)?;
        let hashed =
            call.optional("hash_table", &hash_table)?.zip(call.optional("input_ids", &input_ids)?);
        let input = RouteInput::new(call.first())
            .with(call.optional("bias", &bias)?, RouteInput::bias)
            .with(call.optional("expert_scales", &expert_scales)?, RouteInput::expert_scales)
            .with(call.optional("mask", &mask)?, RouteInput::mask)
            .with(call.optional("token_count", &token_count)?, RouteInput::token_count)
            .with(hashed, |input, (table, ids)| input.hashed(table, ids));
        let ((ids, weights), dimensions) =
            (out.unzip(), call.dimensions(self.spec.ids_per_token()));
        let (ids, ids_view) = call.output("ids", ids, DType::I32, &dimensions)?;
        let (weights, weights_view) = call.output("weights", weights, DType::F32, &dimensions)?;
        self.run(&call, |moe, stream, status| {
            moe.route(stream, &input.status(status), ids_view, weights_view)
        })?;
        Ok((ids, weights))
    }

    /// Counts and sorts ids from any router. Returns the named `outputs`, and those of `out`.
    #[pyo3(signature = (
        ids, layout = None, *, outputs = None, weights = None, expert_map = None, replicas = None, layer = 0,
        record = None, out = None
    ))]
    fn sort<'py>(
        &self,
        ids: Object<'py>,
        layout: Option<&Layout>,
        outputs: Option<Vec<String>>,
        weights: Option<Object<'py>>,
        expert_map: Option<Object<'py>>,
        replicas: Option<&Replicas>,
        layer: usize,
        record: Option<&Record>,
        out: Option<Bound<'py, PyDict>>,
    ) -> Result<Bound<'py, PyDict>> {
        let (py, call, layout) = (ids.py(), Call::new("ids", &ids)?, layout_or_sorted(layout));
        let (ids, weights, recorder) = (
            call.first(),
            call.optional("weights", &weights)?,
            record.map(|it| it.lend(py)).transpose()?,
        );
        let (rows, experts) = (layout.rows(&self.spec, ids.rows())?, layout.experts(&self.spec));
        let replicas = replicas.map(Replicas::lend).transpose()?;
        let mut sort = Sort::new(layout)
            .with(call.optional("expert_map", &expert_map)?, Sort::expert_map)
            .with(replicas.as_ref(), |sort, all| sort.replicas(all, layer))
            .with(recorder.as_ref().map(|lent| lent.record()), Sort::record);

        let defaults = || ["positions", "counts", "offsets"].map(String::from).into();
        let names = outputs.unwrap_or_else(|| if out.is_some() { Vec::new() } else { defaults() });
        let found = out.map_or(Ok(PyDict::new(py)), |out| out.copy())?;
        for name in names {
            found.call_method1("setdefault", (name,))?;
        }
        for (name, given) in found.copy()? {
            let (name, dimensions, set): (_, _, fn(_, _) -> _) = match name.extract::<&str>()? {
                "positions" => ("positions", call.dimensions(ids.cols()), Sort::positions),
                "counts" => ("counts", vec![experts], Sort::counts),
                "offsets" => ("offsets", vec![experts + 1], Sort::offsets),
                "indices" => ("indices", vec![rows], Sort::indices),
                "row_experts" => ("row_experts", vec![rows], Sort::row_experts),
                "row_weights" => ("row_weights", vec![rows], Sort::row_weights),
                "block_experts" => (
                    "block_experts",
                    vec![layout.blocks(&self.spec, ids.rows())?],
                    Sort::block_experts,
                ),
                "total" => ("total", vec![1], Sort::total),
                other => {
                    return Err(invalid(
                        "outputs",
                        format!("has {other:?}, which a sort does not write"),
                    ));
                }
            };
            let dtype = if name == "row_weights" { DType::F32 } else { DType::I32 };
            let (array, view) =
                call.output(name, Some(given).filter(|it| !it.is_none()), dtype, &dimensions)?;
            found.set_item(name, array)?;
            sort = set(sort, view);
        }
        if let bytes @ 1.. = self.planned(&call)?.moe.sort_scratch_bytes(ids.rows()) {
            sort = sort.scratch(call.output("scratch", None, DType::U8, &[bytes])?.1);
        }
        self.run(&call, |moe, stream, status| moe.sort(stream, ids, weights, sort.status(status)))?;
        Ok(found)
    }

    /// Copies each token to its rows of `layout`. Padding is left as it is.
    #[pyo3(signature = (hidden, positions, layout = None, *, weights = None, out = None))]
    fn permute<'py>(
        &self,
        hidden: Object<'py>,
        positions: Object<'py>,
        layout: Option<&Layout>,
        weights: Option<Object<'py>>,
        out: Option<Object<'py>>,
    ) -> Result<Object<'py>> {
        let call = Call::new("hidden", &hidden)?;
        let (input, positions) = (call.first(), call.input("positions", &positions)?);
        let rows = layout_or_sorted(layout).rows(&self.spec, input.rows())?;
        let (out, view) = call.output("out", out, input.dtype(), &[rows, input.cols()])?;
        let permute = Permute::new(input, positions, view)
            .with(call.optional("weights", &weights)?, Permute::weights);
        self.run(&call, |moe, stream, status| moe.permute(stream, permute.status(status)))?;
        Ok(out)
    }

    /// Like `permute`, quantising to an FP8 `dtype`. Returns the rows and their scales.
    #[pyo3(signature = (hidden, positions, dtype, layout = None, *, scale_layout = "row_major", weights = None, out = None))]
    fn permute_fp8<'py>(
        &self,
        hidden: Object<'py>,
        positions: Object<'py>,
        dtype: Object<'py>,
        layout: Option<&Layout>,
        scale_layout: &str,
        weights: Option<Object<'py>>,
        out: Option<(Object<'py>, Object<'py>)>,
    ) -> Result<(Object<'py>, Object<'py>)> {
        let (call, scale_layout) =
            (Call::new("hidden", &hidden)?, self::scale_layout(scale_layout)?);
        let (input, positions, (out, scales)) =
            (call.first(), call.input("positions", &positions)?, out.unzip());
        let rows = layout_or_sorted(layout).rows(&self.spec, input.rows())?;
        let (out, view) =
            call.output("out", out, dtype_named("dtype", &dtype)?, &[rows, input.cols()])?;
        let (scale_type, scale_rows, scale_cols) =
            scale_layout.shape(view.as_view().rows(), input.cols());
        let (scales, scales_view) =
            call.output("scales", scales, scale_type, &[scale_rows, scale_cols])?;
        let permute = Permute::new(input, positions, view)
            .quantize(scales_view, scale_layout)
            .with(call.optional("weights", &weights)?, Permute::weights);
        self.run(&call, |moe, stream, status| moe.permute(stream, permute.status(status)))?;
        Ok((out, scales))
    }

    /// Sums each token's `rows` by their weights. Without `positions`, rows are in the order of `ids`.
    #[pyo3(signature = (
        rows, ids, weights, positions = None, *, weights_applied = false, shared = None, shared_gate = None,
        identity_input = None, expert_map = None, replicated = false, out = None
    ))]
    fn combine<'py>(
        &self,
        rows: Object<'py>,
        ids: Object<'py>,
        weights: Object<'py>,
        positions: Option<Object<'py>>,
        weights_applied: bool,
        shared: Option<Object<'py>>,
        shared_gate: Option<Object<'py>>,
        identity_input: Option<Object<'py>>,
        expert_map: Option<Object<'py>>,
        replicated: bool,
        out: Option<Object<'py>>,
    ) -> Result<Object<'py>> {
        let call = Call::new("ids", &ids)?;
        let (ids, rows, weights) =
            (call.first(), call.input("rows", &rows)?, call.input("weights", &weights)?);
        let (out, view) = call.output("out", out, rows.dtype(), &call.dimensions(rows.cols()))?;
        let combine = match call.optional("positions", &positions)? {
            Some(positions) => Combine::permuted(rows, positions, ids, weights, view),
            None => Combine::by_assignment(rows, ids, weights, view),
        };
        let combine = combine
            .when(weights_applied, Combine::weights_applied)
            .when(replicated, Combine::replicated)
            .with(shared_rows(&call, &shared, &shared_gate)?, Combine::shared)
            .with(call.optional("identity_input", &identity_input)?, Combine::identity_input)
            .with(call.optional("expert_map", &expert_map)?, Combine::expert_map);
        self.run(&call, |moe, stream, status| moe.combine(stream, combine.status(status)))?;
        Ok(out)
    }

    /// Waits for the GPUs, and raises what only they could see, such as an id out of range.
    fn check(&self, py: Python<'_>) -> Result<()> {
        let plans = lock(&self.plans.all).clone();
        // The CPU has raised everything already.
        for planned in plans.iter().filter(|it| it.device != Device::HOST) {
            let stream = planned.device.stream(py)?;
            interruptible(py, || {
                stream.synchronize()?;
                planned.status.write().unwrap_or_else(PoisonError::into_inner).check()
            })?;
        }
        Ok(())
    }
}
