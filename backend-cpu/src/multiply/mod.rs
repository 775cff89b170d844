//! The gate's projection and the bundled experts.

mod dots;
mod mlp;
mod panel;
mod project;

use moeity_core::Result;
use moeity_core::ops::{MlpCall, MlpShape, Multiplying, ProjectCall, RawStream};

use crate::Tuned;
use crate::simd::Simd;

/// Outputs of an input row that one piece of work computes: whole tiles, and whole blocks.
const STRIP: usize = 96;

impl<S: Simd> Multiplying for Tuned<S> {
    unsafe fn project(&self, _: RawStream, call: &ProjectCall) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { project::run(self, call) };
        Ok(())
    }

    fn mlp_scratch_bytes(&self, shape: &MlpShape, rows: usize) -> usize {
        mlp::scratch_bytes(shape, rows)
    }

    unsafe fn gated_mlp(&self, _: RawStream, call: &MlpCall) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { mlp::run(self, call) };
        Ok(())
    }
}
