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

// Where a rank's counts start in a table, for the step that `steps` numbers.
MO_INLINE u32 counts_of(const RankSetup& s, u32 steps, u32 rank) {
    return (steps % 2 * s.ranks + rank) * s.buckets.count_words;
}

// The block's first `threads` threads write our flag at every peer.
MO_INLINE void signal(const RankSetup& s, u64 value, u32 threads) {
    for (u32 peer = thread_index(); peer < s.ranks; peer += threads) {
        store_release(reinterpret_cast<u64*>(global_bytes(s.peers[peer].flag)), value);
    }
}

// Whether other devices wait on what this one writes.
MO_INLINE bool has_flags(const RankSetup& s) { return s.delivery == DIRECT; }

}  // namespace mo
