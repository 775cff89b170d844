// Permuting with FP8 quantisation. A lane holds 16 values, so eight lanes hold the 128 that share
// a scale, and a team the four scales of one UE8M0 word.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/math.h"
#include "common/threads.h"
#include "generated.h"
#include "rows/copy.h"
#include "rows/permute.cu"
#include "rows/share.h"

namespace mo {

// The nearest code, ties to even, saturating.
MO_INLINE u32 to_fp8(float x, const Fp8& format) {
    const u32 bits = magnitude_bits(x);
    // Adding this leaves a subnormal's code in the low bits, rounded by the hardware.
    const float rounder = power_of_two(21 - format.bias);
    const u32 subnormal = as_u32(as_f32(bits) + rounder) - as_u32(rounder);
    const u32 normal = (bits - ((127 - format.bias) << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    const u32 code = bits < (128 - format.bias) << 23 ? subnormal : lesser(normal, format.largest);
    const u32 sign = code || format.has_negative_zero ? as_u32(x) >> 24 & 0x80 : 0;
    return is_nan(x) ? format.largest + 1 : code | sign;
}

struct Quantized {
    Chunk codes;
    u32 scale_word;
};

MO_INLINE Quantized quantize(const PermuteArgs& a, const Eight (&x)[2], float weight, bool exists) {
    float values[16];
    u32 amax = as_u32(MIN_AMAX);
    MO_UNROLL for (u32 i = 0; i < 16; ++i) {
        values[i] = x[i / 8].values[i % 8] * weight;
        const u32 bits = magnitude_bits(values[i]);
        amax = greater(amax, bits < INFINITY_BITS ? bits : 0);
    }
    amax = greater(amax, team_swap<1>(amax));
    amax = greater(amax, team_swap<2>(amax));
    amax = greater(amax, team_swap<4>(amax));

    float scale = as_f32(amax) / a.format.target;
    Quantized result = {{}, as_u32(scale)};
    if (a.scales_are_exponents) {
        const u32 exponent = (as_u32(scale) + 0x7fffff) >> 23;
        scale = as_f32(exponent << 23);
        result.scale_word = exists ? exponent << team_lane() / 8 * 8 : 0;
        result.scale_word |= team_swap<8>(result.scale_word);
        result.scale_word |= team_swap<16>(result.scale_word);
    }
    const float inverse = 1.0f / scale;
    MO_UNROLL for (u32 i = 0; i < 16; ++i) {
        result.codes.words[i / 4] |= to_fp8(values[i] * inverse, a.format) << i % 4 * 8;
    }
    return result;
}

template <bool WIDE>
MO_INLINE void quantize_row(const PermuteArgs& a, const Share& share, const u8* from, const Places& places) {
    for (u32 base = share.begin; base < share.end; base += LANES * 16) {
        const u32 column = base + wave_lane() * 16;
        const bool exists = column < a.columns;
        const u32 scale = a.scales_are_exponents ? column / (4 * FP8_GROUP) : column / FP8_GROUP;
        const bool has_scale = column == scale * (a.scales_are_exponents ? 4 * FP8_GROUP : FP8_GROUP);
        Packed packed[2] = {};
        MO_UNROLL for (u32 half = 0; half < 2; ++half) {
            if (exists) packed[half] = load_eight<WIDE>(from, column + 8 * half, a.columns, a.input.dtype);
        }
        const Eight x[2] = {unpack(packed[0], a.input.dtype), unpack(packed[1], a.input.dtype)};

        Quantized result = {};
        MO_NO_UNROLL for (u32 copy = 0; copy < places.count; ++copy) {
            const Place place = places.list[copy];
            if (a.weights || copy == 0) result = quantize(a, x, place.weight, exists);
            if (!exists) continue;
            u8* to = global_bytes(place.address + column);
            if (WIDE) {
                store(to, 0, result.codes);
            } else {
                MO_UNROLL for (u32 i = 0; i < 16; ++i) {
                    if (column + i < a.columns) to[i] = u8(result.codes.words[i / 4] >> i % 4 * 8);
                }
            }
            if (has_scale) store(scale_at(a.scales, place.row, scale), 0, result.scale_word);
        }
    }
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
