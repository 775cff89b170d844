//! Small kernels, written as PTX.

mod arithmetic;
mod faults;
mod matrix;
mod warps;

use std::slice;

use moeity_ptx::{Launch, Module, Result};

/// A test's text starts on line 14. `%t` is the thread, and `%words` points to a word for each.
/// Each thread that reaches the end stores `%r` in its own, which is `%own`.
const HEAD: &str = ".version 8.0
.target sm_90
.address_size 64
.extern .shared .align 16 .b8 shared[];
.visible .entry probe(.param .u64 words)
{
    .reg .pred %p;
    .reg .b16 %h;
    .reg .b32 %r, %s, %t;
    .reg .b64 %d, %e, %words, %own;
    mov.u32 %t, %tid.x;
    ld.param.u64 %words, [words];
    mad.wide.u32 %own, %t, 4, %words;
";
const TAIL: &str = "\n    st.global.u32 [%own], %r;\n}";

/// Runs a block of a thread for each word, with 64 bytes of shared memory.
fn run_on(body: &str, words: *mut [u32]) -> Result {
    let start = words.expose_provenance();
    let (argument, global) = (&start.to_le_bytes(), start..start + 4 * words.len());
    let (threads, global) = (words.len() as u32, slice::from_ref(&global));
    let launch = Launch { blocks: 1, threads, shared_bytes: 64, argument, global, seed: 0 };
    // SAFETY: each test keeps its words, and leaves them to the kernels.
    unsafe { Module::load(&[HEAD, body, TAIL].concat())?.kernel("probe")?.run(&launch) }
}

/// Aligned, so that a test can tell which accesses are not.
#[repr(align(16))]
struct Words([u32; 64]);

/// Each thread's `%r`, in a block of two warps.
fn run(body: &str) -> Result<[u32; 64]> {
    let mut words = Words([0; 64]);
    run_on(body, &raw mut words.0).map(|()| words.0)
}
