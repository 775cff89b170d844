// Which rows a block multiplies. The counts are on the device, so every wave works that out for itself.

#pragma once

#include "arch/target.h"
#include "common/threads.h"
#include "gemm/operands.h"
#include "generated.h"

namespace mo {

// Some of one expert's rows, by one tile of its weights. There is no more work if `rows` is 0.
struct Work {
    u32 expert, first_row, rows, weight_tile;
};

// A block's way through the experts. It only goes forward.
struct Walk {
    u32 expert, earlier_tiles;
};

// Each expert's rows are cut into tiles of TOKENS, which are numbered through all experts.
template <u32 TOKENS>
MO_INLINE Work find_work(const ProductArgs& a, Walk& walk, u32 token_tile, u32 weight_tile) {
    constexpr u32 EACH = 4;
    for (; walk.expert < a.experts; walk.expert += EACH * TEAM) {
        const u32 first = walk.expert + team_lane() * EACH, wanted = token_tile - walk.earlier_tiles;
        Segment segments[EACH];
        u32 own = 0;
        MO_UNROLL for (u32 i = 0; i < EACH; ++i) {
            segments[i] = segment_of(a, first + i);
            own += divide_up(segments[i].count, TOKENS);
        }
        const u32 inclusive = team_scan(own), holders = team_ballot(wanted < inclusive);
        if (uniform(holders) == 0) {
            walk.earlier_tiles += uniform(team_shuffle(inclusive, TEAM - 1));
            continue;
        }
        Work work = {};
        // Past the tile's expert this wraps around, and so finds no other.
        u32 tile = wanted - (inclusive - own);
        MO_UNROLL for (u32 i = 0; i < EACH; ++i) {
            const u32 tiles = divide_up(segments[i].count, TOKENS), before = tile * TOKENS;
            if (tile < tiles) work = {first + i, segments[i].begin + before, lesser(segments[i].count - before, TOKENS), 0};
            tile -= tiles;
        }
        const u32 holder = lowest_bit(holders);
        return {uniform(team_shuffle(work.expert, holder)), uniform(team_shuffle(work.first_row, holder)),
                uniform(team_shuffle(work.rows, holder)), weight_tile};
    }
    return {};
}

}  // namespace mo
