// Where the lanes of a wave hold a tile of a matrix product, on each kind of matrix core.
//
// A product adds WEIGHTS · TOKENSᵀ to 16 x 16 sums. Both operands are 16 rows of DEPTH 16-bit values, which lie
// in shared memory as chunks of eight. A lane names LOADS of those chunks, in the row that it is told.

#pragma once

#include "arch/target.h"

namespace mo {

// Two of mma.sync's m16n8k16. A lane's chunk is a row of one of ldmatrix's four 8 x 8 matrices.
struct NvidiaFragments {
    static constexpr u32 DEPTH = 16, LOADS = 1, SUMS = 8;
    MO_INLINE static u32 weight_row(u32 lane) { return lane % 16; }
    MO_INLINE static u32 weight_chunk(u32 lane, u32) { return lane / 16; }
    MO_INLINE static u32 token_row(u32 lane) { return lane % 8 + lane / 16 * 8; }
    MO_INLINE static u32 token_chunk(u32 lane, u32) { return lane / 8 % 2; }
    MO_INLINE static u32 sum_weight(u32 lane, u32 sum) { return lane / 4 + sum / 2 % 2 * 8; }
    MO_INLINE static u32 sum_token(u32 lane, u32 sum) { return lane % 4 * 2 + sum % 2 + sum / 4 * 8; }
};

// On AMD a lane keeps the chunks that it names. The instruction may take their values for other columns, but it
// does so in both operands alike.
struct AmdFragments {
    MO_INLINE static u32 weight_row(u32 lane) { return lane % 16; }
    MO_INLINE static u32 token_row(u32 lane) { return lane % 16; }
    MO_INLINE static u32 sum_token(u32 lane, u32) { return lane % 16; }
};

// Two of MFMA's 16x16x16, each on half of a chunk.
struct Gfx9Fragments : AmdFragments {
    static constexpr u32 DEPTH = 32, LOADS = 1, SUMS = 4;
    MO_INLINE static u32 weight_chunk(u32 lane, u32) { return lane / 16; }
    MO_INLINE static u32 token_chunk(u32 lane, u32) { return lane / 16; }
    MO_INLINE static u32 sum_weight(u32 lane, u32 sum) { return lane / 16 * 4 + sum; }
};

// WMMA's 16x16x16. Both halves of the wave hold all of an operand.
struct Gfx11Fragments : AmdFragments {
    static constexpr u32 DEPTH = 16, LOADS = 2, SUMS = 8;
    MO_INLINE static u32 weight_chunk(u32, u32 load) { return load; }
    MO_INLINE static u32 token_chunk(u32, u32 load) { return load; }
    MO_INLINE static u32 sum_weight(u32 lane, u32 sum) { return sum * 2 + lane / 16; }
};

// WMMA's 16x16x16.
struct Gfx12Fragments : AmdFragments {
    static constexpr u32 DEPTH = 16, LOADS = 1, SUMS = 8;
    MO_INLINE static u32 weight_chunk(u32 lane, u32) { return lane / 16; }
    MO_INLINE static u32 token_chunk(u32 lane, u32) { return lane / 16; }
    MO_INLINE static u32 sum_weight(u32 lane, u32 sum) { return lane / 16 * 8 + sum; }
};

}  // namespace mo
