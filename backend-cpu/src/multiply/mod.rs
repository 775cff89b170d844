//! The gate's projection and the bundled experts.

mod columns;
mod dots;
mod fp8_rows;
mod mlp;
mod packing;
mod panel;
mod product;
mod project;
mod tiles;

use std::ops::Range;

use moeity_core::Result;
use moeity_core::ops::{
    Address, MlpCall, MlpShape, Multiplying, ProjectCall, RawStream, WeightEntry, WeightKind,
};
pub use tiles::TileKernels;

use self::packing::Packing;
use crate::Tuned;
use crate::simd::Simd;

/// Outputs of an input row that one piece of work computes: whole tiles, and whole blocks.
const STRIP: usize = 96;
/// The most input rows that meet a weight together.
const PANEL_ROWS: usize = 64;

/// Some outputs of one expert's projection, and the packed rows that it multiplies. Their products
/// come in runs of [`STRIP`] outputs: every row's first run, then every row's second.
pub struct Strip<'a> {
    kind: &'a WeightKind,
    entry: &'a WeightEntry,
    outputs: Range<usize>,
    cols: usize,
    packing: Packing,
    inputs: Address,
    tokens: usize,
}

impl<S: Simd> Multiplying for Tuned<S> {
    unsafe fn project(&self, _: RawStream, call: &ProjectCall) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { project::run(self, call) };
        Ok(())
    }

    fn mlp_scratch_bytes(&self, shape: &MlpShape, rows: usize) -> usize {
        mlp::scratch_bytes(&self.tiles, shape, rows)
    }

    unsafe fn gated_mlp(&self, _: RawStream, call: &MlpCall) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { mlp::run(self, call) };
        Ok(())
    }
}
