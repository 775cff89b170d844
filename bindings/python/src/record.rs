//! A recorder's loans to calls.

use std::cell::Cell;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, TryLockError};

use moeity::PassKind;
use pyo3::prelude::*;

use crate::call::With;
use crate::error::{Result, invalid};

thread_local! {
    /// This thread's recording calls. One that waited for the lock inside another would wait for ever.
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

/// Calls share it, and a snapshot from another thread takes its turn between them.
pub struct SharedRecorder {
    recorder: RwLock<moeity::Recorder>,
}

impl SharedRecorder {
    pub fn new(recorder: moeity::Recorder) -> Self {
        Self { recorder: RwLock::new(recorder) }
    }

    pub fn change<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut moeity::Recorder) -> moeity::Result<T> + Send,
    ) -> Result<T> {
        if CALLS.get() > 0 {
            return Err(invalid(
                "recorder",
                "cannot be read or switched inside a call that records",
            ));
        }
        Ok(py.detach(|| work(&mut self.recorder.write().unwrap_or_else(PoisonError::into_inner)))?)
    }
}

/// Where a call's rows are counted.
#[pyclass(frozen, module = "moeity")]
pub struct Record {
    pub recorder: Arc<SharedRecorder>,
    pub layer: usize,
    pub kind: PassKind,
    pub same_pass: bool,
}

/// A [`Record`] for the length of a call.
pub struct Lent<'a>(&'a Record, RwLockReadGuard<'a, moeity::Recorder>);

impl Record {
    pub fn lend(&self, py: Python<'_>) -> Result<Lent<'_>> {
        let lock = &self.recorder.recorder;
        // A guard cannot cross `detach`, so that only waits for the lock to be free.
        loop {
            match lock.try_read() {
                Err(TryLockError::WouldBlock) if CALLS.get() > 0 => {
                    return Err(invalid(
                        "record",
                        "is of a recorder that another thread waits for",
                    ));
                }
                Err(TryLockError::WouldBlock) => py.detach(|| drop(lock.read())),
                Err(TryLockError::Poisoned(guard)) => {
                    return Ok(self.with_guard(guard.into_inner()));
                }
                Ok(guard) => return Ok(self.with_guard(guard)),
            }
        }
    }

    fn with_guard<'a>(&'a self, guard: RwLockReadGuard<'a, moeity::Recorder>) -> Lent<'a> {
        CALLS.set(CALLS.get() + 1);
        Lent(self, guard)
    }
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        CALLS.set(CALLS.get() - 1);
    }
}

impl Lent<'_> {
    pub fn record(&self) -> moeity::Record<'_> {
        self.1
            .layer(self.0.layer)
            .kind(self.0.kind)
            .when(self.0.same_pass, moeity::Record::same_pass)
    }
}
