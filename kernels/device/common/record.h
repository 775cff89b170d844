// Adding a call's counts to a recorder. One thread begins the entry; after a barrier, or in a later
// launch, one block adds the counts and any thread writes ids.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "generated.h"

namespace mo {

// What the beginning leaves for the rest: the call's first row of the token buffer, and whether the
// layer's row of the ring is still of an older pass.
constexpr u32 FIRST_TOKEN = RECORDER_SPARE, IS_FRESH = RECORDER_SPARE + 1;

MO_INLINE bool is_recording(const Record& r) { return r.state && r.state[RECORDER_IS_ON]; }

MO_INLINE u64 pass_number(const Record& r) { return r.state[RECORDER_PASS] / PASS_KINDS - 1; }

// The remainder of a 64-bit division, in the 32-bit ones that are short on a GPU. A ring is at
// most 2^20 long, so eight bits at a time fit.
MO_INLINE u32 ring_row(const Record& r) {
    const u64 number = pass_number(r);
    u32 row = u32(number >> 24) % r.passes;
    MO_NO_UNROLL for (u32 shift = 24; shift > 0; shift -= 8) row = (row << 8 | u8(number >> (shift - 8))) % r.passes;
    return row;
}

MO_INLINE void begin_entry(const Record& r, u32 tokens) {
    if (!is_recording(r)) return;
    u64* state = r.state;
    const u64 first_layer = state[RECORDER_FIRST_LAYER];
    if (first_layer == 0 || (!r.continues && r.layer < first_layer)) {
        state[RECORDER_FIRST_LAYER] = r.layer + 1;
        state[RECORDER_PASS] = (state[RECORDER_PASS] / PASS_KINDS + 1) * PASS_KINDS + r.kind;
    }
    state[FIRST_TOKEN] = state[RECORDER_TOKENS];
    state[RECORDER_TOKENS] += tokens;
    if (!r.passes) return;
    u64* label = r.labels + ring_row(r);
    state[IS_FRESH] = *label != state[RECORDER_PASS];
    *label = state[RECORDER_PASS];
}

// A layer's totals, and its counts of this pass.
struct Entry {
    Global<u64> totals;
    Global<u32> pass;
    bool is_fresh;
};

MO_INLINE Entry entry_of(const Record& r) {
    if (!r.passes) return {r.totals, nullptr, false};
    return {r.totals, r.ring + u64(ring_row(r)) * r.columns, r.state[IS_FRESH] != 0};
}

// Every column is added to once, by one thread.
MO_INLINE void add_rows(const Entry& entry, u32 column, u32 rows) {
    entry.totals[column] += rows;
    if (!entry.pass) return;
    const u32 sum = rows + (entry.is_fresh ? 0 : entry.pass[column]);
    entry.pass[column] = sum < rows ? NONE : sum;
}

MO_INLINE bool records_ids(const Record& r) { return r.token_capacity && is_recording(r); }

// Writes one id, with its slot or NONE, to its token's row of the buffer if it has one.
MO_INLINE void record_id(const Record& r, const Assignments& a, u32 index, u32 slot) {
    const u64 token = r.state[FIRST_TOKEN] + index / a.slots;
    if (token >= r.token_capacity) return;
    u32* words = r.tokens + token * (TOKEN_HEADER + a.slots);
    const u32 id = in_range(load_integer(a.ids, index), a.experts + a.identity_experts, nullptr, 0);
    words[TOKEN_HEADER + index % a.slots] = slot << 16 | (id & 0xffff);
    if (index % a.slots != 0) return;
    words[0] = u32(pass_number(r));
    words[1] = r.layer;
}

}  // namespace mo
