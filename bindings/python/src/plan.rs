//! Placements, their tables on a device, and the planner.

use std::path::PathBuf;
use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};

use moeity::Topology;
use moeity::balance::{self, DispatchPolicy, Load, Location};
use pyo3::prelude::*;

use crate::call::{Object, With};
use crate::device::{Device, arrays};
use crate::error::{Result, invalid};
use crate::exclusive::{if_free, in_use};
use crate::recording::table;
use crate::wait::interruptible;

/// The rows, the columns and the values of any table of numbers.
fn numbers(argument: &'static str, object: &Object<'_>) -> Result<(usize, usize, Vec<f64>)> {
    let (rows, cols, bytes): (_, _, Vec<u8>) =
        arrays(object.py())?.call_method1("numbers", (argument, object))?.extract()?;
    Ok((rows, cols, bytemuck::pod_collect_to_vec(&bytes)))
}

fn load_of(object: &Object<'_>) -> Result<Load> {
    let (layers, experts, values) = numbers("load", object)?;
    Ok(Load::new(layers, experts, values)?)
}

/// Which expert each slot of each layer holds.
///
/// `table` is [layers, slots], and `ranks` ranks share the slots evenly.
#[pyclass(frozen, eq, module = "moeity")]
#[derive(PartialEq)]
pub struct Placement(pub moeity::Placement);

#[pymethods]
impl Placement {
    #[new]
    #[pyo3(signature = (table, experts, ranks, nodes = 1))]
    fn new(table: Object<'_>, experts: usize, ranks: usize, nodes: usize) -> Result<Self> {
        let (_, slots, values) = numbers("table", &table)?;
        if let Some(value) = values.iter().find(|&&value| f64::from(value as u32) != value) {
            return Err(invalid("table", format!("has {value}, which is no expert")));
        }
        let table = values.into_iter().map(|value| value as u32).collect();
        Ok(Self(moeity::Placement::new(
            Topology::new(ranks, slots)?.on_nodes(nodes)?,
            experts,
            table,
        )?))
    }

    /// Expert s mod `experts` in slot s of every layer.
    #[staticmethod]
    #[pyo3(signature = (layers, experts, ranks, slots, nodes = 1))]
    fn trivial(
        layers: usize,
        experts: usize,
        ranks: usize,
        slots: usize,
        nodes: usize,
    ) -> Result<Self> {
        Ok(Self(moeity::Placement::trivial(
            Topology::new(ranks, slots)?.on_nodes(nodes)?,
            layers,
            experts,
        )?))
    }

    /// Reads a file that `moeity plan` wrote, for `ranks` ranks on one node.
    #[staticmethod]
    fn load(path: PathBuf, ranks: usize) -> Result<Self> {
        Ok(Self(moeity_formats::read_placement(path, ranks, None)?))
    }

    /// The expert in each slot, [layers, slots].
    #[getter]
    fn table<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let values: Vec<i64> = self.0.rows().flatten().map(|&expert| expert.into()).collect();
        table(py, &values, "int64", self.0.topology().slots())
    }
}

/// One rank's copy of a placement on its device, by which calls share an expert's rows among its slots.
#[pyclass(frozen, module = "moeity")]
pub struct Replicas(Tables);

pub type Tables = Arc<RwLock<moeity::Replicas>>;

impl Replicas {
    /// Calls share the tables, but not with an update.
    pub fn lend(&self) -> PyResult<RwLockReadGuard<'_, moeity::Replicas>> {
        if_free(self.0.try_read()).ok_or_else(|| in_use("Replicas"))
    }

    /// The tables, if no call or open step uses them.
    pub fn lend_alone(&self) -> Result<RwLockWriteGuard<'_, moeity::Replicas>> {
        if Arc::strong_count(&self.0) > 1 {
            return Err(invalid("replicas", "are in use by a step that has not been combined"));
        }
        Ok(if_free(self.0.try_write()).ok_or_else(|| in_use("Replicas"))?)
    }

    /// Keeps the tables as they are between the calls of a step.
    pub fn keep(&self) -> Tables {
        self.0.clone()
    }
}

#[pymethods]
impl Replicas {
    #[new]
    #[pyo3(signature = (placement, rank, device = None))]
    fn new(
        py: Python<'_>,
        placement: &Placement,
        rank: usize,
        device: Option<Object<'_>>,
    ) -> Result<Self> {
        let stream = Device::named(device.as_ref())?.stream(py)?;
        let replicas = interruptible(py, || moeity::Replicas::new(&stream, &placement.0, rank))?;
        Ok(Self(Arc::new(RwLock::new(replicas))))
    }

    /// Changes the tables in place. Every rank does so between the same two steps.
    fn update(&self, py: Python<'_>, placement: &Placement) -> Result<()> {
        let replicas = &mut *self.lend_alone()?;
        interruptible(py, || replicas.update(&placement.0))
    }

    /// The placement in force.
    #[getter]
    fn placement(&self) -> PyResult<Placement> {
        Ok(Placement(self.lend()?.placement().clone()))
    }
}

/// A placement, and what it is worth.
#[pyclass(frozen, get_all, module = "moeity")]
pub struct Plan {
    /// The expert in each slot.
    placement: Py<Placement>,
    /// The busiest rank's load over the mean, averaged over the layers that have load.
    imbalance: f64,
    /// No placement that keeps the planner's groups on nodes has a lower imbalance.
    lower_bound: f64,
    /// Experts that a rank must fetch. A fresh plan counts them from `Placement.trivial`.
    moves: usize,
}

impl Plan {
    pub fn new(py: Python<'_>, plan: balance::Plan) -> PyResult<Self> {
        let balance::Plan { placement, imbalance, lower_bound, moves, .. } = plan;
        Ok(Self { placement: Py::new(py, Placement(placement))?, imbalance, lower_bound, moves })
    }
}

/// Places experts on ranks. The same input gives the same plan on every machine.
///
/// `groups` keeps each of that many runs of experts on one node. `dispatch` is how the engine chooses
/// replicas: "even" or "sglang-static". `max_moves` is the budget of a plan from a `current` placement.
#[pyclass(frozen, module = "moeity")]
pub struct Planner(balance::Planner);

#[pymethods]
impl Planner {
    #[new]
    #[pyo3(signature = (ranks, slots, *, nodes = 1, groups = None, dispatch = "even", max_moves = None))]
    fn new(
        ranks: usize,
        slots: usize,
        nodes: usize,
        groups: Option<usize>,
        dispatch: &str,
        max_moves: Option<usize>,
    ) -> Result<Self> {
        let dispatch = match dispatch {
            "even" => DispatchPolicy::Even,
            "sglang-static" => DispatchPolicy::SglangStatic,
            _ => {
                return Err(invalid(
                    "dispatch",
                    format!("is {dispatch:?}, not even or sglang-static"),
                ));
            }
        };
        let planner =
            balance::Planner::new(Topology::new(ranks, slots)?.on_nodes(nodes)?).dispatch(dispatch);
        Ok(Self(
            planner
                .with(groups, balance::Planner::groups)
                .with(max_moves, balance::Planner::max_moves),
        ))
    }

    /// Plans for `load`, [layers, experts]: afresh, or by moving little from `current`.
    #[pyo3(signature = (load, current = None))]
    fn plan(&self, load: Object<'_>, current: Option<&Placement>) -> Result<Plan> {
        let (py, load) = (load.py(), load_of(&load)?);
        let plan = py.detach(|| {
            current.map_or_else(|| self.0.plan(&load), |current| self.0.replan(&load, &current.0))
        })?;
        Ok(Plan::new(py, plan)?)
    }

    /// The busiest rank's load over the mean, averaged over the layers that have load.
    fn imbalance(&self, load: Object<'_>, placement: &Placement) -> Result<f64> {
        let (py, load) = (load.py(), load_of(&load)?);
        Ok(py.detach(|| self.0.imbalance(&load, &placement.0))?)
    }
}

/// A rank, and a slot of all ranks' or `None` for the rank's spare buffer.
type Place = (usize, Option<usize>);

/// The copies of weights that turn `old` into `new`, in order: layer, expert, from and to.
///
/// The last two are a rank and a slot, which is None for the rank's spare buffer.
#[pyfunction]
pub fn copies(old: &Placement, new: &Placement) -> Result<Vec<(usize, usize, Place, Place)>> {
    let place = |at: Location| {
        (at.rank(new.0.topology()), if let Location::Slot(slot) = at { Some(slot) } else { None })
    };
    Ok(balance::copies(&old.0, &new.0)?
        .iter()
        .map(|it| (it.layer, it.expert, place(it.from), place(it.to)))
        .collect())
}
