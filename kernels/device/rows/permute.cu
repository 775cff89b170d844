// Copying tokens to their rows.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "generated.h"
#include "rows/copy.h"
#include "rows/share.h"

namespace mo {

MO_INLINE Places places_of(const PermuteArgs& a, u32 token) {
    const u32 first = token * a.slots;
    const auto row_of = [&](u32 slot) {
        return in_range(i32(a.positions[first + slot]), a.output.count, a.status, BAD_POSITION);
    };
    return list_places(a.output, a.slots, row_of, [&](u32 slot) { return a.weights ? a.weights[first + slot] : 1.0f; });
}

MO_INLINE void permute(const PermuteArgs& a) {
    const Share share = wave_share(a.tiling, a.columns);
    for (u32 token = share.first_row; token < a.input.count; token += share.step) {
        const Places places = places_of(a, token);
        copy_to_rows(row_at(a.input, token), places, a.output.dtype, share, a.columns, a.is_wide, a.weights != nullptr);
        if (a.scales.columns && share.begin == 0) carry_scales(row_at(a.input_scales, token), a.scales, places);
    }
}

}  // namespace mo
