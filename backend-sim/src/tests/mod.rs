//! Tests of the simulator itself, on the kernels of probes.h. Only they link those kernels.

mod accumulation;
pub mod counter;
mod device;
mod execution;
mod faults;
mod matrix;
#[cfg(any(sanitizer = "address", sanitizer = "thread"))]
mod sanitizers;
mod traffic;
mod waiting;

use std::ffi::{CString, c_char};

use moeity_core::Result;
use moeity_core::ops::Address;

use crate::clock::Peers;
use crate::grid::{Grid, Worker};
use crate::thread::Entry;
use crate::{Lanes, MatrixCores};

const LANES: [Lanes; 2] = [Lanes::ThirtyTwo, Lanes::SixtyFour];

#[link(name = "moeity_sim_probes", kind = "static")]
unsafe extern "C" {
    fn moeity_sim_probeNvidia(name: *const c_char) -> Option<Entry>;
    fn moeity_sim_probeGfx9(name: *const c_char) -> Option<Entry>;
    fn moeity_sim_matrix_probeNvidia(name: *const c_char) -> Option<Entry>;
    fn moeity_sim_matrix_probeGfx9(name: *const c_char) -> Option<Entry>;
    fn moeity_sim_matrix_probeGfx11(name: *const c_char) -> Option<Entry>;
    fn moeity_sim_matrix_probeGfx12(name: *const c_char) -> Option<Entry>;
}

/// A launch of a probe.
#[derive(Clone, Copy)]
struct Probe {
    grid: Grid,
    n: u64,
    seed: u64,
}

impl Probe {
    /// One block of 128 threads, with a word of shared memory for each.
    fn new(name: &'static str, lanes: Lanes) -> Self {
        let find = match lanes {
            Lanes::ThirtyTwo => moeity_sim_probeNvidia,
            Lanes::SixtyFour => moeity_sim_probeGfx9,
        };
        Self::found(find, name, lanes, 512)
    }

    /// The same for one of matrix_probes.h, with a chunk for each thread.
    fn on(name: &'static str, cores: MatrixCores) -> Self {
        let find = match cores {
            MatrixCores::Nvidia => moeity_sim_matrix_probeNvidia,
            MatrixCores::Gfx9 => moeity_sim_matrix_probeGfx9,
            MatrixCores::Gfx11 => moeity_sim_matrix_probeGfx11,
            MatrixCores::Gfx12 => moeity_sim_matrix_probeGfx12,
        };
        Self::found(find, name, cores.lanes(), 2048)
    }

    fn found(
        find: unsafe extern "C" fn(*const c_char) -> Option<Entry>,
        name: &'static str,
        lanes: Lanes,
        shared_bytes: u32,
    ) -> Self {
        // SAFETY: the string outlives the call.
        let entry = unsafe { find(CString::new(name).unwrap().as_ptr()) }.unwrap();
        let grid = Grid { name, entry, lanes, blocks: 1, threads: 128, shared_bytes };
        Self { grid, n: 0, seed: 0 }
    }

    fn blocks(self, blocks: u32) -> Self {
        Self { grid: Grid { blocks, ..self.grid }, ..self }
    }

    fn n(self, n: u64) -> Self {
        Self { n, ..self }
    }

    fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Runs alone, on `words` zeros and a lowered flag.
    fn run(self, words: usize) -> Result<Vec<u32>> {
        let mut data = vec![0; words];
        self.run_on(&mut data).map(|()| data)
    }

    /// Runs on a copy of `words` that is aligned as chunks are.
    fn run_aligned(self, words: &[u32]) -> Result<Vec<u32>> {
        let mut room = vec![0; words.len() + 3];
        let start = room.as_ptr().align_offset(16);
        let data = &mut room[start..][..words.len()];
        data.copy_from_slice(words);
        self.run_on(data).map(|()| data.to_vec())
    }

    fn run_on(self, data: &mut [u32]) -> Result<()> {
        let mut flag = Box::new(0u64);
        let (data, flag) = (Address::of(data.as_mut_ptr()), Address::of(&raw mut *flag));
        self.run_among(&mut Worker::borrow(), &Peers::new(), data, flag)
    }

    fn run_among(
        self,
        worker: &mut Worker,
        peers: &Peers,
        data: Address,
        flag: Address,
    ) -> Result<()> {
        let argument = [data.0, flag.0, self.n].map(u64::to_ne_bytes);
        // SAFETY: each test passes the memory that its probe uses, or expects a sanitizer to stop it.
        unsafe { worker.run(&self.grid, argument.as_flattened(), self.seed, peers) }
    }
}
