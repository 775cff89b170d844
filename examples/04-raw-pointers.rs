//! Works on an engine's own memory and stream, given as the numbers that a C interface would pass.

use moeity::*;

/// Counts `tokens` × 2 ids (i64) into 4 counts (i32).
///
/// # Safety
///
/// `stream` and both arrays are of the plan's device, and stay valid until the work has run.
unsafe fn count(moe: &Moe, stream: u64, ids: u64, tokens: usize, counts: u64) -> Result<()> {
    // SAFETY: the caller's promise. None of the three allocates, so each call can make them.
    let (stream, ids, counts) = unsafe {
        (
            moe.backend().borrow_stream(stream),
            View::from_raw(ids, DType::I64, tokens, 2, 2)?,
            ViewMut::from_raw(counts, DType::I32, 1, 4, 4)?,
        )
    };
    moe.sort(&stream, ids, None, Sort::new(Layout::sorted()).counts(counts))
}

fn main() -> Result<()> {
    let backend = backend::auto()?;
    let moe = Moe::plan(&backend, &Spec::new(4, 2))?;

    // These stand for the engine's CUstream or hipStream_t, and its tensors.
    let stream = backend.stream()?;
    let ids = Buffer::from_slice(&stream, &[0_i64, 3, 3, 1, -1, -1])?;
    let counts = Buffer::new(&stream, 16)?;
    let address = |buffer: &Buffer| buffer.view(DType::U8, 1, 1).map(|view| view.address());
    // SAFETY: all three live until `to_vec` has waited for the stream.
    unsafe { count(&moe, stream.handle(), address(&ids)?, 3, address(&counts)?) }?;

    let counts = counts.to_vec::<i32>()?;
    println!("rows of each expert: {counts:?}");
    assert_eq!(counts, [1, 1, 0, 2]);
    Ok(())
}
