//! Objects that serve one call at a time.

use std::sync::{Mutex, MutexGuard, TryLockError, TryLockResult};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// The guard of a lock that was free, whatever became of an earlier holder.
pub fn if_free<G>(attempt: TryLockResult<G>) -> Option<G> {
    match attempt {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(guard)) => Some(guard.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

pub fn in_use(class: &str) -> PyErr {
    PyRuntimeError::new_err(format!("the {class} is in use by another call"))
}

/// The state of an object of `class`.
pub struct Exclusive<T> {
    class: &'static str,
    state: Mutex<T>,
}

impl<T> Exclusive<T> {
    pub fn new(class: &'static str, state: T) -> Self {
        Self { class, state: Mutex::new(state) }
    }

    /// Never waits, since the holder may be this thread, in the experts' function, or one that a fork
    /// has left behind.
    pub fn take(&self) -> PyResult<MutexGuard<'_, T>> {
        if_free(self.state.try_lock()).ok_or_else(|| in_use(self.class))
    }
}
