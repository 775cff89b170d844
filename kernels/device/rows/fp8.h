// Quantising a row to FP8. A lane holds 16 values, so eight lanes hold the 128 that share a scale,
// and a team the four scales of one UE8M0 word.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/math.h"
#include "common/threads.h"
#include "generated.h"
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

MO_INLINE Quantized quantize(const Fp8& format, const Eight (&x)[2], float weight, bool exists) {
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

    float scale = as_f32(amax) / format.target;
    Quantized result = {{}, as_u32(scale)};
    if (format.scales_are_exponents) {
        const u32 exponent = (as_u32(scale) + 0x7fffff) >> 23;
        scale = as_f32(exponent << 23);
        result.scale_word = exists ? exponent << team_lane() / 8 * 8 : 0;
        result.scale_word |= team_swap<8>(result.scale_word);
        result.scale_word |= team_swap<16>(result.scale_word);
    }
    const float inverse = 1.0f / scale;
    MO_UNROLL for (u32 i = 0; i < 16; ++i) {
        result.codes.words[i / 4] |= to_fp8(values[i] * inverse, format) << i % 4 * 8;
    }
    return result;
}

// Calls `take(x, column)` with each 16 values of this lane. Lanes past the row's end take part, with zeros.
template <bool WIDE, class Take>
MO_INLINE void for_each_sixteen(const u8* from, u32 type, const Share& share, u32 columns, Take take) {
    for (u32 base = share.begin; base < share.end; base += LANES * 16) {
        const u32 column = base + wave_lane() * 16;
        Packed packed[2] = {};
        MO_UNROLL for (u32 half = 0; half < 2; ++half) {
            if (column < columns) packed[half] = load_eight<WIDE>(from, column + 8 * half, columns, type);
        }
        const Eight x[2] = {unpack(packed[0], type), unpack(packed[1], type)};
        take(x, column);
    }
}

template <bool WIDE>
MO_INLINE void store_codes(u64 row, u32 column, u32 columns, const Chunk& codes) {
    u8* to = global_bytes(row + column);
    if (WIDE) return store(to, 0, codes);
    // Opaque, or AMD's compilers keep a mask for each byte across the caller's loop.
    const u32 left = opaque(columns - column);
    MO_UNROLL for (u32 i = 0; i < 16; ++i) {
        if (i < left) to[i] = u8(codes.words[i / 4] >> i % 4 * 8);
    }
}

// The word of a row's scales that the lane at `column` stores, or NONE.
MO_INLINE u32 scale_word_at(const Fp8& format, u32 column) {
    const u32 word = format.scales_are_exponents ? column / (4 * FP8_GROUP) : column / FP8_GROUP;
    return column == word * (format.scales_are_exponents ? 4 * FP8_GROUP : FP8_GROUP) ? word : NONE;
}

}  // namespace mo
