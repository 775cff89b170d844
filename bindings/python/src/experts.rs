//! The bundled experts.

use std::sync::{Arc, MutexGuard};

use moeity::{MlpSpec, MlpWeights, Precision, Stream, View};
use pyo3::prelude::*;

use crate::ahead::{self, Allocates, Demand};
use crate::call::{Call, Object};
use crate::device::Device;
use crate::dlpack::Array;
use crate::error::{Result, invalid};
use crate::exclusive::Exclusive;
use crate::loan::Loan;
use crate::sharing::Reading;
use crate::stacked::{Stacked, activation_named};
use crate::wait::interruptible;

/// Experts of the form down · (silu(gate · x) ∘ (up · x)), over weights that are not copied.
///
/// `gate`, `up` and `down` have a matrix for each expert: a sequence of them, or an array of three
/// dimensions. A `sibling`, such as another layer's experts, shares its scratch with these. With
/// `precision="bf16"` the products' inputs are rounded to 16 bits. The default is the sibling's
/// precision, or else f32.
#[pyclass(frozen, module = "moeity")]
pub struct GatedMlp(Arc<OnDevice>);

struct OnDevice {
    device: Device,
    spec: MlpSpec,
    experts: Exclusive<Bundled>,
}

pub struct Bundled {
    /// First, so that its work ends before the weights go.
    pub mlp: moeity::GatedMlp<'static>,
    weights: Vec<Loan>,
    /// Without it, `weights` list the gate, up and down matrices.
    stacked: Option<Stacked>,
    /// The scratch has room for at least so many.
    rows: usize,
    /// Whether the weights have moved since `mlp` was made.
    is_stale: bool,
}

/// # Safety
///
/// The views go only to the weights' device, and are not used once the weights have gone or changed.
unsafe fn views(weights: &[Loan], stacked: Option<Stacked>) -> Result<Vec<MlpWeights<'static>>> {
    // SAFETY: the caller's promise.
    let view = |loan: usize, index: usize| unsafe { weights[loan].arrays[index].view() };
    if let Some(stacked) = stacked {
        return Ok(stacked.unstack(&Vec::from_iter((0..weights.len()).map(|loan| view(loan, 0))))?);
    }
    let expert = |index| MlpWeights::new(view(0, index), view(1, index), view(2, index));
    Ok((0..weights[0].arrays.len()).map(expert).collect())
}

impl Bundled {
    /// Makes sure that the weights are where `mlp` reads them, and that `call` does not write them.
    fn admit(&mut self, call: &Call<'_>) -> Result<()> {
        let py = call.like.py();
        for loan in &self.weights {
            if !self.is_stale && loan.has_changed(py)? {
                // A new table would need a wait, and a graph would go on using the old one.
                if call.device != Device::HOST {
                    let reason =
                        "has moved or been freed since the GatedMlp was made; make a new one";
                    return Err(invalid(loan.argument, reason));
                }
                self.is_stale = true;
            }
        }
        if self.is_stale {
            self.weights.iter_mut().try_for_each(|loan| loan.follow(py))?;
            // SAFETY: as in `GatedMlp::over`.
            self.mlp = self.mlp.sibling(&unsafe { views(&self.weights, self.stacked) }?)?;
            self.is_stale = false;
        }
        self.weights.iter().try_for_each(|loan| loan.refuse_writes(call))
    }

    /// Follows the call. A GPU's allocator frees in the order of the stream, so it needs no look.
    pub fn confirm(&self, call: &Call<'_>) -> Result<()> {
        let mut watched = self.weights.iter().filter(|_| call.device == Device::HOST);
        Ok(watched.try_for_each(|loan| loan.confirm(call.like.py()))?)
    }
}

impl Allocates for OnDevice {
    fn prepare(&self, py: Python<'_>, demand: &Demand) -> Result<()> {
        // Experts that are in a call are serving something else.
        let ours = self.experts.take().ok().filter(|_| self.device == demand.device);
        let Some(mut experts) = ours else { return Ok(()) };
        let mlp = &mut experts.mlp;
        interruptible(py, || mlp.reserve(demand.rows))
    }
}

fn spec_in(precision: &str) -> Result<MlpSpec> {
    Ok(MlpSpec::new().precision(match precision {
        "f32" => Precision::F32,
        "bf16" => Precision::BF16,
        "f16" => Precision::F16,
        other => return Err(invalid("precision", format!("is {other:?}, not f32, bf16 or f16"))),
    }))
}

impl GatedMlp {
    fn over(
        py: Python<'_>,
        weights: Vec<Loan>,
        stacked: Option<Stacked>,
        spec: MlpSpec,
        sibling: Option<&Self>,
    ) -> Result<Self> {
        let Loan { argument: first, arrays, .. } = &weights[0];
        let device = arrays.first().ok_or_else(|| invalid(first, "has no expert"))?.device;
        for Loan { argument, arrays, .. } in &weights {
            if let Some(other) = arrays.iter().find(|it| it.device != device) {
                let reason =
                    format!("is on {}, but the first `{first}` is on {device}", other.device);
                return Err(invalid(argument, reason));
            }
        }
        // SAFETY: the arrays are on the stream's device, and are kept as long as the experts, which
        // run only after `Bundled::admit`.
        let views = unsafe { views(&weights, stacked) }?;
        let mlp = match sibling.map(|other| &*other.0) {
            Some(other) if other.device != device => {
                return Err(invalid("sibling", format!("is on {}, not {device}", other.device)));
            }
            Some(other) => {
                let mlp = &other.experts.take()?.mlp;
                interruptible(py, || mlp.sibling_with_spec(&views, spec))?
            }
            None => {
                let stream = device.stream(py)?;
                interruptible(py, || moeity::GatedMlp::with_spec(&stream, &views, spec, 0))?
            }
        };
        let experts =
            Exclusive::new("GatedMlp", Bundled { mlp, weights, stacked, rows: 0, is_stale: false });
        let ours = Arc::new(OnDevice { device, spec, experts });
        if device != Device::HOST {
            ahead::enrol(py, ours.clone())?;
        }
        Ok(Self(ours))
    }

    /// Comes before any experts are lent to a call that runs these, and so no Python function.
    pub fn begin_reading(&self, py: Python<'_>) -> Result<Option<Reading>> {
        (self.0.device == Device::HOST).then(|| Reading::begin(py)).transpose()
    }

    /// The experts for a call of up to `rows` rows, which holds all its outputs already.
    pub fn lend(
        &self,
        call: &Call<'_>,
        argument: &'static str,
        rows: usize,
    ) -> Result<MutexGuard<'_, Bundled>> {
        call.admit(argument, self.0.device)?;
        let mut experts = self.0.experts.take()?;
        if experts.rows < rows {
            let mlp = &mut experts.mlp;
            call.run(|_| mlp.reserve(rows))?;
            experts.rows = rows;
        }
        experts.admit(call).map(|()| experts)
    }
}

/// The kernels cut a bad segment short. On the CPU it can be seen, and refused.
fn check_segments(stream: &Stream, counts: View<'_>, offsets: View<'_>, rows: usize) -> Result<()> {
    let words = |view: View<'_>| match view.dtype() {
        moeity::DType::I32 => stream.read::<i32>(view),
        moeity::DType::U32 => stream.read::<u32>(view).map(bytemuck::cast_vec),
        // The run refuses it.
        _ => Ok(Vec::new()),
    };
    let mut end = 0;
    for (expert, (count, offset)) in words(counts)?.into_iter().zip(words(offsets)?).enumerate() {
        let (argument, value, fault) = match (usize::try_from(count), usize::try_from(offset)) {
            (Err(_), _) => ("counts", count, "below 0".into()),
            (Ok(0), Ok(start)) if start <= rows => continue,
            (_, Ok(start)) if start < end => {
                ("offsets", offset, format!("before row {end}, where the last ends"))
            }
            (Ok(len), Ok(start)) if start + len <= rows => {
                end = start + len;
                continue;
            }
            (_, Ok(start)) if start <= rows => {
                ("counts", count, format!("too many from row {start} of {rows}"))
            }
            _ => ("offsets", offset, format!("outside the {rows} rows")),
        };
        return Err(invalid(
            argument,
            format!("has {value} for expert {expert}, which is {fault}"),
        ));
    }
    Ok(())
}

#[pymethods]
impl GatedMlp {
    #[new]
    #[pyo3(signature = (gate, up, down, *, sibling = None, precision = None))]
    fn new(
        py: Python<'_>,
        gate: Object<'_>,
        up: Object<'_>,
        down: Object<'_>,
        sibling: Option<&Self>,
        precision: Option<&str>,
    ) -> Result<Self> {
        let spec = match precision {
            Some(precision) => spec_in(precision)?,
            None => sibling.map_or_else(MlpSpec::new, |sibling| sibling.0.spec),
        };
        let borrow = |argument, all: Object<'_>| -> Result<Loan> {
            let arrays = all.try_iter()?.map(|matrix| Array::new(argument, &matrix?));
            Loan::new(py, argument, arrays.collect::<Result<_>>()?)
        };
        let weights = [borrow("gate", gate)?, borrow("up", up)?, borrow("down", down)?];
        let gates = &weights[0].arrays;
        for Loan { argument, arrays, .. } in &weights {
            if arrays.len() != gates.len() || arrays.iter().any(|it| it.dimensions.len() != 2) {
                return Err(invalid(argument, "must have one matrix for each expert"));
            }
        }
        Self::over(py, weights.into(), None, spec, sibling)
    }

    /// Experts in any format, whose arrays have the experts as their first dimension. Each pair is
    /// for the first product and the second.
    #[staticmethod]
    fn _stacked<'py>(
        py: Python<'py>,
        values: [Object<'py>; 2],
        scales: Option<[Object<'py>; 2]>,
        biases: Option<[Object<'py>; 2]>,
        gate: &str,
        format: &str,
        blocks: Option<[[usize; 2]; 2]>,
        activation: &str,
        constants: Vec<f32>,
        precision: &str,
        sibling: Option<&Self>,
    ) -> Result<Self> {
        let has_scales = scales.is_some();
        let pairs = [
            (["up", "down"], Some(values), 3),
            (["up_scales", "down_scales"], scales, 3),
            (["up_bias", "down_bias"], biases, 2),
        ];
        let (mut weights, mut experts) = (Vec::new(), 0);
        for (names, pair, rank) in pairs {
            for (argument, object) in names.into_iter().zip(pair.into_iter().flatten()) {
                let array = Array::new(argument, &object)?;
                let shape = &array.dimensions;
                if shape.len() != rank || (!weights.is_empty() && shape[0] != experts) {
                    let reason = format!(
                        "has shape {shape:?}, not {rank} dimensions with the experts first"
                    );
                    return Err(invalid(argument, reason));
                }
                experts = shape[0];
                weights.push(Loan::new(py, argument, vec![array])?);
            }
        }
        let stacked = Stacked::new(experts, gate, format, blocks, has_scales)?;
        let spec = spec_in(precision)?.activation(activation_named(activation, &constants)?);
        Self::over(py, weights, Some(stacked), spec, sibling)
    }

    /// Runs rows that a sort has grouped by expert. Without `counts` and `offsets` there is one expert.
    #[pyo3(signature = (rows, counts = None, offsets = None, *, out = None))]
    fn __call__<'py>(
        &self,
        rows: Object<'py>,
        counts: Option<Object<'py>>,
        offsets: Option<Object<'py>>,
        out: Option<Object<'py>>,
    ) -> Result<Object<'py>> {
        let call = Call::new("rows", &rows)?;
        let (rows, index) = (
            call.first(),
            (call.optional("counts", &counts)?, call.optional("offsets", &offsets)?),
        );
        let (out, view) = call.output("out", out, rows.dtype(), &call.dimensions(rows.cols()))?;
        let _reading = self.begin_reading(call.like.py())?;
        let mut experts = self.lend(&call, "experts", rows.rows())?;
        if let (Device::HOST, (Some(counts), Some(offsets))) = (call.device, index) {
            check_segments(&call.stream, counts, offsets, rows.rows())?;
        }
        let mlp = &mut experts.mlp;
        call.run(|stream| match index {
            (None, None) => mlp.run_dense(stream, rows, view),
            (Some(counts), Some(offsets)) => {
                let index = moeity::RowIndex::new(moeity::Layout::sorted(), counts, offsets);
                moeity::Experts::run(mlp, stream, moeity::ExpertBatch::new(rows, view, index))
            }
            _ => Err(moeity::Error::invalid("counts", "and `offsets` go together")),
        })?;
        experts.confirm(&call).map(|()| out)
    }
}
