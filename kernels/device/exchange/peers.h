// What the exchange's kernels share. docs/exchange.md explains the protocol.

#pragma once

#include "arch/target.h"
#include "common/threads.h"
#include "generated.h"

namespace mo {

MO_INLINE u32 first_of(const Split& split, u32 rank) { return rank * split.each + lesser(rank, split.larger); }

MO_INLINE u32 owner_of(const Split& split, u32 item) {
    const u32 in_larger = split.larger * (split.each + 1);
    return item < in_larger ? item / (split.each + 1) : split.larger + (item - in_larger) / split.each;
}

MO_INLINE u32 own_buckets(const RankSetup& s) {
    return first_of(s.buckets.owners, s.rank + 1) - first_of(s.buckets.owners, s.rank);
}

// A row of a peer's matrix that is laid out like ours.
MO_INLINE u8* peer_row(u64 address, const Rows& like, u32 row) { return global_bytes(address + row * like.stride); }

// Whether other devices wait on what this one writes.
MO_INLINE bool has_flags(const RankSetup& s) { return s.delivery == DIRECT; }

}  // namespace mo
