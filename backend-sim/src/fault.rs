//! What a kernel can do wrong, in words.

use moeity_core::Error;

use crate::thread::{Site, Thread};

/// The code of the [`Error::Driver`].
#[derive(Clone, Copy, Debug)]
enum Code {
    Divergence = 1,
    Deadlock = 2,
    Lane = 3,
    SharedOverrun = 4,
    Misuse = 5,
}

#[derive(Debug)]
pub struct Fault {
    code: Code,
    what: String,
}

impl Fault {
    /// `threads`, numbered from `first`, should all have stopped in one place.
    #[cold]
    pub fn divergence(first: usize, threads: &[Thread]) -> Self {
        Self { code: Code::Divergence, what: format!("diverged: {}", places(first, threads)) }
    }

    /// Some of `threads` did what a card refuses, or leaves undefined.
    #[cold]
    pub fn misuse(first: usize, threads: &[Thread]) -> Self {
        Self { code: Code::Misuse, what: format!("trapped: {}", places(first, threads)) }
    }

    #[cold]
    pub fn deadlock(threads: &[Thread]) -> Self {
        let what = format!("is deadlocked, with no deadline: {}", places(0, threads));
        Self { code: Code::Deadlock, what }
    }

    #[cold]
    pub fn lane(index: usize, thread: &Thread) -> Self {
        let (lane, site) = (thread.lane.get(), thread.site.get());
        Self {
            code: Code::Lane,
            what: format!("read lane {lane} of a team: thread {index} {site}"),
        }
    }

    #[cold]
    pub fn shared_overrun(bytes: usize) -> Self {
        let what = format!("wrote past its {bytes} bytes of shared memory");
        Self { code: Code::SharedOverrun, what }
    }

    pub fn into_error(self, kernel: &'static str, block: u32) -> Error {
        let message = format!("simulated block {block} {}", self.what);
        Error::Driver { call: kernel, code: self.code as i32, message }
    }
}

/// Such as `threads 0-15, 32 exited; threads 16-31 in sync_wave at sort.h:7`.
fn places(first: usize, threads: &[Thread]) -> String {
    let mut places: Vec<(Site, Vec<String>)> = Vec::new();
    let mut start = first;
    for run in threads.chunk_by(|a, b| a.site.get() == b.site.get()) {
        let site = run[0].site.get();
        let numbers = match run.len() {
            1 => start.to_string(),
            len => format!("{start}-{}", start + len - 1),
        };
        match places.iter_mut().find(|(place, _)| *place == site) {
            Some((_, runs)) => runs.push(numbers),
            None => places.push((site, vec![numbers])),
        }
        start += run.len();
    }
    let places = places.iter().map(|(site, runs)| format!("threads {} {site}", runs.join(", ")));
    places.collect::<Vec<_>>().join("; ")
}
