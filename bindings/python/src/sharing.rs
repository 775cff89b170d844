//! Keeps PyTorch from moving borrowed weights to shared memory while a call reads them.
//!
//! A queue's `put` does that in a thread of its own, so its caller cannot tell when.

use moeity_core::fork::PerProcess;
use moeity_core::interrupt;
use pyo3::prelude::*;

use crate::error::Result;
use crate::wait::interruptible;

#[derive(Default)]
struct Turns {
    calls: usize,
    /// Those that wait, and those under way.
    moves: usize,
}

static TURNS: PerProcess<Turns> = PerProcess::new();

/// A call during which no move begins. It must run no Python code, which could wait for one.
pub struct Reading(());

impl Reading {
    pub fn begin(py: Python<'_>) -> Result<Self> {
        let try_begin = || {
            let mut turns = TURNS.lock();
            // A call under way may be waiting for this one, as the ranks of an exchange do.
            let may_begin = turns.moves == 0 || turns.calls > 0;
            turns.calls += usize::from(may_begin);
            may_begin
        };
        while !try_begin() {
            interruptible(py, || interrupt::poll(|| Ok(TURNS.lock().moves == 0)))?;
        }
        Ok(Self(()))
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        let mut turns = TURNS.lock();
        turns.calls = turns.calls.saturating_sub(1);
    }
}

#[pyfunction]
fn between_calls<'py>(work: Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
    TURNS.lock().moves += 1;
    let waited = interruptible(work.py(), || interrupt::poll(|| Ok(TURNS.lock().calls == 0)));
    let done = waited.and_then(|()| Ok(work.call0()?));
    TURNS.lock().moves -= 1;
    done
}

/// Makes the moves of `storage` wait for every [`Reading`].
pub fn guard(storage: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = storage.py();
    let wait = wrap_pyfunction!(between_calls, py)?;
    py.import("moeity._sharing")?.call_method1("guard", (storage, wait)).map(drop)
}
