//! `moeity report --merge`.

use std::fs::File;
use std::io;
use std::path::Path;

use moeity::profile::{TraceFile, align};
use moeity_formats::OutputFile;
use tempfile::{Builder, TempPath};

use super::inputs::Inputs;
use crate::failure::{Failure, Result};

pub struct MergedFile {
    file: TraceFile,
    /// A pipe or a device, and the draft that is copied to it, since SQLite needs a plain file.
    stream: Option<(OutputFile, TempPath)>,
}

impl MergedFile {
    pub fn new(path: &Path) -> Result<Self> {
        let output = OutputFile::new(path)?;
        if output.is_plain() {
            return Ok(Self { file: TraceFile::new(path)?, stream: None });
        }
        let draft = Builder::new().suffix(path.file_name().unwrap_or_default()).tempfile();
        let draft = draft.map_err(Failure::other)?.into_temp_path();
        Ok(Self { file: TraceFile::new(&*draft)?, stream: Some((output, draft)) })
    }

    /// Returns what is known of the clocks.
    pub fn write(self, inputs: &Inputs, nccl_names: bool) -> Result<String> {
        let mut traces = Vec::new();
        for path in &inputs.traces {
            traces.extend(TraceFile::read(path)?);
        }
        traces.sort_by_key(|trace| (trace.rank, trace.steps.first().map(|step| step.number)));
        // A rank's windows become one trace.
        traces.dedup_by(|later, earlier| {
            let is_same = later.rank == earlier.rank;
            if is_same {
                earlier.steps.append(&mut later.steps);
                earlier.lost = earlier.lost.saturating_add(later.lost);
                earlier.clock_error_ns = earlier.clock_error_ns.max(later.clock_error_ns);
            }
            is_same
        });
        let first = traces.first().ok_or_else(|| Failure::usage("--merge needs a trace"))?.rank;
        align(&mut traces);
        let file = if nccl_names { self.file.nccl_names() } else { self.file };
        inputs.recording.iter().fold(file, TraceFile::traffic).write(&traces)?;
        if let Some((stream, draft)) = self.stream {
            stream.write(|out| io::copy(&mut File::open(&draft)?, out).map(drop))?;
        }

        let errors: Option<Vec<_>> = traces.iter().map(|trace| trace.alignment_error_ns).collect();
        Ok(match errors.and_then(|errors| errors.into_iter().max()) {
            Some(ns) => {
                let us = ns.div_ceil(1000);
                format!("In the merged trace, every clock is within {us} µs of rank {first}'s.")
            }
            None => format!(
                "In the merged trace, a rank that shares no dispatch with rank {first} keeps its \
             host's clock."
            ),
        })
    }
}
