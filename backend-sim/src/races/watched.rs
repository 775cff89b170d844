//! The annotations. Only the kernels are instrumented, so every ordering is stated here.
//!
//! ThreadSanitizer tells 256 threads apart, and takes one that inherits a slot to follow its
//! earlier holder. One block fills the slots, and its first barrier would then order it after all
//! earlier blocks. So a run looks either among the threads of each block or among the blocks.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::LazyLock;

use crate::thread::MAX_THREADS;

/// Whether blocks are concurrent, instead of the threads of a block.
static AMONG_BLOCKS: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("MOEITY_RACES").is_some_and(|among| among == "blocks"));

/// Blocks that are told apart, leaving slots for other streams.
const BLOCK_IDENTITIES: usize = 64;
/// Switches identity without ordering the two.
const NO_SYNC: c_uint = 1;

/// Stands for all work that the host has waited for. Rust's own synchronisation is invisible, so
/// every later launch is taken to follow it.
static HOST: u64 = 0;

unsafe extern "C" {
    safe fn __tsan_get_current_fiber() -> *mut c_void;
    safe fn __tsan_create_fiber(flags: c_uint) -> *mut c_void;
    fn __tsan_switch_to_fiber(fiber: *mut c_void, flags: c_uint);
    safe fn __tsan_acquire(key: &u64);
    safe fn __tsan_release(key: &u64);
    fn AnnotateBenignRaceSized(
        file: *const c_char,
        line: c_int,
        start: usize,
        bytes: usize,
        why: *const c_char,
    );
}

/// Hides a fiber's stack, which concurrent blocks use in turn.
pub fn ignore(start: usize, bytes: usize) {
    // SAFETY: the strings are literals, and the range is only remembered.
    unsafe { AnnotateBenignRaceSized(c"".as_ptr(), 0, start, bytes, c"stack".as_ptr()) };
}

/// Addresses that name what a release adds to and an acquire learns.
struct Keys {
    stream: u64,
    /// For each team, the barrier of the wave or block that it starts. A wave's key is released
    /// by the block's barriers too, which order it anyway.
    barriers: [u64; MAX_THREADS / 32],
}

/// The identities of one worker, which is never destroyed.
pub struct Races {
    identities: Vec<*mut c_void>,
    keys: Box<Keys>,
    /// The OS thread that runs the launch.
    host: *mut c_void,
    /// Identities in this launch.
    used: usize,
    /// The identity of the running block, if blocks are told apart.
    block: Option<usize>,
}

impl Default for Races {
    fn default() -> Self {
        let keys = Box::new(Keys { stream: 0, barriers: [0; _] });
        Self { identities: Vec::new(), keys, host: ptr::null_mut(), used: 0, block: None }
    }
}

impl Races {
    /// Orders the launch after its stream's earlier work and what the host has waited for.
    pub fn begin_launch(&mut self, blocks: u32, threads: usize) {
        self.host = __tsan_get_current_fiber();
        self.block = AMONG_BLOCKS.then_some(0);
        self.used = if *AMONG_BLOCKS { BLOCK_IDENTITIES.min(blocks as usize) } else { threads };
        while self.identities.len() < self.used {
            self.identities.push(__tsan_create_fiber(0));
        }
        __tsan_acquire(&HOST);
        __tsan_release(&self.keys.stream);
        self.each(0..self.used, || __tsan_acquire(&self.keys.stream));
    }

    pub fn begin_block(&mut self) {
        if let Some(block) = &mut self.block {
            *block = (*block + 1) % self.used;
        }
    }

    /// Attributes what follows to a thread of the running block.
    #[inline]
    pub fn enter(&self, thread: usize) {
        switch(self.identities[self.block.unwrap_or(thread)]);
    }

    /// Attributes what follows to the OS thread.
    #[inline]
    pub fn leave(&self) {
        switch(self.host);
    }

    /// Orders all that `threads` have done before all that they will do.
    pub fn barrier(&self, threads: Range<usize>) {
        if self.block.is_none() {
            let key = &self.keys.barriers[threads.start / 32];
            self.each(threads.clone(), || __tsan_release(key));
            self.each(threads, || __tsan_acquire(key));
        }
    }

    pub fn end_launch(&mut self) {
        self.each(0..self.used, || __tsan_release(&self.keys.stream));
    }

    /// Notes that the host has waited for the stream.
    pub fn synchronize(&self) {
        __tsan_acquire(&self.keys.stream);
        __tsan_release(&HOST);
    }

    fn each(&self, identities: Range<usize>, annotate: impl Fn()) {
        for &identity in &self.identities[identities] {
            switch(identity);
            annotate();
        }
        self.leave();
    }
}

#[inline]
fn switch(identity: *mut c_void) {
    if identity != __tsan_get_current_fiber() {
        // SAFETY: identities are never destroyed, and belong to the launch that this thread runs.
        unsafe { __tsan_switch_to_fiber(identity, NO_SYNC) };
    }
}
