//! Writes RPD's SQLite files, in schema 2.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use rusqlite::{Connection, Result, Transaction, params};

use super::{HOST, Header, Style, base_ns, is_leaf};
use crate::Trace;

pub(super) fn write(path: &Path, traces: &[Trace], style: &Style) -> Result<()> {
    let mut database = Connection::open(path)?;
    // The file is a draft until it is renamed, so it needs no journal.
    database.execute_batch("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;")?;
    let transaction = database.transaction()?;
    transaction.execute_batch(include_str!("rpd.sql"))?;
    let base = base_ns(traces);
    let headers = serde_json::json!(traces.iter().map(Header::of).collect::<Vec<_>>());
    let metadata =
        [("schema_version", 2.into()), ("base_time_ns", base.into()), ("moeity", headers)];
    for (tag, value) in metadata {
        let insert = "INSERT INTO rocpd_metadata (tag, value) VALUES (?, ?)";
        transaction.execute(insert, [tag, &value.to_string()])?;
    }
    let mut rows = Rows { transaction: &transaction, base, strings: HashMap::new() };
    traces.iter().try_for_each(|trace| rows.trace(trace, style))?;
    transaction.commit()?;
    database.close().map_err(|(_, error)| error)
}

struct Rows<'a> {
    transaction: &'a Transaction<'a>,
    base: u64,
    strings: HashMap<String, i64>,
}

impl Rows<'_> {
    fn insert(&self, statement: &str, values: impl rusqlite::Params) -> Result<i64> {
        self.transaction.prepare_cached(statement)?.insert(values)
    }

    fn string(&mut self, text: &str) -> Result<i64> {
        if let Some(&id) = self.strings.get(text) {
            return Ok(id);
        }
        let id = self.insert("INSERT INTO rocpd_string (string) VALUES (?)", [text])?;
        self.strings.insert(text.to_owned(), id);
        Ok(id)
    }

    fn since_base(&self, time: &Range<u64>) -> [u64; 2] {
        [time.start, time.end].map(|time| time.saturating_sub(self.base))
    }

    fn api(&mut self, rank: usize, time: &Range<u64>, name: &str, args: &str) -> Result<i64> {
        let ([start, end], name, args) =
            (self.since_base(time), self.string(name)?, self.string(args)?);
        self.insert(
            "INSERT INTO rocpd_api (pid, tid, start, end, apiName_id, args_id) \
             VALUES (?1, ?1, ?, ?, ?, ?)",
            params![HOST + rank, start, end, name, args],
        )
    }

    fn trace(&mut self, trace: &Trace, style: &Style) -> Result<()> {
        let (rank, kind, mut sequence) = (trace.rank, self.string("KernelExecution")?, 0);
        for step in &trace.steps {
            self.api(rank, &step.queued, "UserMarker", &format!("ProfilerStep#{}", step.number))?;
            for (index, span) in step.spans.iter().enumerate() {
                if let Some(queued) = &span.queued {
                    self.api(rank, queued, "UserMarker", &span.tag)?;
                }
                if !is_leaf(&step.spans, index) {
                    continue;
                }
                let host = span.queued.as_ref().unwrap_or(&step.queued);
                let launch = host.start + 1..(host.start + 500).min(host.end).max(host.start + 1);
                let api = self.api(rank, &launch, "hipLaunchKernel", "")?;
                let ([start, end], name) =
                    (self.since_base(&span.time), self.string(&style.kernel_name(span))?);
                let op = self.insert(
                    "INSERT INTO rocpd_op (gpuId, queueId, sequenceId, start, end, description_id, \
                     opType_id) VALUES (?, 0, ?, ?, ?, ?, ?)",
                    params![rank, sequence, start, end, name, kind],
                )?;
                self.insert("INSERT INTO rocpd_api_ops (api_id, op_id) VALUES (?, ?)", [api, op])?;
                sequence += 1;
            }
        }
        Ok(())
    }
}
