//! moeity's own recording: a safetensors file, whose tensors `docs/files.md` lists.

use std::io::{self, Write};
use std::path::Path;

use moeity_core::limits::MAX_EXPERT_SLOTS;
use moeity_core::{Counts, Pass, PassKind, Recording, TokenRoutes};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use crate::table::{MAX_TABLE, Table};
use crate::{Error, OutputFile, Result, TensorFile, tensor_file};

const IN_MEMORY: &str = "the recording";
const VERSION_KEY: &str = "moeity_recording_version";
const VERSION: u32 = 1;
const TOTALS: [&str; 3] = ["logical_count", "physical_count", "rank_count"];
const PASSES: [&str; 3] = ["pass_logical_count", "pass_physical_count", "pass_rank_count"];
const IDS: [&str; 2] = ["token_logical_ids", "token_physical_ids"];

fn tables<T>(counts: &Counts<T>) -> [&[T]; 3] {
    [&counts.logical, &counts.physical, &counts.by_rank]
}

fn tables_mut<T>(counts: &mut Counts<T>) -> [&mut Vec<T>; 3] {
    [&mut counts.logical, &mut counts.physical, &mut counts.by_rank]
}

/// A tensor to write. Each value's low bytes are stored.
struct Column<'a> {
    name: &'static str,
    dtype: Dtype,
    shape: Vec<usize>,
    values: Box<dyn Iterator<Item = u64> + 'a>,
}

impl OutputFile {
    /// Writes all of `recording`.
    pub fn write_recording(self, recording: &Recording) -> Result<()> {
        recording.validate().map_err(|cause| self.error(cause))?;
        self.write(|file| write(file, columns(recording)))
    }
}

fn columns<'a>(it: &'a Recording) -> Vec<Column<'a>> {
    let mut columns = Vec::new();
    let mut add = |name, dtype, shape: &[usize], values: Box<dyn Iterator<Item = u64> + 'a>| {
        columns.push(Column { name, dtype, shape: shape.to_vec(), values });
    };
    let passes = it.passes.len();
    for (table, cols) in [it.experts, it.slots, it.ranks].into_iter().enumerate() {
        let totals = tables(&it.totals)[table].iter().copied();
        add(TOTALS[table], Dtype::U64, &[it.layers, cols], Box::new(totals));
        let counts = it.passes.iter().flat_map(move |pass| tables(&pass.counts)[table]);
        let dtype = match counts.clone().max() {
            None | Some(..=0xff) => Dtype::U8,
            Some(..=0xffff) => Dtype::U16,
            Some(_) => Dtype::U32,
        };
        add(PASSES[table], dtype, &[passes, it.layers, cols], Box::new(counts.map(|&n| n.into())));
    }
    add("traffic", Dtype::U64, &[it.ranks, it.ranks], Box::new(it.traffic.iter().copied()));
    add("pass_number", Dtype::U64, &[passes], Box::new(it.passes.iter().map(|pass| pass.number)));
    add("pass_kind", Dtype::U8, &[passes], Box::new(it.passes.iter().map(|pass| pass.kind as u64)));
    add("overwritten_passes", Dtype::U64, &[], Box::new([it.overwritten_passes].into_iter()));
    add("dropped_tokens", Dtype::U64, &[], Box::new([it.dropped_tokens].into_iter()));

    let tokens = |run: &TokenRoutes| run.logical.len().checked_div(it.ids_per_token).unwrap_or(0);
    let shape = [it.tokens.iter().map(tokens).sum(), it.ids_per_token];
    let run =
        move |run: &TokenRoutes| [run.rank as u64, run.pass, run.layer as u64, tokens(run) as u64];
    add("token_runs", Dtype::U64, &[it.tokens.len(), 4], Box::new(it.tokens.iter().flat_map(run)));
    for (table, name) in IDS.into_iter().enumerate() {
        let ids = it.tokens.iter().flat_map(move |run| [&run.logical, &run.physical][table]);
        add(name, Dtype::I16, &shape, Box::new(ids.map(|&id| id as u64)));
    }
    columns
}

fn write(file: &mut dyn Write, mut columns: Vec<Column>) -> io::Result<()> {
    // Wider types first keeps every tensor aligned.
    columns.sort_by_key(|column| std::cmp::Reverse(column.dtype.bitsize()));
    let mut end = 0;
    let entries = columns.iter().map(|Column { name, dtype, shape, .. }| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let info = TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets: (start, end) };
        (name.to_string(), info)
    });
    let version = (VERSION_KEY.to_owned(), VERSION.to_string());
    tensor_file::write_header(file, Some(version), entries.collect())?;
    let mut buffered = io::BufWriter::with_capacity(1 << 16, file);
    for mut column in columns {
        let size = column.dtype.bitsize() / 8;
        column.values.try_for_each(|value| buffered.write_all(&value.to_le_bytes()[..size]))?;
    }
    buffered.flush()
}

/// Reads a file that [`OutputFile::write_recording`] wrote, in this version or an earlier one.
pub fn read_recording(path: impl AsRef<Path>) -> Result<Recording> {
    read(TensorFile::open_or_unpack(path.as_ref())?)
}

/// The bytes of a recording's file, to send to another rank.
pub fn recording_to_bytes(recording: &Recording) -> Result<Vec<u8>> {
    recording.validate().map_err(|cause| Error::input(IN_MEMORY, cause))?;
    let mut bytes = Vec::new();
    write(&mut bytes, columns(recording)).map_err(|cause| Error::input(IN_MEMORY, cause))?;
    Ok(bytes)
}

/// Reads what [`recording_to_bytes`] gave.
pub fn recording_from_bytes(bytes: Vec<u8>) -> Result<Recording> {
    read(TensorFile::from_bytes(IN_MEMORY, bytes)?)
}

fn read(file: TensorFile) -> Result<Recording> {
    check_version(&file)?;
    let [layers, experts] = shape(&file, TOTALS[0])?;
    let ([_, slots], [_, ranks]) = (shape(&file, TOTALS[1])?, shape(&file, TOTALS[2])?);
    let mut it = Recording::new(layers, experts, slots, ranks).map_err(|why| file.error(why))?;
    let [passes] = shape(&file, "pass_number")?;
    let mut counts = Vec::new();
    for (table, cols) in [experts, slots, ranks].into_iter().enumerate() {
        *tables_mut(&mut it.totals)[table] =
            values(&file, TOTALS[table], &[layers, cols], 8)?.collect();
        counts.push((values(&file, PASSES[table], &[passes, layers, cols], 4)?, layers * cols));
    }
    let kinds = values(&file, "pass_kind", &[passes], 1)?;
    for (number, kind) in values(&file, "pass_number", &[passes], 8)?.zip(kinds) {
        let mut pass = Pass::default();
        pass.number = number;
        pass.kind = PassKind::from_code(kind as u32)
            .ok_or_else(|| file.error(format!("`pass_kind` has the unknown kind {kind}")))?;
        for (table, (values, len)) in tables_mut(&mut pass.counts).into_iter().zip(&mut counts) {
            table.extend(values.take(*len).map(|count| count as u32));
        }
        it.passes.push(pass);
    }
    it.traffic = values(&file, "traffic", &[ranks, ranks], 8)?.collect();
    it.overwritten_passes = values(&file, "overwritten_passes", &[], 8)?.sum();
    it.dropped_tokens = values(&file, "dropped_tokens", &[], 8)?.sum();
    (it.ids_per_token, it.tokens) = tokens(&file)?;
    it.validate().map_err(|cause| file.error(cause))?;
    Ok(it)
}

fn tokens(file: &TensorFile) -> Result<(usize, Vec<TokenRoutes>)> {
    let ([tokens, per_token], [runs, _]) = (shape(file, IDS[0])?, shape(file, "token_runs")?);
    let runs: Vec<_> = values(file, "token_runs", &[runs, 4], 8)?.collect();
    let runs = runs.as_chunks::<4>().0;
    if runs.iter().map(|run| u128::from(run[3])).sum::<u128>() != tokens as u128 {
        return Err(file.error(format!("`token_runs` does not add up to its {tokens} tokens")));
    }
    let ids = |name| values(file, name, &[tokens, per_token], 2).map(|it| it.map(|id| id as i16));
    let (mut logical, mut physical) = (ids(IDS[0])?, ids(IDS[1])?);
    let routes = runs.iter().map(|&[rank, pass, layer, tokens]| {
        let mut routes = TokenRoutes::default();
        (routes.rank, routes.pass, routes.layer) = (rank as usize, pass, layer as usize);
        routes.logical = logical.by_ref().take(tokens as usize * per_token).collect();
        routes.physical = physical.by_ref().take(routes.logical.len()).collect();
        routes
    });
    Ok((per_token, routes.collect()))
}

pub(crate) fn is_recording(file: &TensorFile) -> bool {
    file.note(VERSION_KEY).is_some()
}

/// Touches nothing else of the file.
pub(crate) fn logical_totals(file: &TensorFile) -> Result<Table> {
    check_version(file)?;
    let [rows, cols] = shape(file, TOTALS[0])?;
    if cols > MAX_EXPERT_SLOTS || rows.saturating_mul(cols) > MAX_TABLE {
        return Err(
            file.error(format!("`logical_count` has shape [{rows}, {cols}], which is too large"))
        );
    }
    let values = values(file, TOTALS[0], &[rows, cols], 8)?.map(|count| count as f64).collect();
    Ok(Table { rows, cols, values })
}

fn check_version(file: &TensorFile) -> Result<()> {
    let Some(version) = file.note(VERSION_KEY) else {
        return Err(file.error(format!("is not a moeity recording: it has no `{VERSION_KEY}`")));
    };
    match version.parse() {
        Ok(1..=VERSION) => Ok(()),
        _ => Err(file.error(format!(
            "is a recording of version {version:.20}, but this moeity reads only version {VERSION}; \
             a later moeity may read it"
        ))),
    }
}

fn shape<const N: usize>(file: &TensorFile, name: &str) -> Result<[usize; N]> {
    let shape = &file.raw(name)?.0.shape[..];
    let fault = |_| file.error(format!("`{name}` has shape {shape:?}, expected {N} dimensions"));
    shape.try_into().map_err(fault)
}

/// The bits of each element: of ids, or of unsigned counts of at most `widest` bytes.
fn values<'a>(
    file: &'a TensorFile,
    name: &str,
    shape: &[usize],
    widest: usize,
) -> Result<impl Iterator<Item = u64> + use<'a>> {
    let (TensorInfo { dtype, shape: found, .. }, bytes) = file.raw(name)?;
    let size = dtype.bitsize() / 8;
    let is_allowed = match IDS.contains(&name) {
        true => *dtype == Dtype::I16,
        false => {
            matches!(dtype, Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64) && size <= widest
        }
    };
    if !is_allowed {
        return Err(file.error(format!("`{name}` has type {dtype}, which no recording gives it")));
    } else if found != shape {
        return Err(file.error(format!("`{name}` has shape {found:?}, expected {shape:?}")));
    }
    let bits = |element: &[u8]| element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
    Ok(bytes.chunks_exact(size).map(bits))
}
