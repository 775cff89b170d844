//! Offsets that do not fit 32 bits.

use moeity_core::limits::MAX_ROWS;
use moeity_core::{
    Buffer, Combine, DType, Error, Layout, Moe, Permute, Router, ScaleLayout, Sort, Spec, Stream,
    bf16,
};

use super::combine::Combining;
use super::permute::{Permuting, Scales};
use super::route::Routing;
use crate::context::{Checked, Context, Stop, each, ensure, expect};
use crate::device::Relocation;
use crate::job::{Job, Role};
use crate::tensor::Tensor;
use crate::values::{Holes, Skew, Values};

/// The last row of a spread operand starts beyond this byte.
const FAR: usize = 1 << 32;

fn allocate(stream: &Stream, bytes: usize) -> Checked<Buffer> {
    Buffer::new(stream, bytes).map_err(|error| match error {
        Error::OutOfMemory { .. } => Stop::Skipped(error.to_string()),
        error => error.into(),
    })
}

/// Runs each stage with each of its strided operands in turn spread over 4 GiB of `owner`'s
/// memory, of which only the rows are touched.
pub(super) fn spread_rows(context: &Context, owner: &Stream) -> Checked {
    // Whole strides for nine rows or more.
    let mut memory = allocate(owner, FAR + FAR / 8 + 4096)?;
    let permuting = Permuting::new(2, 9, 640, context.seed);
    let quantized = Scales::Quantize(DType::F8E4M3Fn, ScaleLayout::RowMajor);
    let carried = Scales::Carry { dtype: DType::U8, columns: 20, column_major: true };
    let jobs = [
        Routing::new(Spec::new(60, 4).router(Router::softmax()), 19, context.seed).job(),
        Permuting { scales: quantized, ..permuting.clone() }.job(),
        Permuting { input: (DType::U8, Values::Bits), scales: carried, ..permuting.clone() }.job(),
        permuting.job(),
        Combining::new(2, 9, 640, context.seed).with_every_term().job(),
    ];
    let jobs = jobs.into_iter().chain(super::multiply::small_jobs(context.seed));
    jobs.into_iter().try_for_each(|job| {
        let strided = job.operands.iter().filter(|operand| operand.strided);
        each(strided.map(|operand| (job.call, operand.name)), |&(_, name)| {
            spread_operand(context, &job, name, &mut memory)
        })
    })
}

fn spread_operand(context: &Context, job: &Job, name: &str, memory: &mut Buffer) -> Checked {
    let (owner, tensor) = (memory.stream().clone(), job.get(name));
    let (dtype, rows, cols) = tensor.shape();
    let stride = (FAR / (rows - 1) + 1).next_multiple_of(16) / dtype.size();
    let mut view = memory.view_mut(dtype, rows, stride)?.slice_cols(0..cols)?;
    owner.write(view.reborrow(), &tensor.bytes)?;
    let relocation = Relocation { name, address: view.as_view().address(), stride };
    // SAFETY: the rows are those of `view`, which is not used meanwhile, in memory that the caller
    // chose for the device to reach.
    let mut found = unsafe { context.device.run_relocated(job, Some(relocation)) }?;
    for output in found.outputs.iter_mut().filter(|o| o.name == name && o.role != Role::Input) {
        output.tensor.bytes = owner.read(view.as_view())?;
    }
    found.same_as(&context.device.run(job)?, "the contiguous operand")
}

/// Like `broke::huge_row_stride`, in the backend's own memory.
pub fn huge_row_stride(context: &Context) -> Checked {
    spread_rows(context, &context.device.stream)
}

/// Two tokens go to rows at both ends of 2³¹ − 1, and come back.
pub fn row_limit(context: &Context) -> Checked {
    let stream = &context.device.stream;
    let moe = Moe::plan(stream.backend(), &Spec::new(2, 2))?;
    let (per_token, per_slot) = ((DType::BF16, 2, 1), |dtype| (dtype, 2, 2));
    let words = per_slot(DType::I32);
    let shapes = [(DType::BF16, MAX_ROWS, 1), per_token, words, words, per_slot(DType::F32)];
    let mut memory = allocate(stream, Buffer::bytes_for(&shapes))?;
    let [mut rows, mut tokens, mut positions, mut ids, mut weights] = memory.split(shapes)?;
    let last = MAX_ROWS as i32 - 1;
    stream.write(tokens.reborrow(), &[3.0, 5.0].map(bf16::from_f32))?;
    stream.write(positions.reborrow(), &[0, last - 1, 1 << 30, last])?;
    stream.write(ids.reborrow(), &[0, 1, 0, 1])?;
    stream.write(weights.reborrow(), &[1_f32, 2.0, 3.0, 4.0])?;
    let (positions, ids, weights) = (positions.as_view(), ids.as_view(), weights.as_view());
    context.device.submit(|stream| {
        moe.permute(stream, Permute::new(tokens.as_view(), positions, rows.reborrow()))?;
        let combine = Combine::permuted(rows.as_view(), positions, ids, weights, tokens.reborrow());
        moe.combine(stream, combine)
    })?;
    let last_rows = stream.read(rows.as_view().slice_rows(MAX_ROWS - 2..MAX_ROWS)?)?;
    expect("the last rows", last_rows, [3.0, 5.0].map(bf16::from_f32).into())?;
    expect("the sums", stream.read(tokens.as_view())?, [9.0, 35.0].map(bf16::from_f32).into())
}

/// 38,000 tokens of 7,168 bf16, top-8: 4.36 GB of rows.
pub fn long_prefill(context: &Context) -> Checked {
    const TOKENS: usize = 38_000;
    const TOP_K: usize = 8;
    const HIDDEN: usize = 7168;
    const ROWS: usize = TOKENS * TOP_K;
    const ROW_BYTES: usize = 2 * HIDDEN;
    /// Rows in one transfer.
    const RUN: usize = 1000;

    let (device, rng) = (&context.device, &mut context.rng());
    let stream = &device.stream;
    let moe = Moe::plan(device.backend(), &Spec::new(256, TOP_K))?;
    let slots = |dtype| (dtype, TOKENS, TOP_K);
    let shapes = [
        (DType::BF16, TOKENS, HIDDEN),
        (DType::BF16, ROWS, HIDDEN),
        slots(DType::I32),
        slots(DType::F32),
        slots(DType::I32),
        (DType::I32, 1, ROWS),
        (DType::U8, 1, moe.sort_scratch_bytes(TOKENS)),
    ];
    let mut memory = allocate(stream, Buffer::bytes_for(&shapes))?;
    let [mut tokens, mut rows, mut ids, mut weights, mut positions, mut indices, scratch] =
        memory.split(shapes)?;

    // Token t is a window from element t of one long random row.
    let source = Values::Normal.tensor(rng, (DType::BF16, 1, TOKENS + HIDDEN)).bytes;
    let token = |token: usize| &source[2 * token..][..ROW_BYTES];
    for start in (0..TOKENS).step_by(RUN) {
        let run = Vec::from_iter((start..start + RUN).map(token)).concat();
        stream.write(tokens.reborrow().slice_rows(start..start + RUN)?, &run)?;
    }
    stream.write(
        ids.reborrow(),
        &Skew::Uniform.ids(rng, slots(DType::I32), 256, Holes::None).bytes,
    )?;
    stream.write(weights.reborrow(), &Tensor::from_floats(slots(DType::F32), |_, _| 0.25).bytes)?;
    let (ids, weights) = (ids.as_view(), weights.as_view());

    device.submit(|stream| {
        let sort = Sort::new(Layout::sorted()).positions(positions.reborrow());
        moe.sort(stream, ids, None, sort.indices(indices.reborrow()).scratch(scratch))?;
        let positions = positions.as_view();
        moe.permute(stream, Permute::new(tokens.as_view(), positions, rows.reborrow()))?;
        let combine = Combine::permuted(rows.as_view(), positions, ids, weights, tokens.reborrow());
        moe.combine(stream, combine)
    })?;

    let indices = stream.read::<i32>(indices.as_view())?;
    for start in (0..ROWS).step_by(RUN) {
        let run = stream.read::<u8>(rows.as_view().slice_rows(start..start + RUN)?)?;
        for (row, bytes) in (start..).zip(run.chunks(ROW_BYTES)) {
            let owner = indices[row] as usize / TOP_K;
            ensure!(owner < TOKENS && bytes == token(owner), "row {row} is not token {owner}");
        }
    }
    // Eight quarters of a token, which sum exactly.
    let source =
        Tensor { dtype: DType::BF16, rows: 1, cols: TOKENS + HIDDEN, bytes: source.clone() };
    let doubled = Tensor::from_floats(source.shape(), |_, i| 2.0 * source.float(i)).bytes;
    for start in (0..TOKENS).step_by(RUN) {
        let run = stream.read::<u8>(tokens.as_view().slice_rows(start..start + RUN)?)?;
        for (token, bytes) in (start..).zip(run.chunks(ROW_BYTES)) {
            ensure!(bytes == &doubled[2 * token..][..ROW_BYTES], "token {token} has a wrong sum");
        }
    }
    Ok(())
}
