//! Waiting without the GIL, and with Ctrl-C.

use std::cell::RefCell;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use moeity_core::interrupt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::error::Result;

const BETWEEN_LOOKS: Duration = Duration::from_millis(50);

thread_local! {
    /// What a signal's handler has raised during this thread's wait.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

fn has_handler_raised() -> bool {
    if RAISED.with_borrow(Option::is_none) {
        RAISED.set(Python::try_attach(|py| py.check_signals().err()).flatten());
    }
    RAISED.with_borrow(Option::is_some)
}

/// Runs `work` without the GIL. Its waits run the handlers of signals, and end if one raises.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> moeity::Result<T> + Send,
) -> Result<T> {
    let done = py.detach(|| interrupt::allow(has_handler_raised, work));
    match RAISED.take() {
        Some(raised) => Err(raised.into()),
        None => Ok(done?),
    }
}

/// For `work` that waits inside another library: it gets a thread, which Ctrl-C leaves behind.
pub fn abandonable<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> moeity::Result<T> + Send + 'static,
) -> Result<T> {
    let (done, result) = mpsc::channel();
    let started = std::thread::Builder::new().spawn(move || drop(done.send(work())));
    started.map_err(PyErr::from)?;
    let ended = interruptible(py, move || {
        loop {
            match result.recv_timeout(BETWEEN_LOOKS) {
                Err(RecvTimeoutError::Timeout) if !has_handler_raised() => {}
                other => return other.ok().transpose(),
            }
        }
    })?;
    Ok(ended.ok_or_else(|| PyRuntimeError::new_err("a thread of moeity panicked"))?)
}

/// Drops something that waits for a device. A destructor cannot raise, so Ctrl-C is sent again.
pub fn drop_interruptibly(value: impl Send) {
    Python::try_attach(|py| {
        let under_way = PyErr::take(py);
        let end = || {
            drop(value);
            Ok(())
        };
        if interruptible(py, end).is_err() {
            // SAFETY: it has no precondition.
            unsafe { pyo3::ffi::PyErr_SetInterrupt() };
        }
        under_way.into_iter().for_each(|error| error.restore(py));
    });
}
