// Permuting with FP8 quantisation.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "generated.h"
#include "rows/copy.h"
#include "rows/fp8.h"
#include "rows/permute.cu"
#include "rows/share.h"

namespace mo {

template <bool WIDE>
MO_INLINE void quantize_row(const PermuteArgs& a, const Share& share, const u8* from, const Places& places) {
    for_each_sixteen<WIDE>(from, a.input.dtype, share, a.columns, [&](const Eight(&x)[2], u32 column) {
        const u32 scale = scale_word_at(a.format, column);
        Quantized result = {};
        MO_NO_UNROLL for (u32 copy = 0; copy < places.count; ++copy) {
            const Place place = places.list[copy];
            if (a.weights || copy == 0) result = quantize(a.format, x, place.weight, column < a.columns);
            if (column >= a.columns) continue;
            store_codes<WIDE>(place.address, column, a.columns, result.codes);
            if (scale != NONE) store(scale_at(a.scales, place.row, scale), 0, result.scale_word);
        }
    });
}

MO_INLINE void permute_to_fp8(const PermuteArgs& a) {
    const Share share = wave_share(a.tiling, a.columns);
    for (u32 token = share.first_row; token < a.input.count; token += share.step) {
        const Places places = places_of(afresh(a), token);
        if (places.count == 0) continue;
        if (a.is_wide) {
            quantize_row<true>(afresh(a), share, row_at(a.input, token), places);
        } else {
            quantize_row<false>(afresh(a), share, row_at(a.input, token), places);
        }
    }
}

}  // namespace mo
