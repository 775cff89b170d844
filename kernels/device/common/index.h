// Writing the arrays that tell a GEMM which rows are whose.

#pragma once

#include "arch/target.h"
#include "common/threads.h"
#include "generated.h"

namespace mo {

// The rows that the layout sets aside for an expert that has `size`.
MO_INLINE u32 room_for(const RowIndex& index, u32 size) {
    if (index.is_masked) return index.block;
    return index.block == 1 ? size : divide_up(size, index.block) * index.block;
}

MO_INLINE void write_row(const RowIndex& index, u32 row, u32 entry, u32 expert, u32 weight_bits) {
    if (index.indices) index.indices[row] = entry;
    if (index.row_experts) index.row_experts[row] = expert;
    if (index.row_weights) index.row_weights[row] = weight_bits;
}

// The whole grid writes all but the live rows: counts, offsets, block ids, and padding up to `rows`.
template <class ExpertOf>
MO_INLINE void finish_index(const RowIndex& index, u32 buckets, const u32* sizes, const u32* starts,
                            u32 rows, ExpertOf expert_of) {
    for (u32 bucket = thread_in_grid(); bucket <= buckets; bucket += grid_threads()) {
        if (index.offsets) index.offsets[bucket] = starts[bucket];
        if (index.counts && bucket < buckets) index.counts[bucket] = sizes[bucket];
    }

    const bool has_rows = index.indices || index.row_experts || index.row_weights;
    const bool has_gaps = has_rows && (index.is_masked || index.block > 1);
    if (has_gaps || index.block_experts) {
        for (u32 bucket = thread_in_grid() / TEAM; bucket < buckets; bucket += grid_threads() / TEAM) {
            const u32 begin = starts[bucket], end = starts[bucket + 1];
            for (u32 row = begin + sizes[bucket] + team_lane(); has_gaps && row < end; row += TEAM) {
                write_row(index, row, index.padding, NONE, 0);
            }
            if (!index.block_experts || begin == end) continue;
            for (u32 block = begin / index.block + team_lane(); block < end / index.block; block += TEAM) {
                index.block_experts[block] = expert_of(bucket);
            }
        }
    }

    const u32 total = starts[buckets];
    for (u32 row = total + thread_in_grid(); has_rows && row < rows; row += grid_threads()) {
        write_row(index, row, index.padding, NONE, 0);
    }
    if (!index.block_experts) return;
    const u32 blocks = divide_up(rows, index.block);
    for (u32 block = total / index.block + thread_in_grid(); block < blocks; block += grid_threads()) {
        index.block_experts[block] = NONE;
    }
}

}  // namespace mo
