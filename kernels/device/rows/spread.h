// Copying the bytes of one row to several.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/threads.h"
#include "generated.h"

namespace mo {

// A lane's part of spread_units, from byte `at` on: COUNT units at a time, and the rest in halves of that.
template <class Unit, u32 COUNT, class Destination>
MO_INLINE void spread_runs(const u8* from, u32 at, u32 end, u32 copies, Destination destination) {
    constexpr u32 STEP = LANES * sizeof(Unit);
    MO_NO_UNROLL for (; at + (COUNT - 1) * STEP < end; at += COUNT * STEP) {
        Unit held[COUNT];
        MO_UNROLL for (u32 i = 0; i < COUNT; ++i) held[i] = load<Unit>(from + at, i * LANES);
        MO_NO_UNROLL for (u32 copy = 0; copy < copies; ++copy) {
            const u64 to = destination(copy);
            if (!to) continue;
            MO_UNROLL for (u32 i = 0; i < COUNT; ++i) store(global_bytes(to) + at, i * LANES, held[i]);
        }
    }
    if constexpr (COUNT > 1) {
        if (at < end) spread_runs<Unit, COUNT / 2>(from, at, end, copies, destination);
    }
}

// A wave reads bytes `begin` to `end` of a row once, and writes them to each of `copies` rows at the
// addresses that `destination` gives. An address of 0 is skipped.
template <class Unit, class Destination>
MO_INLINE void spread_units(const u8* from, u32 begin, u32 end, u32 copies, Destination destination) {
    spread_runs<Unit, COPY_DEPTH>(from, begin + wave_lane() * u32(sizeof(Unit)), end, copies, destination);
}

template <class Destination>
MO_INLINE void spread(bool wide, const u8* from, u32 begin, u32 end, u32 copies, Destination to) {
    if (wide) {
        spread_units<Chunk>(from, begin, end, copies, to);
    } else {
        spread_units<u8>(from, begin, end, copies, to);
    }
}

}  // namespace mo
