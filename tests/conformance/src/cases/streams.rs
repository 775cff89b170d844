//! Streams that wait for one another.

use moeity_core::{Buffer, DType, Event, Result, Stream, View, ViewMut};

use crate::context::{Checked, Context, Stop, expect};

const WORDS: usize = 1 << 16;

/// Three rows, of which the first holds `0..WORDS`.
fn rows(stream: &Stream) -> Result<Buffer> {
    Buffer::from_slice(stream, &Vec::from_iter((0..WORDS as i32).chain(vec![-1; 2 * WORDS])))
}

/// Queues a copy of one row to the next, on a stream that the buffer need not be tied to.
///
/// # Safety
///
/// The buffer's own stream waits for the copy before the buffer is read or dropped.
unsafe fn pass_on(stream: &Stream, buffer: &Buffer, row: usize) -> Result<()> {
    let from = buffer.view(DType::I32, 3, WORDS)?.slice_rows(row..row + 1)?.address();
    // SAFETY: the rows are apart and in the buffer, which outlives the copy by the caller's promise.
    let (from, to) = unsafe {
        (
            View::from_raw(from, DType::I32, 1, WORDS, WORDS)?,
            ViewMut::from_raw(from + 4 * WORDS as u64, DType::I32, 1, WORDS, WORDS)?,
        )
    };
    stream.copy(from, to)
}

fn has_arrived(buffer: &Buffer) -> Checked {
    let last = buffer.to_vec::<i32>()?.split_off(2 * WORDS);
    expect(
        "words that arrived",
        last.iter().zip(0..).filter(|(word, at)| *word == at).count(),
        WORDS,
    )
}

pub fn fork_and_join(context: &Context) -> Checked {
    let stream = context.device.backend().stream()?;
    let buffer = rows(&stream)?;
    stream.wait(&Event::new(stream.backend())?)?;
    // SAFETY: the join follows.
    let branch = unsafe {
        pass_on(&stream, &buffer, 0)?;
        let branch = stream.fork()?;
        pass_on(&branch, &buffer, 1)?;
        branch
    };
    stream.join(&branch)?;
    has_arrived(&buffer)
}

pub fn branch_of_a_graph(context: &Context) -> Checked {
    if context.is_host() {
        return Err(Stop::Skipped("the CPU backends have no graphs".into()));
    }
    let backend = context.device.backend();
    let (stream, branch, mut event) = (backend.stream()?, backend.stream()?, Event::new(backend)?);
    let buffer = rows(&stream)?;
    // SAFETY: the branch is joined, and the buffer outlives the one replay.
    let mut graph = unsafe {
        stream.capture(|| {
            pass_on(&stream, &buffer, 0)?;
            event.record(&stream)?;
            branch.wait(&event)?;
            pass_on(&branch, &buffer, 1)?;
            stream.join(&branch)
        })
    }?;
    expect("whether the branch still captures", branch.is_capturing()?, false)?;
    expect("the last word before the replay", buffer.to_vec::<i32>()?.pop(), Some(-1))?;
    graph.replay()?;
    has_arrived(&buffer)
}
