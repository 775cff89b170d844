//! Deadlines for tests in which one rank stays silent.

use std::time::Duration;

/// Runs `attempt` with a short deadline, and with a longer one whenever it returns an error.
///
/// The test has to wait the deadline out, yet on a busy machine a live rank can miss a short one.
/// An attempt returns an error for that alone, and fails in another way for anything else.
pub fn patiently<T, E>(mut attempt: impl FnMut(Duration) -> Result<T, E>) -> Result<T, E> {
    attempt(Duration::from_secs(1))
        .or_else(|_| attempt(Duration::from_secs(8)))
        .or_else(|_| attempt(Duration::from_secs(60)))
}
