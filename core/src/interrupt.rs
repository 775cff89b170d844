//! Ending a thread's waits early, as Ctrl-C does. For our own crates; it may change in any release.
#![doc(hidden)]

use std::cell::Cell;
use std::time::Duration;

use crate::host::flags::Backoff;
use crate::{Error, Result};

/// A device is polled this long without sleeping, as its driver would do.
const AWAKE: Duration = Duration::from_millis(10);

type Question = Option<fn() -> bool>;

thread_local! {
    static SHOULD_STOP: Cell<Question> = const { Cell::new(None) };
}

/// Runs `work`, whose long waits ask `should_stop` now and then, and fail once it says so.
pub fn allow<T>(should_stop: fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(Question);
    impl Drop for Restore {
        fn drop(&mut self) {
            SHOULD_STOP.set(self.0);
        }
    }
    let _outer = Restore(SHOULD_STOP.replace(Some(should_stop)));
    work()
}

pub(crate) fn is_requested() -> bool {
    SHOULD_STOP.get().is_some_and(|should_stop| should_stop())
}

/// What an interrupted wait returns.
pub fn error() -> Error {
    Error::invalid("wait", "was interrupted")
}

/// Comes before a wait that nothing can end. Inside [`allow`] it polls until that would not block;
/// elsewhere it does nothing.
pub fn poll(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    if SHOULD_STOP.get().is_none() {
        return Ok(());
    }
    let mut backoff = Backoff::start();
    while !is_done()? {
        if backoff.is_interrupted() {
            return Err(error());
        } else if backoff.waited() < AWAKE {
            backoff.pause_awake();
        } else {
            backoff.pause();
        }
    }
    Ok(())
}
