//! rocprofv3's `kernel_trace.csv`.

use std::io::Read;
use std::path::Path;

use csv::{ByteRecord, ErrorKind, ReaderBuilder, Trim};

use super::{Dispatch, Sink};
use crate::files::{FileError, unreadable};

/// `Kind` tells it from the table of counters, which has a kernel once for each counter.
const COLUMNS: [&str; 5] = ["Kind", "Agent_Id", "Kernel_Name", "Start_Timestamp", "End_Timestamp"];

pub(crate) fn read(path: &Path, reader: impl Read, sink: &mut Sink<'_>) -> Result<(), FileError> {
    let explain = |error: csv::Error| match error.kind() {
        ErrorKind::Io(cause) => unreadable(path, cause),
        _ => FileError::input(path, format!("is truncated or damaged: {error}")),
    };
    let mut table = ReaderBuilder::new().trim(Trim::All).flexible(true).from_reader(reader);
    let (header, mut places) = (table.byte_headers().map_err(explain)?, [0; COLUMNS.len()]);
    for (place, column) in places.iter_mut().zip(COLUMNS) {
        let found = header.iter().position(|it| it.eq_ignore_ascii_case(column.as_bytes()));
        let lack = format!("it lacks the column `{column}` of rocprofv3's comma-separated kernels");
        *place = found.ok_or_else(|| FileError::foreign(path, lack))?;
    }
    let (width, mut row) = (header.len(), ByteRecord::new());
    while table.read_byte_record(&mut row).map_err(explain)? {
        let line = row.position().map_or(0, |it| it.line());
        if row.iter().all(<[u8]>::is_empty) {
            continue;
        } else if row.len() != width {
            let why = format!("line {line} has {} fields, not {width}", row.len());
            return Err(FileError::input(path, format!("is truncated or damaged: {why}")));
        }
        let [_, agent, name, start, end] = places.map(|at| String::from_utf8_lossy(&row[at]));
        let mut add = || {
            let gpu = number(agent.trim_start_matches(|it: char| !it.is_ascii_digit()))? as u64;
            sink(Dispatch { gpu, name: &name, ns: number(&start)?..number(&end)? })
        };
        add().map_err(|why| FileError::damaged(path, format!("{why}, in line {line}")))?;
    }
    Ok(())
}

/// A spreadsheet's `1.61E+15` has lost the digits that tell a kernel's start from its end.
fn number(text: &str) -> Result<f64, String> {
    let is_plain = text.bytes().all(|it| it.is_ascii_digit() || it == b'.');
    let number = text.parse().ok().filter(|&it: &f64| is_plain && it < 1e20);
    number.ok_or_else(|| format!("`{text:.40}` is not a number written out in digits"))
}
