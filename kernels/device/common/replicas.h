// Choosing among the replicas of an expert. The table is ours, so it is trusted.

#pragma once

#include "arch/target.h"
#include "generated.h"

namespace mo {

// An expert's slots, ascending.
struct Replicas {
    Global<const u32> slots;
    u32 count;
};

MO_INLINE Replicas replicas_of(const ReplicaTable& table, u32 expert) {
    const u32* firsts = table.words + STAMP_WORDS;
    const u32 first = firsts[expert];
    return {firsts + table.experts + 1 + first, firsts[expert + 1] - first};
}

// The slot that comes `number` places after the one whose turn it is.
MO_INLINE u32 choose_slot(const Replicas& replicas, u32 number, u32 turn) {
    return replicas.slots[(number + turn % replicas.count) % replicas.count];
}

// How many of `rows` rows the replica at `index` gets, if they are dealt out from `turn` on.
MO_INLINE u32 share_of(const Replicas& replicas, u32 index, u32 rows, u32 turn) {
    const u32 count = replicas.count;
    return rows / count + ((index + count - turn % count) % count < rows % count);
}

// A slot's id on this rank, or NONE.
MO_INLINE u32 local_slot(const ReplicaTable& table, u32 slot) {
    const u32 local = slot - table.rank * table.rank_slots;
    return local < table.rank_slots ? local : NONE;
}

}  // namespace mo
