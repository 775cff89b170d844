// Writes the clock into a ring. The place comes from a counter on the device, so every replay of a
// graph writes new marks. `moeity_core::ops::timeline` has the rules, and the same for the host.

#pragma once

#include "arch/target.h"
#include "common/threads.h"
#include "generated.h"

namespace mo {

MO_INLINE u32 team_total(u32 x) {
    x += team_swap<16>(x);
    x += team_swap<8>(x);
    x += team_swap<4>(x);
    x += team_swap<2>(x);
    return x + team_swap<1>(x);
}

MO_INLINE void mark(const MarkArgs& a) {
    if (thread_index() >= TEAM) return;
    const u64 ticks = mark_ticks();
    u32 rows = 0, used = 0;
    for (u32 expert = team_lane(); expert < a.experts; expert += TEAM) {
        const i32 count = i32(a.counts[expert]);
        rows += count > 0 ? u32(count) : 0;
        used += count > 0;
    }
    rows = team_total(rows);
    used = team_total(used);
    if (team_lane() != 0) return;

    MarkState state = *a.state;
    if (a.kind == MARK_OPEN_STEP) state.gate = GATE_OPEN;
    const bool closes = a.kind == MARK_CLOSE_STEP;
    // The host's memory is far, so it is asked for room only when what we know of has run out.
    if (state.gate == GATE_OPEN && !closes && state.next + 2 > state.limit) {
        state.limit = load_acquire(a.ring + RING_TAKEN) + a.capacity;
        if (state.next + 2 > state.limit) state.gate = a.kind == MARK_OPEN_STEP ? GATE_REFUSED : GATE_FULL;
    }
    if (state.gate == GATE_OPEN || (state.gate == GATE_FULL && closes)) {
        u64* words = a.ring + RING_HEADER + (state.next++ & (a.capacity - 1)) * MARK_WORDS;
        store_visible(words, ticks);
        store_visible(words + 1, u64(used) << 32 | rows);
        store_visible(words + 2, a.payload0);
        store_visible(words + 3, a.payload1);
        store_visible(words + 4, a.payload2);
        store_visible(words + 5, a.payload3);
    } else if (state.gate != GATE_CLOSED && a.kind == MARK_BEGIN) {
        state.lost += 1;
    }
    if (closes && state.gate != GATE_CLOSED) {
        state.gate = GATE_CLOSED;
        store_visible(a.ring + RING_LOST, state.lost);
        store_release(a.ring + RING_WRITTEN, state.next);
        store_release(a.ring + RING_STEPS, ++state.steps);
    }
    *a.state = state;
}

}  // namespace mo
