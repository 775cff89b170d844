//! Ids and positions, which a caller wrote and which are therefore never trusted.

use moeity_core::ops::{Assignments, Matrix};
use moeity_core::{DType, Faults};

/// Contiguous i32, u32 or i64. `u32::MAX` reads as −1.
#[derive(Clone, Copy)]
pub enum Integers<'a> {
    Narrow(&'a [i32]),
    Wide(&'a [i64]),
}

impl Integers<'_> {
    /// # Safety
    ///
    /// The matrix is valid, and nothing writes it while the result is used.
    pub unsafe fn of(matrix: Matrix) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            match matrix.dtype {
                DType::I64 => Self::Wide(matrix.address.slice(matrix.elements())),
                _ => Self::Narrow(matrix.address.slice(matrix.elements())),
            }
        }
    }

    #[inline(always)]
    pub fn get(self, index: usize) -> i64 {
        match self {
            Self::Narrow(values) => values[index].into(),
            Self::Wide(values) => values[index],
        }
    }
}

/// An index below `len`. Anything else is skipped, and unless it is −1 it is a fault.
#[inline(always)]
pub fn in_range(index: i64, len: usize, fault: Faults, faults: &mut Faults) -> Option<usize> {
    if (index as u64) < len as u64 {
        return Some(index as usize);
    }
    if index != -1 {
        *faults |= fault;
    }
    None
}

/// What each assignment's id stands for.
#[derive(Clone, Copy)]
pub struct Targets<'a> {
    ids: Integers<'a>,
    map: Option<Integers<'a>>,
    assignments: &'a Assignments,
}

impl<'a> Targets<'a> {
    /// # Safety
    ///
    /// As for [`Integers::of`], for the ids and the map.
    pub unsafe fn of(assignments: &'a Assignments) -> Self {
        // SAFETY: the caller's promise.
        let integers = |matrix| unsafe { Integers::of(matrix) };
        Self { ids: integers(assignments.ids), map: assignments.map.map(integers), assignments }
    }

    /// An expert's id, or from `experts` up an identity expert's.
    #[inline(always)]
    pub fn global(&self, index: usize, faults: &mut Faults) -> Option<usize> {
        let all = self.assignments.experts + self.assignments.identity_experts;
        in_range(self.ids.get(index), all, Faults::BAD_ID, faults)
    }

    /// An expert's id on this device.
    #[inline(always)]
    pub fn local(&self, expert: usize, faults: &mut Faults) -> Option<usize> {
        let Some(map) = self.map else { return Some(expert) };
        in_range(map.get(expert), self.assignments.local_experts, Faults::BAD_ID, faults)
    }
}
