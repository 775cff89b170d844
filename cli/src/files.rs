//! The one check, before any work, that a command destroys none of its inputs or outputs.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use moeity_formats::{FileId, Model, OutputFile};

use crate::failure::{Failure, Result};

const STDOUT: &str = "/dev/stdout";

/// What a command will read and write.
#[derive(Default)]
pub struct Files {
    inputs: Vec<PathBuf>,
    outputs: Vec<Written>,
}

struct Written {
    flag: &'static str,
    path: PathBuf,
    /// Whether the command makes its directory if there is none.
    makes_directory: bool,
}

impl Files {
    pub fn reads(mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.inputs.extend(paths.into_iter().map(Into::into));
        self
    }

    /// A config, the directory that holds it, or a GGUF file with all its parts.
    pub fn reads_config(self, path: Option<&PathBuf>) -> Self {
        self.reads(path.map(|it| if it.is_dir() { it.join("config.json") } else { it.clone() }))
            .reads(path.into_iter().flat_map(|it| Model::gguf_files(it)))
    }

    pub fn writes(mut self, flag: &'static str, path: Option<&PathBuf>) -> Self {
        self.outputs.extend(path.map(|it| Written {
            flag,
            path: it.clone(),
            makes_directory: false,
        }));
        self
    }

    /// Files in a directory that the command makes if need be.
    pub fn writes_in(
        mut self,
        flag: &'static str,
        directory: &Path,
        names: impl IntoIterator<Item = String>,
    ) -> Self {
        let file = |name| Written { flag, path: directory.join(name), makes_directory: true };
        self.outputs.extend(names.into_iter().map(file));
        self
    }

    /// Leaves nothing on disk. Returns whether one of the outputs is standard output.
    pub fn check(mut self) -> Result<bool> {
        let (mut takes_stdout, mut is_listed) = (false, false);
        for output in &self.outputs {
            let file = output.probe()?;
            takes_stdout |= file.is_stdout();
            is_listed |=
                !file.is_plain() && FileId::of(&output.path) == FileId::of(STDOUT.as_ref());
        }
        if !is_listed && Path::new(STDOUT).is_file() {
            self = self.writes("standard output", Some(&STDOUT.into()));
        }
        let mut written = HashMap::new();
        for output in self.outputs.iter().filter(|output| !is_shareable(&output.path)) {
            if let Some(other) = written.insert(FileId::of(&output.path), output) {
                return Err(other.clash(output));
            }
        }
        for output in self.outputs.iter().filter(|output| output.makes_directory) {
            let mut missing = output.path.ancestors().skip(1).take_while(|it| !it.exists());
            if let Some(other) = missing.find_map(|it| written.get(&FileId::of(it))) {
                return Err(other.clash(output));
            }
        }
        for input in &self.inputs {
            if let Some(Written { flag, .. }) = written.get(&FileId::of(input)) {
                let input = input.display();
                return Err(Failure::usage(format!("{input} is both read and written, by {flag}")));
            }
        }
        Ok(takes_stdout)
    }
}

impl Written {
    /// Checks that it can be written.
    fn probe(&self) -> Result<OutputFile> {
        let mut first = &*self.path;
        if self.makes_directory {
            let is_missing = |it: &&Path| !it.exists() && !it.as_os_str().is_empty();
            first = self.path.ancestors().take_while(is_missing).last().unwrap_or(first);
            if let Some(parent) = first.parent().filter(|it| it.exists() && !it.is_dir()) {
                return Err(Failure::usage(format!("{} is not a directory", parent.display())));
            }
        }
        Ok(OutputFile::new(first)?)
    }

    fn clash(&self, other: &Self) -> Failure {
        let Self { flag, path, .. } = self;
        Failure::usage(format!("{} is written twice, by {flag} and {}", path.display(), other.flag))
    }
}

/// A terminal or `/dev/null` loses nothing by being used twice.
fn is_shareable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.file_type().is_char_device())
}
