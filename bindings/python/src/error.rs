//! The library's errors as ordinary exceptions.

use moeity::Error;
use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::{PyErr, create_exception};

create_exception!(
    moeity,
    PeerLostError,
    PyRuntimeError,
    "Another rank gave up, or missed the deadline."
);
create_exception!(
    moeity,
    TooManyRoundsError,
    PyRuntimeError,
    "A batch needs more rounds than max_rounds."
);

pub type Result<T, E = Raised> = std::result::Result<T, E>;

/// An exception, which `?` makes from any of our errors.
pub struct Raised(PyErr);

pub fn invalid(argument: &'static str, reason: impl Into<String>) -> Raised {
    Error::invalid(argument, reason).into()
}

pub fn wrong_type(argument: &str, reason: impl std::fmt::Display) -> Raised {
    Raised(PyTypeError::new_err(format!("`{argument}` {reason}")))
}

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        // Two arguments have the names here that PyTorch's users expect.
        let message = error.to_string().replace("`output`", "`out`").replace("`input`", "`hidden`");
        Self(match error {
            Error::DType { .. } => PyTypeError::new_err(message),
            Error::Shape { .. }
            | Error::Limit { .. }
            | Error::Invalid { .. }
            | Error::Faults(_)
            | Error::Mismatch { .. } => PyValueError::new_err(message),
            Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
            Error::PeerLost { .. } => PeerLostError::new_err(message),
            Error::TooManyRounds { .. } => TooManyRoundsError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<moeity_formats::Error> for Raised {
    fn from(error: moeity_formats::Error) -> Self {
        Self(match error {
            moeity_formats::Error::Input { .. } => PyValueError::new_err(error.to_string()),
            _ => PyOSError::new_err(error.to_string()),
        })
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        raised.0
    }
}
