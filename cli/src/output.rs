//! Standard output: text for people, or one JSON document.

use std::fmt::Display;
use std::io::{ErrorKind, Write, stderr, stdout};

use serde::Serialize;

use crate::failure::{Failure, Result};

/// The only way to standard output, since `println!` panics on a closed pipe.
#[derive(Clone, Copy, clap::Args)]
pub struct Output {
    /// Print one JSON document instead of text
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    #[arg(skip)]
    to_stderr: bool,
}

impl Output {
    /// For when an output file takes standard output, which text for people would spoil.
    pub fn beside_a_file(self) -> Self {
        Self { to_stderr: !self.json, ..self }
    }

    /// Prints a command's one report, and ends it with a newline.
    pub fn print(self, report: &(impl Serialize + Display)) -> Result<()> {
        let text = match self.json {
            true => serde_json::to_string_pretty(report).map_err(Failure::other)?,
            false => report.to_string(),
        };
        self.write(&text)
    }

    /// Prints a line of a long command at once. Beside a JSON document it goes to standard error.
    pub fn progress(self, line: impl Display) -> Result<()> {
        Self { to_stderr: self.to_stderr || self.json, ..self }.write(&line.to_string())
    }

    fn write(self, text: &str) -> Result<()> {
        let out: &mut dyn Write = if self.to_stderr { &mut stderr() } else { &mut stdout().lock() };
        match writeln!(out, "{}", text.trim_end()).and_then(|()| out.flush()) {
            // A reader that has seen enough, like `head`, does not change the command's verdict.
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                Err(Failure::other(format!("cannot write to standard output: {error}")))
            }
            _ => Ok(()),
        }
    }
}
