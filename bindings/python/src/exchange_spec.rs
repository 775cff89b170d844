//! The sizes and options of an exchange.

use std::time::Duration;

use moeity::{ScaleLayout, Transport};
use pyo3::prelude::*;

use crate::call::{Object, With};
use crate::element::{Element, dtype_named};
use crate::error::{Result, invalid};
use crate::payload::Payload;
use crate::spec::{Layout, Spec, layout_or_sorted, scale_layout};

/// What all ranks of an exchange agree on.
///
/// Each rank sends up to `max_tokens` tokens of `hidden` values of `dtype` in a step. `capacity` is the
/// most rows that it receives in a round, and `deadline` its longest wait in seconds. `low_latency` chooses
/// the protocol for decoding. `payload` and `scales` are each a type and a number of columns, for rows
/// that are quantised already.
#[pyclass(frozen, module = "moeity")]
pub struct ExchangeSpec(pub moeity::ExchangeSpec, Transport, pub Payload);

fn carried(
    argument: &'static str,
    given: Option<(Object<'_>, usize)>,
) -> Result<Option<(Element, usize)>> {
    given.map(|(dtype, columns)| Ok((Element::carried(argument, &dtype)?, columns))).transpose()
}

#[pymethods]
impl ExchangeSpec {
    #[new]
    #[pyo3(signature = (
        spec, ranks, max_tokens, hidden, dtype, *, transport = "processes", capacity = None, max_rounds = None,
        layout = None, expert_slots = None, by_token = false, pre_reduced = false, weights_applied = false,
        quantize = None, scale_layout = "row_major", deadline = 60.0, low_latency = false, payload = None,
        scales = None
    ))]
    fn new(
        spec: &Spec,
        ranks: usize,
        max_tokens: usize,
        hidden: usize,
        dtype: Object<'_>,
        transport: &str,
        capacity: Option<usize>,
        max_rounds: Option<usize>,
        layout: Option<&Layout>,
        expert_slots: Option<usize>,
        by_token: bool,
        pre_reduced: bool,
        weights_applied: bool,
        quantize: Option<Object<'_>>,
        scale_layout: &str,
        deadline: f64,
        low_latency: bool,
        payload: Option<(Object<'_>, usize)>,
        scales: Option<(Object<'_>, usize)>,
    ) -> Result<Self> {
        use moeity::ExchangeSpec as Ours;
        let transport = match transport {
            "threads" => Transport::Threads,
            "processes" => Transport::Processes,
            "nccl" => Transport::Collective,
            "nccl_padded" => Transport::PaddedCollective,
            _ => {
                return Err(invalid(
                    "transport",
                    format!("is {transport:?}, not threads, processes, nccl or nccl_padded"),
                ));
            }
        };
        let deadline = Duration::try_from_secs_f64(deadline)
            .map_err(|_| invalid("deadline", "must be a positive number of seconds"))?;
        let (quantize, scale_layout) = (
            quantize.map(|it| dtype_named("quantize", &it)).transpose()?,
            self::scale_layout(scale_layout)?,
        );
        let (payload, scales) = (carried("payload", payload)?, carried("scales", scales)?);
        if quantize.is_some() && payload.or(scales).is_some() {
            let reason = "is for float rows, but `payload` and `scales` are for quantised ones";
            return Err(invalid("quantize", reason));
        }
        let with_scales = match scale_layout {
            ScaleLayout::RowMajor => Ours::scales,
            ScaleLayout::ColumnMajor => Ours::scales_column_major,
            _ if scales.is_none() => Ours::scales,
            _ => {
                let reason =
                    "must be row_major or column_major with `scales`, which names their type";
                return Err(invalid("scale_layout", reason));
            }
        };
        let dtype = dtype_named("dtype", &dtype)?;
        let spec = Ours::new(&spec.0, ranks, max_tokens, hidden, dtype)
            .transport(transport)
            .layout(layout_or_sorted(layout))
            .deadline(deadline)
            .with(capacity, Ours::capacity)
            .with(max_rounds, Ours::max_rounds)
            .with(expert_slots, Ours::expert_slots)
            .with(quantize, |spec, dtype| spec.quantize(dtype, scale_layout))
            .with(payload, |spec, (element, columns)| spec.payload(element.dtype, columns))
            .with(scales, |spec, (element, columns)| with_scales(spec, element.dtype, columns))
            .when(low_latency, Ours::low_latency)
            .when(by_token, Ours::by_token)
            .when(pre_reduced, Ours::pre_reduced)
            .when(weights_applied, Ours::weights_applied);
        let [rows, scales] = [payload, scales].map(|it| it.map(|(element, _)| element));
        let in_batches = [rows, scales, quantize.map(Element::of), Some(Element::of(dtype))];
        let beyond_numpy = in_batches.into_iter().flatten().find(|it| !it.is_in_numpy());
        Ok(spec.size().map(|_| Self(spec, transport, Payload { rows, scales, beyond_numpy }))?)
    }

    /// The experts that `rank` holds, or its slots if there is a placement.
    fn experts_of<'py>(&self, py: Python<'py>, rank: usize) -> PyResult<Object<'py>> {
        let run = self.0.experts_of(rank);
        Ok(pyo3::types::PyRange::new(py, run.start as isize, run.end as isize)?.into_any())
    }

    /// The number of ranks.
    #[getter]
    fn ranks(&self) -> usize {
        self.0.ranks()
    }

    /// Whether the transport is NCCL or RCCL.
    #[getter]
    fn is_collective(&self) -> bool {
        !matches!(self.1, Transport::Threads | Transport::Processes)
    }

    /// Whether the protocol is the one for decoding.
    #[getter]
    fn is_low_latency(&self) -> bool {
        self.0.is_low_latency()
    }

    /// The part of `total_bytes` that CPUs and NVIDIA GPUs do without.
    #[getter]
    fn uncached_only_bytes(&self) -> Result<usize> {
        Ok(self.0.size()?.uncached_only_bytes)
    }

    /// The most that each rank allocates.
    #[getter]
    fn total_bytes(&self) -> Result<usize> {
        Ok(self.0.size()?.total_bytes)
    }
}
