// The grouped GEMM on matrix cores. A block multiplies a tile of one expert's weights by a tile of its rows, a step of
// columns at a time, while the next steps are on their way.

#pragma once

#include "arch/matrix.h"
#include "arch/target.h"
#include "gemm/decoded_rows.h"
#include "gemm/epilogue.h"
#include "gemm/float_rows.h"
#include "gemm/tile.h"
#include "gemm/work.h"
#include "generated.h"

namespace mo {

// An operand reaches a stage of shared memory in one of two ways. `copy` starts a copy straight there. Or `fetch` starts
// loads to registers, `unload` frees those a step later, and `finish` does what can wait until the next loads are out.
template <class T, class Weights>
MO_INLINE void multiply_tile(const ProductArgs& a, const Work& work, typename T::Sums& sums) {
    constexpr u32 AHEAD = T::STAGES == 3 ? 2 : 1;
    Weights weights(afresh(a), work);
    FloatRows<T, TokenSource<T>> tokens(afresh(a), work);
    const u32 bands = uniform(opaque(T::wave_multiplies(work.rows) ? T::bands_for(work.rows) : 0));
    const LaneOffsets lane = lane_offsets<T>();
    u32 next_stage = 0;
    MO_NO_UNROLL for (u32 next = 0; next < a.depth + AHEAD * T::STEP; next += T::STEP) {
        const bool has_next = next < a.depth, has_current = next >= AHEAD * T::STEP;
        const u32 current = next - AHEAD * T::STEP;
        const u32 stage = next_stage == (T::STAGES - 1) * T::STAGE_BYTES ? 0 : next_stage + T::STAGE_BYTES;
        if (has_current) {
            if constexpr (T::STAGES == 1) sync_block();
            weights.unload(a, work, current, stage);
            tokens.unload(a, work, current, stage);
        }
        if (has_next) {
            weights.fetch(a, next);
            tokens.fetch(a, next);
        }
        if (has_current) {
            weights.finish(afresh(a), stage);
            if constexpr (COPIES_ASYNC) await_copies<AHEAD - 1>();
            // The current stage is whole, and no wave still reads the one before, which the next copies replace.
            sync_block();
        }
        if (has_next) {
            weights.copy(a, work, next, next_stage);
            tokens.copy(a, work, next, next_stage);
        }
        if constexpr (COPIES_ASYNC) end_copy_group();
        if (has_current && anew(bands)) {
            if (afresh(a).operand_type == F16) multiply_stage<T, true>(sums, lane, stage, anew(bands));
            else multiply_stage<T, false>(sums, lane, stage, anew(bands));
        }
        next_stage = stage;
    }
}

// Neighbouring blocks take the same tokens, and an expert's tiles follow each other, so the cache serves both operands.
template <class T, class Weights>
MO_INLINE void multiply_tiles(const ProductArgs& a) {
    Walk walk = {};
    u32 token_tile = 0, weight_tile = block_index();
    for (;; weight_tile += grid_blocks()) {
        token_tile += weight_tile / a.weight_tiles;
        weight_tile %= a.weight_tiles;
        if (token_tile >= a.most_token_tiles) return;
        const Work work = find_work<T::TOKENS>(afresh(a), walk, token_tile, weight_tile);
        if (work.rows == 0) return;
        typename T::Sums sums = {};
        multiply_tile<T, Weights>(a, work, sums);
        write_outputs<T>(afresh(a), work, sums);
        sync_block();
    }
}

// For weights that are rows of the operands' type.
template <u32 WEIGHTS, u32 TOKENS>
MO_INLINE void multiply_floats(const ProductArgs& a) {
    using T = Tile<WEIGHTS, TOKENS, false>;
    multiply_tiles<T, FloatRows<T, WeightSource<T>>>(a);
}

template <u32 WEIGHTS, u32 TOKENS>
MO_INLINE void multiply_decoded(const ProductArgs& a) {
    using T = Tile<WEIGHTS, TOKENS, true>;
    multiply_tiles<T, DecodedRows<T>>(a);
}

}  // namespace mo
