// A wave's share of a matrix, and its list of the rows that it reads or writes.

#pragma once

#include "arch/target.h"
#include "common/threads.h"
#include "generated.h"

namespace mo {

// This wave's list in shared memory, of at most `most` items.
template <class Item>
MO_INLINE Item* wave_list(u32 most) {
    static_assert(sizeof(Item) == ITEM_BYTES, "the launch plans size shared memory by this");
    return reinterpret_cast<Item*>(shared_memory()) + wave_in_block() * most;
}

// Lists `item_at(i)` for i below `count`, without those whose address is 0, and returns how many stay.
// The lanes look a token's slots up side by side, so moving its rows has no dependent load and no hole.
template <class Item, class ItemAt>
MO_INLINE u32 fill_list(Item* items, u32 count, ItemAt item_at) {
    sync_wave();  // the last list may still be in use
    u32 listed = 0;
    MO_NO_UNROLL for (u32 base = 0; base < count; base += LANES) {
        Item item = {};
        if (base + wave_lane() < count) item = item_at(base + wave_lane());
        const u64 present = wave_ballot(item.address != 0);
        if (item.address) items[listed + popcount(present & earlier_lanes())] = item;
        listed += popcount(present);
    }
    sync_wave();
    return listed;
}

// A wave's share of a matrix: these columns of every `step`-th row from `first_row` on.
struct Share {
    u32 first_row, step, begin, end;
};

MO_INLINE Share wave_share(const Tiling& tiling, u32 columns) {
    const u32 wave = thread_in_grid() / LANES;
    const u32 row = wave / tiling.pieces;
    const u32 begin = wave % tiling.pieces * tiling.span;
    return {row < tiling.rows ? row : NONE, tiling.rows, begin, lesser(begin + tiling.span, columns)};
}

}  // namespace mo
