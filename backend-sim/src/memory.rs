//! Global and shared memory, which start out poisoned.

use std::alloc::{Layout, alloc, dealloc};
use std::mem::MaybeUninit;

use moeity_core::ops::{ALIGNMENT, Address};
use moeity_core::{Error, Result};

/// A NaN as f32, f16 and bf16, and far out of range as an index. All ones would be the valid id -1.
pub const POISON: u16 = 0x7fa5;

fn layout(bytes: usize) -> Result<Layout> {
    Layout::from_size_align(bytes.max(1), ALIGNMENT).map_err(|_| Error::OutOfMemory { bytes })
}

/// Allocates exactly `bytes`, so that AddressSanitizer sees an overrun of one.
pub fn allocate(bytes: usize) -> Result<Address> {
    // SAFETY: the layout is not empty.
    let start = unsafe { alloc(layout(bytes)?) };
    if start.is_null() {
        return Err(Error::OutOfMemory { bytes });
    }
    let address = Address::of(start);
    // SAFETY: it was just allocated.
    unsafe { poison(address, bytes) };
    Ok(address)
}

/// # Safety
///
/// `address` came from [`allocate`] with this size, and is not used again.
pub unsafe fn free(address: Address, bytes: usize) {
    if let Ok(layout) = layout(bytes) {
        // SAFETY: the caller's promise.
        unsafe { dealloc(address.pointer(), layout) };
    }
}

/// # Safety
///
/// The range starts an allocation, and nothing else accesses it.
pub unsafe fn poison(address: Address, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        address.slice_mut(bytes / 2).fill(MaybeUninit::new(POISON));
        address.offset(bytes & !1).pointer::<u8>().write_bytes(POISON.to_ne_bytes()[0], bytes % 2);
    }
}

/// A sanitizer wants a new allocation of the exact size for each block. Without one, the memory is
/// reused, and a poisoned margin shows a write past its end.
const EXACT: bool = cfg!(any(sanitizer = "address", sanitizer = "thread"));
const MARGIN: usize = if EXACT { 0 } else { 1024 };

/// The shared memory of one block after another.
#[derive(Default)]
pub struct Shared {
    allocation: Option<(Address, usize)>,
}

impl Shared {
    /// Poisoned memory for the next block.
    pub fn fresh(&mut self, bytes: usize) -> Result<Address> {
        let needed = bytes + MARGIN;
        match self.allocation {
            Some((address, capacity)) if !EXACT && capacity >= needed => {
                // SAFETY: the allocation is large enough, and its last block has ended.
                unsafe { poison(address, needed) };
                Ok(address)
            }
            _ => {
                let address = allocate(needed)?;
                *self = Self { allocation: Some((address, needed)) };
                Ok(address)
            }
        }
    }

    /// Whether the block that had `bytes` of [`Self::fresh`] wrote past them.
    pub fn is_overrun(&self, bytes: usize) -> bool {
        static UNTOUCHED: [[u8; 2]; MARGIN / 2 + 1] = [POISON.to_ne_bytes(); _];
        self.allocation.is_some_and(|(address, capacity)| {
            // SAFETY: the range lies in the allocation, which is initialised and no longer written.
            let all = unsafe { address.slice::<u8>(capacity) };
            all[bytes..][..MARGIN] != UNTOUCHED.as_flattened()[bytes % 2..][..MARGIN]
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some((address, bytes)) = self.allocation {
            // SAFETY: `fresh` allocated it, and its last block has ended.
            unsafe { free(address, bytes) };
        }
    }
}
