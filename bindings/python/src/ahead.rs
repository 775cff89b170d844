//! Allocating for an exchange's steps before they begin.
//!
//! On a GPU, allocating or loading a kernel can wait for every peer card, whose kernel may be waiting
//! for this rank. So whatever would do that at its first call does it when it first meets an exchange.

use std::sync::{Arc, Weak};

use moeity_core::fork::PerProcess;
use pyo3::prelude::*;

use crate::device::Device;
use crate::error::Result;

/// What an exchange's steps can ask of other objects, for as long as it holds this.
pub struct Demand {
    pub device: Device,
    /// The most rows of a call.
    pub rows: usize,
}

pub trait Allocates: Send + Sync {
    fn prepare(&self, py: Python<'_>, demand: &Demand) -> Result<()>;
}

static OBJECTS: PerProcess<Vec<Weak<dyn Allocates>>> = PerProcess::new();
static DEMANDS: PerProcess<Vec<Weak<Demand>>> = PerProcess::new();

fn add<T: ?Sized>(all: &mut Vec<Weak<T>>, new: &Arc<T>) {
    all.retain(|old| old.strong_count() > 0);
    all.push(Arc::downgrade(new));
}

fn alive<T: ?Sized>(all: &[Weak<T>]) -> Vec<Arc<T>> {
    all.iter().filter_map(Weak::upgrade).collect()
}

/// Prepares a new object for the exchanges that there are, and for those to come.
pub fn enrol(py: Python<'_>, object: Arc<dyn Allocates>) -> Result<()> {
    add(&mut OBJECTS.lock(), &object);
    let demands = alive(&DEMANDS.lock());
    demands.iter().try_for_each(|demand| object.prepare(py, demand))
}

/// Prepares the objects that there are, and those to come, for a new exchange.
pub fn announce(
    py: Python<'_>,
    device: Device,
    spec: &moeity::ExchangeSpec,
) -> Result<Arc<Demand>> {
    // A shared expert takes the rank's own tokens.
    let rows = spec.size()?.batch_rows.max(spec.largest_batch().1);
    let demand = Arc::new(Demand { device, rows });
    if device != Device::HOST {
        add(&mut DEMANDS.lock(), &demand);
        let objects = alive(&OBJECTS.lock());
        objects.iter().try_for_each(|object| object.prepare(py, &demand))?;
    }
    Ok(demand)
}
