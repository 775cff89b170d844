//! Why a command stops, and with which exit status.

use std::fmt::{self, Display};
use std::io::Write;
use std::process::ExitCode;

use moeity::Error;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    status: u8,
    is_echo: bool,
    message: String,
}

impl Failure {
    /// Bad usage or input: status 2.
    pub fn usage(message: impl Display) -> Self {
        Self { status: 2, ..Self::other(message) }
    }

    /// Any other failure: status 1.
    pub fn other(message: impl Display) -> Self {
        Self { status: 1, is_echo: false, message: message.to_string() }
    }

    /// A rank's failure that may only follow from another's.
    pub fn echo(message: impl Display) -> Self {
        Self { is_echo: true, ..Self::other(message) }
    }

    pub fn is_echo(&self) -> bool {
        self.is_echo
    }

    pub fn report(self) -> ExitCode {
        tell("error", &self.message);
        ExitCode::from(self.status)
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::DType { .. }
            | Error::Shape { .. }
            | Error::Limit { .. }
            | Error::Invalid { .. } => Self::usage(error),
            Error::PeerLost { .. } | Error::PeerFailed { .. } => Self::echo(error),
            _ => Self::other(error),
        }
    }
}

impl From<moeity_formats::Error> for Failure {
    fn from(error: moeity_formats::Error) -> Self {
        match error {
            moeity_formats::Error::Input { .. } => Self::usage(error),
            _ => Self::other(error),
        }
    }
}

/// Notes something odd that does not stop the command.
pub fn warn(message: impl Display) {
    tell("warning", message);
}

fn tell(kind: &str, message: impl Display) {
    // `eprintln!` would panic on a closed pipe, and let other ranks' processes into the line.
    let _ = std::io::stderr().write_all(format!("{kind}: {message}\n").as_bytes());
}
