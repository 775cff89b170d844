//! The sizes and options of an exchange.

use std::time::Duration;

use moeity::Transport;
use pyo3::prelude::*;

use crate::call::{Object, With};
use crate::dlpack::dtype_named;
use crate::error::{Result, invalid};
use crate::spec::{Layout, Spec, layout_or_sorted, scale_layout};

/// What all ranks of an exchange agree on.
///
/// Each rank sends up to `max_tokens` tokens of `hidden` values of `dtype` in a step. `capacity` is the
/// most rows that it receives in a round, and `deadline` its longest wait in seconds.
#[pyclass(frozen, module = "moeity")]
pub struct ExchangeSpec(pub moeity::ExchangeSpec, Transport);

#[pymethods]
impl ExchangeSpec {
    #[new]
    #[pyo3(signature = (
        spec, ranks, max_tokens, hidden, dtype, *, transport = "processes", capacity = None, max_rounds = None,
        layout = None, expert_slots = None, by_token = false, pre_reduced = false, weights_applied = false,
        quantize = None, scale_layout = "row_major", deadline = 60.0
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
        let (quantize, scales) = (
            quantize.map(|it| dtype_named("quantize", &it)).transpose()?,
            self::scale_layout(scale_layout)?,
        );
        let spec = Ours::new(&spec.0, ranks, max_tokens, hidden, dtype_named("dtype", &dtype)?)
            .transport(transport)
            .layout(layout_or_sorted(layout))
            .deadline(deadline)
            .with(capacity, Ours::capacity)
            .with(max_rounds, Ours::max_rounds)
            .with(expert_slots, Ours::expert_slots)
            .with(quantize, |spec, dtype| spec.quantize(dtype, scales))
            .when(by_token, Ours::by_token)
            .when(pre_reduced, Ours::pre_reduced)
            .when(weights_applied, Ours::weights_applied);
        Ok(spec.size().map(|_| Self(spec, transport))?)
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

    /// What each rank allocates.
    #[getter]
    fn total_bytes(&self) -> Result<usize> {
        Ok(self.0.size()?.total_bytes)
    }
}
