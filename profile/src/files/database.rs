//! Reads SQLite: RPD's schemas 2 and 3, and rocprofv3's database.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use rusqlite::{Connection, OpenFlags};

use super::FileError;
use super::rocprof::{self, Dispatch};

const DISPATCHES: &str = "rocpd_kernel_dispatch";

/// What RPD recorded. A thread is its process's id and its own.
pub(crate) enum Row<'a> {
    Operation { id: u64, dispatch: Dispatch<'a>, is_copy: bool },
    Launch { operation: u64, thread: [u64; 2], ns: f64 },
    Marker { name: &'a str, thread: [u64; 2], ns: Range<f64> },
}

pub(crate) struct Database<'a> {
    path: &'a Path,
    connection: Connection,
    /// Only these are read, since a view could compute for ever.
    tables: BTreeSet<String>,
}

impl<'a> Database<'a> {
    /// Opens `file`, which errors call `path`.
    pub fn open(path: &'a Path, file: &Path) -> Result<Self, FileError> {
        let damaged = |error| damaged(path, error);
        let connection =
            Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY).map_err(damaged)?;
        // SQLite misses whole pages, but reads a part of one as if the rest were zeros.
        let page = connection.query_row("PRAGMA page_size", [], |it| it.get(0)).map_err(damaged)?;
        if file.metadata().is_ok_and(|file| !file.len().is_multiple_of(page)) {
            return Err(FileError::input(path, "is truncated: it ends within a page"));
        }
        let tables = connection
            .prepare("SELECT name FROM sqlite_master WHERE type = 'table'")
            .and_then(|mut names| names.query_map([], |row| row.get(0))?.collect())
            .map_err(damaged)?;
        Ok(Self { path, connection, tables })
    }

    pub fn is_rpd(&self) -> bool {
        self.has(&["rocpd_op", "rocpd_string"])
    }

    pub fn read_rpd(
        &self,
        sink: &mut dyn FnMut(Row<'_>) -> Result<(), String>,
    ) -> Result<(), FileError> {
        let operations = "SELECT CAST(coalesce(nullif(description.string, ''), kind.string, '') \
            AS BLOB), rocpd_op.rowid, gpuId, start, end, \
            coalesce(kind.string LIKE 'Copy%' OR kind.string LIKE 'Fill%', 0) FROM rocpd_op \
            LEFT JOIN rocpd_string description ON description.id = description_id \
            LEFT JOIN rocpd_string kind ON kind.id = opType_id";
        self.for_each(operations, |name, [id, gpu, start, end, is_copy]| {
            let dispatch = Dispatch { gpu: gpu as u64, name, ns: start..end };
            sink(Row::Operation { id: id as u64, dispatch, is_copy: is_copy != 0.0 })
        })?;
        if !self.has(&["rocpd_api", "rocpd_api_ops"]) {
            return Ok(());
        }
        let launches = "SELECT x'', op_id, pid, tid, start FROM rocpd_api_ops \
            JOIN rocpd_api ON rocpd_api.id = api_id";
        self.for_each(launches, |_, [operation, process, thread, ns]| {
            let thread = [process as u64, thread as u64];
            sink(Row::Launch { operation: operation as u64, thread, ns })
        })?;
        let labels = if self.has(&["rocpd_ustring"]) { "rocpd_ustring" } else { "rocpd_string" };
        let markers = format!(
            "SELECT CAST(coalesce(label.string, '') AS BLOB), pid, tid, start, end FROM rocpd_api \
             JOIN rocpd_string kind ON kind.id = apiName_id \
             JOIN {labels} label ON label.id = args_id WHERE kind.string = 'UserMarker'"
        );
        self.for_each(&markers, |name, [process, thread, start, end]| {
            sink(Row::Marker { name, thread: [process as u64, thread as u64], ns: start..end })
        })
    }

    /// Each process has its own tables, whose names end in its id.
    pub fn read_rocprof(&self, sink: &mut rocprof::Sink<'_>) -> Result<(), FileError> {
        let endings = self.tables.iter().filter_map(|table| table.strip_prefix(DISPATCHES));
        let pairs =
            endings.map(|it| [DISPATCHES, "rocpd_info_kernel_symbol"].map(|a| a.to_owned() + it));
        let pairs = Vec::from_iter(pairs.filter(|[_, symbols]| self.tables.contains(symbols)));
        if pairs.is_empty() {
            let reason = "it is SQLite without RPD's tables or rocprofv3's";
            return Err(FileError::foreign(self.path, reason));
        }
        for pair in pairs {
            let [dispatches, symbols] = pair.map(|it| format!("\"{}\"", it.replace('"', "\"\"")));
            let query = format!(
                "SELECT CAST(coalesce(symbol.display_name, '') AS BLOB), run.agent_id, run.start, \
                 run.end FROM {dispatches} run LEFT JOIN {symbols} symbol ON symbol.id = run.kernel_id"
            );
            if let Err(error) = self.connection.prepare(&query) {
                let advice = "is of another schema; convert it with `rocpd convert -f csv`";
                let cause = error.to_string();
                return Err(FileError::input(self.path, format!("{advice} ({cause:.40})")));
            }
            self.for_each(&query, |name, [gpu, start, end]| {
                sink(Dispatch { gpu: gpu as u64, name, ns: start..end })
            })?;
        }
        Ok(())
    }

    fn has(&self, tables: &[&str]) -> bool {
        tables.iter().all(|&table| self.tables.contains(table))
    }

    /// Visits the rows of a query that gives a name and then numbers.
    fn for_each<const N: usize>(
        &self,
        query: &str,
        mut visit: impl FnMut(&str, [f64; N]) -> Result<(), String>,
    ) -> Result<(), FileError> {
        let damaged = |error| damaged(self.path, error);
        let mut statement = self.connection.prepare(query).map_err(damaged)?;
        let mut rows = statement.query([]).map_err(damaged)?;
        while let Some(row) = rows.next().map_err(damaged)? {
            let (name, numbers) = fields(row).map_err(damaged)?;
            visit(&name, numbers).map_err(|why| FileError::damaged(self.path, why))?;
        }
        Ok(())
    }
}

fn fields<'a, const N: usize>(
    row: &'a rusqlite::Row<'_>,
) -> rusqlite::Result<(Cow<'a, str>, [f64; N])> {
    let mut numbers = [0.0; N];
    for (at, number) in numbers.iter_mut().enumerate() {
        *number = row.get::<_, f64>(at + 1)?.clamp(-1e19, 1e19);
    }
    Ok((String::from_utf8_lossy(row.get_ref(0)?.as_bytes()?), numbers))
}

fn damaged(path: &Path, error: rusqlite::Error) -> FileError {
    FileError::input(path, format!("is a truncated or damaged database: {error}"))
}
