//! The instructions that a whole wave executes, on the registers that device/matrix.h hands over.

use std::array::from_fn;

use super::{Accumulation, MatrixCores, ldmatrix_source};
use crate::POISON;
use crate::thread::Thread;

/// One lane's operands of `multiply_add`. How many it fills depends on the cores.
#[repr(C)]
struct Registers {
    weights: [u16; 16],
    tokens: [u16; 16],
    sums: [f32; 8],
}

/// `ldmatrix.x4`: each lane brings the row that it named, and leaves with its part of all four
/// matrices.
///
/// # Safety
///
/// The threads are a wave of 32 that has stopped in `load_operand`.
pub unsafe fn load_matrices(wave: &[Thread]) {
    let chunk = |lane: usize| wave[lane].registers.get().cast::<[u32; 4]>();
    // SAFETY: each points to a chunk on the stack of its suspended fiber.
    let rows: [[u32; 4]; 32] = from_fn(|lane| unsafe { *chunk(lane) });
    for lane in 0..32 {
        let words = from_fn(|register| {
            let (row, word) = ldmatrix_source(lane, register);
            rows[row][word]
        });
        // SAFETY: as above.
        unsafe { *chunk(lane) = words };
    }
}

/// # Safety
///
/// The threads are a wave that has stopped in `multiply_add`.
pub unsafe fn multiply_add(wave: &[Thread]) {
    // SAFETY: the caller's promise; and the kernel has named the cores that it was built for.
    unsafe {
        match MatrixCores::ALL[wave[0].lane.get() as usize] {
            MatrixCores::Nvidia => multiply_on::<{ MatrixCores::Nvidia as usize }>(wave),
            MatrixCores::Gfx9 => multiply_on::<{ MatrixCores::Gfx9 as usize }>(wave),
            MatrixCores::Gfx11 => multiply_on::<{ MatrixCores::Gfx11 as usize }>(wave),
            MatrixCores::Gfx12 => multiply_on::<{ MatrixCores::Gfx12 as usize }>(wave),
        }
    }
}

/// Issues what the vendor's wrapper does: on NVIDIA two instructions side by side, each with half
/// of the tokens' registers and of the sums, and on gfx9 two in turn, each with half of both operands.
///
/// # Safety
///
/// As for [`multiply_add`], in a kernel that was built for these cores.
unsafe fn multiply_on<const CORES: usize>(wave: &[Thread]) {
    let cores = const { MatrixCores::ALL[CORES] };
    let (beside, in_turn, rule) = match cores {
        MatrixCores::Nvidia => (2, 1, Accumulation::Hopper),
        MatrixCores::Gfx9 => (1, 2, Accumulation::Sequential),
        MatrixCores::Gfx11 | MatrixCores::Gfx12 => (1, 1, Accumulation::Sequential),
    };
    let [of_a, of_b, of_d] = cores.elements();
    let lanes = || {
        let wave = wave[..cores.lanes() as usize].iter();
        wave.map(|thread| thread.registers.get().cast::<Registers>()).enumerate()
    };
    let sum_place = |lane, sum: usize| {
        let (row, column) = cores.d(lane, sum % of_d);
        (column + sum / of_d * 8, row)
    };

    let mut sums = [[0.0; 16]; 16];
    for (lane, registers) in lanes() {
        for sum in 0..beside * of_d {
            let (column, row) = sum_place(lane, sum);
            // SAFETY: the registers are on the stack of a suspended fiber, which filled this one.
            sums[column][row] = unsafe { (*registers).sums[sum] };
        }
    }
    for turn in 0..in_turn {
        let (mut a, mut b) = ([[0; 16]; 16], [[0; 16]; 16]);
        for (lane, registers) in lanes() {
            // The result is undefined if the halves of a gfx11 wave disagree.
            let repeats = cores == MatrixCores::Gfx11 && lane >= 16;
            let put = |at: &mut u16, x| *at = if repeats && *at != x { POISON } else { x };
            for element in 0..of_a {
                let (row, k) = cores.a(lane, element);
                // SAFETY: as above.
                put(&mut a[k][row], unsafe { (*registers).weights[turn * of_a + element] });
            }
            for element in 0..beside * of_b {
                let (column, k) = cores.b(lane, element % of_b);
                // SAFETY: as above.
                let x = unsafe { (*registers).tokens[turn * of_b + element] };
                put(&mut b[column + element / of_b * 8][k], x);
            }
        }
        rule.multiply_add(wave[0].value.get() != 0, &a, &b, &mut sums);
    }
    for (lane, registers) in lanes() {
        for sum in 0..beside * of_d {
            let (column, row) = sum_place(lane, sum);
            // SAFETY: as above.
            unsafe { (*registers).sums[sum] = sums[column][row] };
        }
    }
}
