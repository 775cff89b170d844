//! Rebalancing, for `moeity.distributed`.

use moeity::balance::Planner;
use moeity::{DType, SlotWeights};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::call::{Call, Object, With};
use crate::error::{Raised, Result, invalid};
use crate::plan::{Plan, Replicas};
use crate::recorder::Recorder;

/// What a rebalance has found and done. It is the same on every rank.
#[pyclass(frozen, get_all, module = "moeity")]
pub struct Rebalanced {
    /// The busiest rank's rows over the mean since the last rebalance, averaged over the layers that have load.
    recorded_imbalance: f64,
    /// The placement now in force, its imbalance for that load, and the moves that led to it.
    plan: Py<Plan>,
}

/// `weights` pairs a layer with an array that has a row for each of this rank's slots.
#[pyfunction]
pub fn rebalance<'py>(
    recorder: &Recorder,
    replicas: &Replicas,
    weights: Vec<(usize, Object<'py>)>,
    all_to_all: Object<'py>,
    groups: Option<usize>,
    max_moves: Option<usize>,
) -> Result<Rebalanced> {
    let (py, call) = (all_to_all.py(), Call::continuing("recorder", &all_to_all, recorder.device)?);
    let mut views = SlotWeights::new();
    for (layer, array) in weights {
        views = views.stacked(layer, call.output("weights", Some(array), DType::U8, &[])?.1);
    }
    let (storages, all_to_all) = (call.anchor()?, all_to_all.as_unbound());
    let swap = |ours: Vec<Vec<u8>>| {
        Python::attach(|py| {
            let theirs: Vec<PyBackedBytes> = all_to_all.call1(py, (ours,))?.extract(py)?;
            // Python code has run, and the weights are about to be read or written.
            for (argument, storage) in &storages {
                if storage.has_changed(py)? {
                    return Err(invalid(argument, "has moved or been freed during the rebalance"));
                }
            }
            Ok::<_, Raised>(theirs.iter().map(|message| message.to_vec()).collect())
        })
    };
    let (stream, replicas) = (&call.stream, &mut *replicas.lend_alone()?);
    let planner = Planner::new(replicas.placement().topology())
        .with(groups, Planner::groups)
        .with(max_moves, Planner::max_moves);
    let done = recorder.shared.change(py, |recorder| {
        Ok(moeity::rebalance(stream, &planner, recorder, replicas, views, swap))
    })??;
    let plan = Py::new(py, Plan::new(py, done.plan)?)?;
    Ok(Rebalanced { recorded_imbalance: done.recorded_imbalance, plan })
}
