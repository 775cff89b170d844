//! A recorder's loans to calls.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, RwLock, RwLockReadGuard};

use moeity::PassKind;
use moeity_core::fork::{Stay, Users};
use moeity_core::interrupt;
use pyo3::prelude::*;

use crate::call::With;
use crate::error::{Result, invalid};
use crate::exclusive::if_free;
use crate::wait::interruptible;

thread_local! {
    /// This thread's recording calls. One that waited for the lock inside another would wait for ever.
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

/// Calls share it, and a snapshot from another thread takes its turn between them.
pub struct SharedRecorder {
    /// It is only polled, since Ctrl-C could not end a wait for it.
    recorder: RwLock<moeity::Recorder>,
    /// Changes that wait or are under way. No further call comes before them.
    changes: AtomicUsize,
    users: Users,
}

impl SharedRecorder {
    pub fn new(recorder: moeity::Recorder) -> Self {
        Self { recorder: RwLock::new(recorder), changes: 0.into(), users: Users::default() }
    }

    fn share(&self) -> Option<RwLockReadGuard<'_, moeity::Recorder>> {
        let is_open = self.changes.load(Ordering::Relaxed) == 0;
        is_open.then(|| if_free(self.recorder.try_read())).flatten()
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
        let _stay = self.users.enter("recorder")?;
        self.changes.fetch_add(1, Ordering::Relaxed);
        let done = interruptible(py, || {
            let mut guard = None;
            interrupt::poll(|| {
                guard = if_free(self.recorder.try_write());
                Ok(guard.is_some())
            })?;
            work(&mut guard.expect("the poll has ended"))
        });
        self.changes.fetch_sub(1, Ordering::Relaxed);
        done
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
pub struct Lent<'a> {
    record: &'a Record,
    recorder: RwLockReadGuard<'a, moeity::Recorder>,
    _stay: Stay<'a>,
}

impl Record {
    pub fn lend(&self, py: Python<'_>) -> Result<Lent<'_>> {
        let (shared, _stay) = (&*self.recorder, self.recorder.users.enter("recorder")?);
        // A guard cannot cross `detach`, so that only waits for the lock to be free.
        loop {
            if let Some(recorder) = shared.share() {
                CALLS.set(CALLS.get() + 1);
                return Ok(Lent { record: self, recorder, _stay });
            } else if CALLS.get() > 0 {
                return Err(invalid("record", "is of a recorder that another thread waits for"));
            }
            interruptible(py, || interrupt::poll(|| Ok(shared.share().is_some())))?;
        }
    }
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        CALLS.set(CALLS.get() - 1);
    }
}

impl Lent<'_> {
    pub fn record(&self) -> moeity::Record<'_> {
        let Record { layer, kind, same_pass, .. } = *self.record;
        self.recorder.layer(layer).kind(kind).when(same_pass, moeity::Record::same_pass)
    }
}
