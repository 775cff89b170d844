// Sharing an expert's rows among its replicas, once every rank's counts are known.

#pragma once

#include "arch/target.h"
#include "common/replicas.h"
#include "common/threads.h"
#include "generated.h"

namespace mo {

// Rows that have no replica yet: of all ranks, of those before this one, and of those up to it.
struct Supply {
    u32 all, before, through;
};

MO_INLINE void add(Supply& sum, const Supply& other) {
    sum = {sum.all + other.all, sum.before + other.before, sum.through + other.through};
}

// Gives the first rows to some replicas in order. A plan's `start` holds the rows that it still
// lacks, and its `number_shift` those that it has from the ranks before this one.
MO_INLINE void serve(const RankSetup& s, Supply& supply, const u32* slots, u32 begin, u32 end) {
    MO_NO_UNROLL for (u32 index = begin; index < end; ++index) {
        BucketPlan& plan = s.plan.buckets[slots[index]];
        const u32 lacks = plan.start;
        const Supply taken = {lesser(supply.all, lacks), lesser(supply.before, lacks), lesser(supply.through, lacks)};
        plan.start = lacks - taken.all;
        plan.number_shift += taken.before;
        s.sent.slot_counts[slots[index]] += taken.through - taken.before;
        supply = {supply.all - taken.all, supply.before - taken.before, supply.through - taken.through};
    }
}

// Gives each replica an equal share of `total` rows: from its own rank, then from its node, then in
// rank order. `counts` is the expert's column of the table of all ranks' counts.
MO_INLINE void share_rows(const HandshakeArgs& a, const Replicas& replicas, const u32* counts, u32 total, u32 turn) {
    const RankSetup& s = a.setup;
    MO_NO_UNROLL for (u32 index = 0; index < replicas.count; ++index) {
        BucketPlan& plan = s.plan.buckets[replicas.slots[index]];
        plan.total = plan.start = share_of(replicas, index, total, turn);
        plan.number_shift = s.sent.slot_counts[replicas.slots[index]] = 0;
    }
    Supply everywhere = {};
    MO_NO_UNROLL for (u32 rank = 0, next = 0; rank < s.ranks;) {
        Supply on_node = {};
        const u32 node_start = next;
        MO_NO_UNROLL for (const u32 end = rank + a.replicas.node_ranks; rank < end; ++rank) {
            const u32 all = counts[rank * s.buckets.count_words], first = next;
            Supply supply = {all, rank < s.rank ? all : 0, rank <= s.rank ? all : 0};
            while (next < replicas.count && replicas.slots[next] < (rank + 1) * a.replicas.rank_slots) next += 1;
            serve(s, supply, replicas.slots, first, next);
            add(on_node, supply);
        }
        serve(s, on_node, replicas.slots, node_start, next);
        add(everywhere, on_node);
    }
    serve(s, everywhere, replicas.slots, 0, replicas.count);
}

}  // namespace mo
