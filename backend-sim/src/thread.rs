//! A GPU thread as a fiber, and the state that it shares with device/prelude.h.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::{fmt, ptr};

use corosensei::{Coroutine, Yielder};

use crate::stacks::FiberStack;

/// Threads in a team.
pub const TEAM: usize = 32;
/// The most threads in a block, on any GPU.
pub const MAX_THREADS: usize = 1024;

/// A kernel's entry point, which one thread runs.
pub type Entry = unsafe extern "C" fn(*const Thread);

/// Why a thread handed over to the scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[allow(dead_code, reason = "the C++ side constructs them")]
pub enum Stop {
    Exit,
    Pause,
    SyncBlock,
    SyncWave,
    WaveBallot,
    TeamBallot,
    Shuffle,
    Max,
    LoadMatrices,
    Multiply,
    Misuse,
}

/// Where a thread stopped.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Site {
    file: *const c_char,
    line: u32,
    pub stop: Stop,
}

impl Site {
    const EXIT: Self = Self { file: c"".as_ptr(), line: 0, stop: Stop::Exit };

    fn file(&self) -> &'static CStr {
        // SAFETY: it is a string literal.
        unsafe { CStr::from_ptr(self.file) }
    }
}

impl PartialEq for Site {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        (self.line, self.stop) == (other.line, other.stop)
            && (self.file == other.file || self.file() == other.file())
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let call = match self.stop {
            Stop::Exit => return f.write_str("exited"),
            Stop::Pause => "pause",
            Stop::SyncBlock => "sync_block",
            Stop::SyncWave => "sync_wave",
            Stop::WaveBallot => "wave_ballot",
            Stop::TeamBallot => "team_ballot",
            Stop::Shuffle => "team_shuffle",
            Stop::Max => "team_max",
            Stop::LoadMatrices => "load_operand",
            Stop::Multiply => "multiply_add",
            Stop::Misuse => "a call with a misaligned or invalid operand",
        };
        write!(f, "in {call} at {}:{}", self.file().to_string_lossy(), self.line)
    }
}

/// What the threads of the running block have in common.
#[repr(C)]
pub struct Block {
    pub entry: Entry,
    pub suspend: unsafe extern "C" fn(*const Yielder<(), ()>),
    pub argument: *const u8,
    pub shared: *mut u8,
    pub clock: Cell<u64>,
    pub clock_reads: Cell<u64>,
    pub index: u32,
    pub threads: u32,
    pub blocks: u32,
}

/// What one thread asks of the scheduler, and the answer.
#[repr(C)]
pub struct Thread {
    pub block: Cell<*const Block>,
    fiber: Cell<*const Yielder<(), ()>>,
    pub site: Cell<Site>,
    index: u32,
    pub value: Cell<u32>,
    pub lane: Cell<u32>,
    pub polls: Cell<u32>,
    pub result: Cell<u64>,
    /// The operands of a matrix instruction, on the fiber's stack.
    pub registers: Cell<*mut u8>,
    copies: Cell<*mut u8>,
}

const _: () = assert!(size_of::<Block>() == 64 && size_of::<Thread>() == 72);

impl Thread {
    pub fn new(index: u32) -> Self {
        Self {
            block: Cell::new(ptr::null()),
            fiber: Cell::new(ptr::null()),
            site: Cell::new(Site::EXIT),
            index,
            value: Cell::new(0),
            lane: Cell::new(0),
            polls: Cell::new(0),
            result: Cell::new(0),
            registers: Cell::new(ptr::null_mut()),
            copies: Cell::new(ptr::null_mut()),
        }
    }
}

/// Switches from a thread to the scheduler.
///
/// # Safety
///
/// It is called on the fiber that the yielder belongs to.
pub unsafe extern "C" fn suspend(fiber: *const Yielder<(), ()>) {
    // SAFETY: the yielder lives as long as its fiber.
    unsafe { &*fiber }.suspend(());
}

/// Runs one thread of one block after another.
pub struct Fiber(Coroutine<(), (), (), FiberStack>);

impl Fiber {
    /// # Safety
    ///
    /// `thread` stays where it is while the fiber lives.
    pub unsafe fn new(thread: &Thread, stack: FiberStack) -> Self {
        let thread = ptr::from_ref(thread);
        Self(Coroutine::with_stack(stack, move |yielder, ()| {
            // SAFETY: the promise of `new`.
            let thread = unsafe { &*thread };
            thread.fiber.set(yielder);
            loop {
                // SAFETY: the promise of `resume`.
                unsafe { ((*thread.block.get()).entry)(thread) };
                thread.site.set(Site::EXIT);
                yielder.suspend(());
            }
        }))
    }

    /// Runs the thread until it stops. One that has exited starts again.
    ///
    /// # Safety
    ///
    /// The thread's block is live, and its kernel is safe to run with its argument. A thread that
    /// has not exited is resumed in the same block, on the same OS thread.
    #[inline(always)]
    pub unsafe fn resume(&mut self) {
        self.0.resume(());
    }
}

impl Drop for Fiber {
    fn drop(&mut self) {
        // SAFETY: nothing on the stack has a destructor, in the loop above or in a kernel.
        unsafe { self.0.force_reset() };
    }
}
