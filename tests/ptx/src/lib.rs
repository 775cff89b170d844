//! Executes NVIDIA's PTX on the CPU, as the PTX ISA manual defines it.
//!
//! Loading a module turns each instruction into a closure that works on all 32 lanes of a warp.
//! A launch runs on the caller's thread, one block after another; blocks and warps run in an order
//! drawn from a seed. Every error names the kernel and the line of PTX.
//!
//! To add an instruction, add an arm to the `match` of its group in `instructions/`.

mod block;
mod counts;
mod instructions;
mod loops;
mod memory;
mod operands;
mod parse;
mod registers;
mod warp;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};

use moeity_sim::matrix::Accumulation;

use crate::counts::Meter;
pub use crate::counts::{Counts, Report};
use crate::instructions::Instruction;

/// The error says what is wrong, and where.
pub type Result<T = ()> = std::result::Result<T, String>;

/// The kernels of one PTX text.
pub struct Module(HashMap<String, Arc<Kernel>>);

impl Module {
    /// Decodes every instruction, and refuses the module if one is unknown.
    pub fn load(text: &str) -> Result<Arc<Self>> {
        // Each rank of each test loads the same few modules.
        static LOADED: LazyLock<Mutex<HashMap<String, Arc<Module>>>> =
            LazyLock::new(Mutex::default);
        let mut loaded = LOADED.lock().unwrap();
        if !loaded.contains_key(text) {
            let kernels = parse::kernels(text)?.into_iter();
            let module = Self(kernels.map(|it| (it.name.clone(), Arc::new(it))).collect());
            loaded.insert(text.into(), Arc::new(module));
        }
        Ok(loaded[text].clone())
    }

    /// The entry point of that name.
    pub fn kernel(&self, name: &str) -> Result<Arc<Kernel>> {
        self.0.get(name).cloned().ok_or_else(|| format!("the PTX holds no {name}"))
    }
}

/// An entry point, which takes one parameter.
pub struct Kernel {
    name: String,
    accumulation: Accumulation,
    registers: usize,
    instructions: Vec<Instruction>,
}

/// A grid of one dimension, and what it works on.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// Blocks in the grid.
    pub blocks: u32,
    /// Threads in a block, a multiple of 32.
    pub threads: u32,
    /// Dynamic shared memory of a block.
    pub shared_bytes: u32,
    /// The bytes of the kernel's parameter.
    pub argument: &'a [u8],
    /// The host's addresses that are global memory, in ascending order.
    pub global: &'a [Range<usize>],
    /// Chooses the order in which blocks and warps run.
    pub seed: u64,
}

impl Kernel {
    /// Runs a grid to its end, or to its first fault.
    ///
    /// All launches in a process count as peers: one that waits sees its clock stand still while
    /// another works.
    ///
    /// # Safety
    ///
    /// What the kernel touches of `launch.global` is valid during the call, and nothing else
    /// accesses it meanwhile but as the kernel expects.
    pub unsafe fn run(&self, launch: &Launch<'_>) -> Result {
        // SAFETY: the caller's promise.
        unsafe { block::run_grid(self, launch, None) }
    }

    /// Like [`Self::run`], and counts. Of global memory, only loads from `watched` count.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`].
    pub unsafe fn count(&self, launch: &Launch<'_>, watched: Range<usize>) -> Result<Report> {
        let mut meter = Meter::new(self, watched);
        // SAFETY: the caller's promise.
        unsafe { block::run_grid(self, launch, Some(&mut meter)) }.map(|()| meter.report(self))
    }
}
