//! The fibers' stacks.
//!
//! A guard page for each would cost two mappings, and Linux allows a process 65,530: too few for
//! many ranks. So several share a mapping. No kernel recurses, and the build bounds their frames.

use std::rc::Rc;

use corosensei::stack::{DefaultStack, Stack, StackPointer};
use moeity_core::{Error, Result};

use crate::races;

/// Sanitizers' frames are large, and their reports are printed from the stack.
const STACK_BYTES: usize =
    if cfg!(any(sanitizer = "address", sanitizer = "thread")) { 512 << 10 } else { 64 << 10 };
const STACKS_PER_MAPPING: usize = 16;

pub struct FiberStack {
    base: StackPointer,
    limit: StackPointer,
    _mapping: Rc<DefaultStack>,
}

/// The stacks of some threads, from `first` on.
pub fn allocate(first: usize) -> Result<impl Iterator<Item = FiberStack>> {
    let bytes = STACKS_PER_MAPPING * STACK_BYTES;
    let mapping = Rc::new(DefaultStack::new(bytes).map_err(|_| Error::OutOfMemory { bytes })?);
    let below = |top: StackPointer, bytes| StackPointer::new(top.get() - bytes).unwrap_or(top);
    races::ignore(below(mapping.base(), bytes).get(), bytes);
    Ok((0..STACKS_PER_MAPPING).map(move |index| {
        let top = below(mapping.base(), index * STACK_BYTES);
        // Stacks that all began on a page boundary would compete for a few sets of the cache.
        let base = below(top, (first + index) * 5 % 64 * 64);
        FiberStack { base, limit: below(top, STACK_BYTES), _mapping: mapping.clone() }
    }))
}

// SAFETY: it is an aligned part of a live mapping that nothing else uses, and cannot overflow.
unsafe impl Stack for FiberStack {
    #[inline]
    fn base(&self) -> StackPointer {
        self.base
    }

    #[inline]
    fn limit(&self) -> StackPointer {
        self.limit
    }
}
