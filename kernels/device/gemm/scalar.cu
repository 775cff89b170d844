// The bundled matrix products, aimed at decoding: weights stream through once for every four rows.
//
// A team multiplies two rows of weights by up to four rows of input. Lane l adds up the eights
// l, l + 32, ... of a product in order, and the lanes' sums meet in team_sum's tree. That order
// depends on nothing but the length, so a row's result does not depend on its batch.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/math.h"
#include "common/threads.h"
#include "generated.h"

namespace mo {

struct Pair {
    const u8* rows[2];
    u32 dtype;
};

template <bool WIDE>
MO_INLINE void accumulate(const Pair& pair, const Rows& input, u32 first_row, u32 rows, u32 length,
                          float (&sums)[2 * TILE_ROWS]) {
    constexpr u32 DEPTH = WIDE ? 2 : 1;
    MO_NO_UNROLL for (u32 base = team_lane() * 8; base < length; base += DEPTH * TEAM * 8) {
        Packed packed[DEPTH][2] = {};
        MO_UNROLL for (u32 i = 0; i < 2 * DEPTH; ++i) {
            const u32 column = base + i / 2 * TEAM * 8;
            if (column < length) packed[i / 2][i % 2] = load_eight<WIDE>(pair.rows[i % 2], column, length, pair.dtype);
        }
        MO_UNROLL for (u32 step = 0; step < DEPTH; ++step) {
            const u32 column = base + step * TEAM * 8;
            if (column >= length) continue;
            const Eight w[2] = {unpack(packed[step][0], pair.dtype), unpack(packed[step][1], pair.dtype)};
            MO_UNROLL for (u32 row = 0; row < TILE_ROWS; ++row) {
                if (row >= rows) continue;
                const u8* from = row_at(input, first_row + row);
                const Eight x = unpack(load_eight<WIDE>(from, column, length, input.dtype), input.dtype);
                MO_UNROLL for (u32 i = 0; i < 8; ++i) {
                    sums[2 * row] = fused(w[0].values[i], x.values[i], sums[2 * row]);
                    sums[2 * row + 1] = fused(w[1].values[i], x.values[i], sums[2 * row + 1]);
                }
            }
        }
    }
}

// One level of the tree for several sums at once: each half of the lanes goes on with half of them.
template <u32 MASK>
MO_INLINE void fold_sums(float (&sums)[2 * TILE_ROWS]) {
    constexpr u32 HALF = MASK / 4;
    const bool is_upper = (team_lane() & MASK) != 0;
    MO_UNROLL for (u32 i = 0; i < HALF; ++i) {
        const float low = sums[i], high = sums[i + HALF];
        sums[i] = (is_upper ? high : low) + swap_float<MASK>(is_upper ? low : high);
    }
}

// Lane l gets the product of input row l / 8 and weight row l / 4 mod 2.
MO_INLINE float multiply_tile(const Pair& pair, const Rows& input, u32 first_row, u32 rows, u32 length) {
    static_assert(TILE_ROWS == 4, "the tree hands eight sums to 32 lanes");
    const u64 addresses =
        address_of(pair.rows[0]) | address_of(pair.rows[1]) | address_of(input.address) | input.stride;
    float sums[2 * TILE_ROWS] = {};
    if (addresses % 16 == 0 && length % 8 == 0) {
        accumulate<true>(pair, input, first_row, rows, length, sums);
    } else {
        accumulate<false>(pair, input, first_row, rows, length, sums);
    }
    fold_sums<16>(sums);
    fold_sums<8>(sums);
    fold_sums<4>(sums);
    const float sum = sums[0] + swap_float<2>(sums[0]);
    return sum + swap_float<1>(sum);
}

// A team's next (tile, pair) item. The grid's teams take items in turn, running on from one expert to the next.
struct ItemCursor {
    u32 pairs, tile, pair;
};

MO_INLINE ItemCursor first_item(u32 pairs) {
    const u32 team = thread_in_grid() / TEAM;
    return {pairs, team / pairs, team % pairs};
}

// Calls `work(pair, first row, rows)` for this team's items among rows `begin` to `end`.
template <class Work>
MO_INLINE void take_items(ItemCursor& cursor, u32 begin, u32 end, Work work) {
    const u32 tiles = divide_up(end - begin, TILE_ROWS);
    while (cursor.tile < tiles) {
        const u32 first_row = begin + cursor.tile * TILE_ROWS;
        work(cursor.pair, first_row, lesser(end - first_row, TILE_ROWS));
        cursor.pair += grid_threads() / TEAM;
        cursor.tile += cursor.pair / cursor.pairs;
        cursor.pair %= cursor.pairs;
    }
    cursor.tile -= tiles;
}

// Writes output columns 2 pair and 2 pair + 1 of a tile.
MO_INLINE void linear_tile(const Rows& weight, const Values& bias, const Rows& input, u32 length,
                           const Rows& output, u32 pair, u32 first_row, u32 rows) {
    const u32 second = lesser(2 * pair + 1, weight.count - 1);
    const Pair weights = {{row_at(weight, 2 * pair), row_at(weight, second)}, weight.dtype};
    float sum = multiply_tile(weights, input, first_row, rows, length);
    const u32 row = team_lane() / 8, column = 2 * pair + team_lane() / 4 % 2;
    if (team_lane() % 4 != 0 || row >= rows || column >= weight.count) return;
    if (bias.address) sum += load_float(bias.address, column, bias.dtype);
    store_float(row_at(output, first_row + row), column, output.dtype, sum);
}

MO_INLINE void project(const ProjectArgs& a) {
    ItemCursor cursor = first_item(divide_up(a.weight.count, 2));
    take_items(cursor, 0, a.input.count, [&](u32 pair, u32 first_row, u32 rows) {
        linear_tile(a.weight, a.bias, a.input, a.hidden, a.output, pair, first_row, rows);
    });
}

// Matrix 0, 1 or 2 of an expert: gate, up or down.
MO_INLINE Rows expert_matrix(const MlpArgs& a, u32 expert, u32 matrix, u32 rows) {
    const u64* entry = a.table + (expert * 3 + matrix) * ENTRY_WORDS;
    const u64 first = entry[0] + (matrix == 1 ? a.up_row : 0) * entry[1];
    return {global_bytes(first), entry[1] * (matrix == 2 ? 1 : a.row_step), a.weight_type, rows};
}

// Calls `work(expert, pair, first row, rows)` for this team's items. Idle experts cost a ballot.
template <class Work>
MO_INLINE void for_each_item(const MlpArgs& a, u32 pairs, Work work) {
    ItemCursor cursor = first_item(pairs);
    for (u32 base = 0; base < a.experts; base += TEAM) {
        u32 begin = 0, count = 0;
        if (base + team_lane() < a.experts) {
            begin = a.offsets ? lesser(a.offsets[base + team_lane()], a.input.count) : 0;
            count = lesser(a.counts ? a.counts[base + team_lane()] : NONE, a.input.count - begin);
        }
        for (u32 busy = team_ballot(count != 0); busy; busy &= busy - 1) {
            const u32 lane = lowest_bit(busy), first = team_shuffle(begin, lane);
            take_items(cursor, first, first + team_shuffle(count, lane),
                 [&](u32 pair, u32 first_row, u32 rows) { work(base + lane, pair, first_row, rows); });
        }
    }
}

MO_INLINE void gate_and_up(const MlpArgs& a) {
    for_each_item(a, a.intermediate, [&](u32 expert, u32 column, u32 first_row, u32 rows) {
        const Pair pair = {{row_at(expert_matrix(a, expert, 0, a.intermediate), column),
                            row_at(expert_matrix(a, expert, 1, a.intermediate), column)},
                           a.weight_type};
        const float gate = multiply_tile(pair, a.input, first_row, rows, a.hidden);
        const float up = swap_float<4>(gate);
        if (team_lane() % 8 != 0 || team_lane() / 8 >= rows) return;
        store(row_at(a.inner, first_row + team_lane() / 8), column, gate * sigmoid(gate) * up);
    });
}

MO_INLINE void down(const MlpArgs& a) {
    for_each_item(a, divide_up(a.hidden, 2), [&](u32 expert, u32 pair, u32 first_row, u32 rows) {
        const Rows weight = expert_matrix(a, expert, 2, a.hidden);
        linear_tile(weight, Values{}, a.inner, a.intermediate, a.output, pair, first_row, rows);
    });
}

}  // namespace mo
