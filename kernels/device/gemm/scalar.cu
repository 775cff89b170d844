// Matrix products in f32, aimed at decoding: weights stream through once for every four rows.
//
// A team multiplies two rows of weights by up to four rows of input. Lane l adds up the eights
// l, l + 32, ... of a product in order, and the lanes' sums meet in team_sum's tree. That order
// depends on nothing but the length, so a row's result does not depend on its batch.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/math.h"
#include "common/threads.h"
#include "gemm/activation.h"
#include "gemm/operands.h"
#include "generated.h"

namespace mo {

// A gate's row and its up row, or the rows of two outputs, by up to four rows of an expert.
struct Item {
    u32 expert, pair, first_row, rows;
};

using PairSums = float[2 * TILE_ROWS];

MO_INLINE void add_products(const Eight (&weights)[2], const Eight& x, u32 row, PairSums& sums) {
    MO_UNROLL for (u32 i = 0; i < 8; ++i) {
        sums[2 * row] = fused(weights[0].values[i], x.values[i], sums[2 * row]);
        sums[2 * row + 1] = fused(weights[1].values[i], x.values[i], sums[2 * row + 1]);
    }
}

// For rows of aligned eights.
MO_INLINE void accumulate_wide(const ProductArgs& a, const Item& item, const u64 (&pair)[2], PairSums& sums) {
    constexpr u32 DEPTH = 2;
    const Rows& input = a.tokens.rows;
    const u32 length = a.depth, type = a.first.float_type;
    MO_NO_UNROLL for (u32 base = team_lane() * 8; base < length; base += DEPTH * TEAM * 8) {
        Packed packed[DEPTH][2] = {};
        MO_UNROLL for (u32 i = 0; i < 2 * DEPTH; ++i) {
            const u32 column = base + i / 2 * TEAM * 8;
            if (column < length) packed[i / 2][i % 2] = load_eight<true>(global_bytes(pair[i % 2]), column, length, type);
        }
        MO_UNROLL for (u32 step = 0; step < DEPTH; ++step) {
            const u32 column = base + step * TEAM * 8;
            if (column >= length) continue;
            const Eight weights[2] = {unpack(packed[step][0], type), unpack(packed[step][1], type)};
            MO_UNROLL for (u32 row = 0; row < TILE_ROWS; ++row) {
                if (row >= item.rows) continue;
                const Packed x = load_eight<true>(row_at(input, item.first_row + row), column, length, input.dtype);
                add_products(weights, unpack(x, input.dtype), row, sums);
            }
        }
    }
}

// The same sums, from any floats and from FP8 tokens.
MO_INLINE void accumulate_any(const ProductArgs& a, const Item& item, PairSums& sums) {
    MO_NO_UNROLL for (u32 column = team_lane() * 8; column < a.depth; column += TEAM * 8) {
        Eight weights[2] = {};
        MO_NO_UNROLL for (u32 i = 0; i < 2; ++i) {
            const ProductArgs& fresh = afresh(a);
            const WeightRow at = weight_row<2>(fresh, item.pair, i);
            weights[0] = weights[1];
            if (at.exists) weights[1] = load_weights(matrix_of(fresh, item.expert, at.is_second), at.stored, column, fresh.depth);
        }
        MO_NO_UNROLL for (u32 row = 0; row < item.rows; ++row) {
            const Eight x = load_tokens(afresh(a).tokens, item.first_row + row, column, a.depth);
            MO_UNROLL for (u32 i = 0; i < TILE_ROWS; ++i) {
                if (i == row) add_products(weights, x, i, sums);
            }
        }
    }
}

// One level of the tree for several sums at once: each half of the lanes goes on with half of them.
template <u32 MASK>
MO_INLINE void fold_sums(PairSums& sums) {
    constexpr u32 HALF = MASK / 4;
    const bool is_upper = (team_lane() & MASK) != 0;
    MO_UNROLL for (u32 i = 0; i < HALF; ++i) {
        const float low = sums[i], high = sums[i + HALF];
        sums[i] = (is_upper ? high : low) + swap_float<MASK>(is_upper ? low : high);
    }
}

// Lane l gets the product of input row l / 8 and weight row l / 4 mod 2.
MO_INLINE float multiply_pair(const ProductArgs& a, const Item& item) {
    static_assert(TILE_ROWS == 4, "the tree hands eight sums to 32 lanes");
    u64 pair[2];
    MO_UNROLL for (u32 i = 0; i < 2; ++i) {
        const WeightRow at = weight_row<2>(a, item.pair, i);
        pair[i] = row_address(matrix_of(a, item.expert, at.is_second).entry.codes, at.stored - !at.exists);
    }
    PairSums sums = {};
    if (a.tokens.is_plain && !a.first.is_transposed && !a.second.is_transposed && (pair[0] | pair[1]) % 16 == 0) {
        accumulate_wide(afresh(a), item, pair, sums);
    } else {
        accumulate_any(a, item, sums);
    }
    fold_sums<16>(sums);
    fold_sums<8>(sums);
    fold_sums<4>(sums);
    const float sum = sums[0] + swap_float<2>(sums[0]);
    return sum + swap_float<1>(sum);
}

MO_INLINE void write_pair(const ProductArgs& a, const Item& item, float sum) {
    const u32 row = team_lane() / 8, member = team_lane() / 4 % 2;
    const WeightRow at = weight_row<2>(a, item.pair, member);
    if (a.has_bias) sum += load_bias(a, item.expert, at);
    const float up = swap_float<4>(sum);
    const bool is_paired = a.pairing != UNPAIRED;
    if (team_lane() % (is_paired ? 8 : 4) != 0 || row >= item.rows || !at.exists) return;
    const u32 column = is_paired ? item.pair : 2 * item.pair + member;
    store_float(row_at(a.output, item.first_row + row), column, a.output.dtype, activate(a, sum, up));
}

// The grid's teams take items in turn, running on from one expert to the next. Idle experts cost a ballot.
MO_INLINE void multiply_scalars(const ProductArgs& a) {
    u32 tile = thread_in_grid() / TEAM / a.weight_tiles, pair = thread_in_grid() / TEAM % a.weight_tiles;
    for (u32 base = 0; base < a.experts; base += TEAM) {
        const Segment own = segment_of(afresh(a), base + team_lane());
        for (u32 busy = team_ballot(own.count != 0); busy; busy &= busy - 1) {
            const u32 lane = lowest_bit(busy), begin = team_shuffle(own.begin, lane), count = team_shuffle(own.count, lane);
            const u32 tiles = divide_up(count, TILE_ROWS);
            while (tile < tiles) {
                const Item item = {base + lane, pair, begin + tile * TILE_ROWS, lesser(count - tile * TILE_ROWS, TILE_ROWS)};
                const float sum = multiply_pair(afresh(a), item);
                write_pair(afresh(a), item, sum);
                pair += grid_threads() / TEAM;
                tile += pair / a.weight_tiles;
                pair %= a.weight_tiles;
            }
            tile -= tiles;
        }
    }
}

}  // namespace mo
