// The elementary functions, operation for operation as in moeity-core's math.rs.

#pragma once

#include "arch/target.h"
#include "generated.h"

namespace mo {

constexpr u32 MAGNITUDE_BITS = 0x7fffffff;
constexpr u32 INFINITY_BITS = 0x7f800000;

MO_INLINE u32 magnitude_bits(float x) { return as_u32(x) & MAGNITUDE_BITS; }
MO_INLINE float magnitude(float x) { return as_f32(magnitude_bits(x)); }
MO_INLINE bool is_nan(float x) { return magnitude_bits(x) > INFINITY_BITS; }
MO_INLINE float not_a_number() { return as_f32(0x7fc00000); }

// An integer that orders as the float does, with -0 equal to +0. No float but NaN maps to 0.
MO_INLINE u32 to_key(float x) {
    const u32 bits = as_u32(x + 0.0f);
    return bits ^ (u32(i32(bits) >> 31) | ~MAGNITUDE_BITS);
}
MO_INLINE float from_key(u32 key) { return as_f32(key ^ (~u32(i32(key) >> 31) | ~MAGNITUDE_BITS)); }

MO_INLINE float clean(float x) { return x > LARGEST ? LARGEST : x >= -LARGEST ? x : -LARGEST; }

MO_INLINE float power_of_two(u32 exponent) { return as_f32((exponent + 127) << 23); }

MO_INLINE float exponential(float x) {
    x = x < EXP_MIN ? EXP_MIN : x > EXP_MAX ? EXP_MAX : x;
    const float shifted = fused(x, LOG2_E, ROUNDER);
    const float n = shifted - ROUNDER;
    const float r = fused(n, -LN2_LOW, fused(n, -LN2_HIGH, x));
    const u32 exponent = as_u32(shifted) - as_u32(ROUNDER);
    const u32 half = u32(i32(exponent) >> 1);
    return exp_series(r) * power_of_two(half) * power_of_two(exponent - half);
}

MO_INLINE float log_one_plus(float y) {
    const float u = 1.0f + y;
    const u32 k = (as_u32(u) - as_u32(SQRT_HALF)) >> 23;
    const float f = as_f32(as_u32(u) - (k << 23)) - 1.0f;
    const float lost_in_u = y > 1.0f ? 1.0f - (u - y) : y - (u - 1.0f);
    const float s = f / (2.0f + f);
    const float z = s * s;
    const float small = fused(float(k), LN2_LOW, lost_in_u / u);
    const float tail = fused(s, fused(z, log_series(z), -f), small);
    return fused(float(k), LN2_HIGH, f + tail);
}

// The sigmoid in two steps, for a caller that overlaps several.
MO_INLINE float sigmoid_power(float x) { return exponential(-magnitude(x)); }
MO_INLINE float sigmoid_from(float x, float power) { return (x >= 0.0f ? 1.0f : power) / (1.0f + power); }
MO_INLINE float sigmoid(float x) { return sigmoid_from(x, sigmoid_power(x)); }

MO_INLINE float hyperbolic_tangent(float x) {
    if (magnitude(x) < TANH_NEAR) return x * tanh_series(x * x);
    const float power = exponential(-2.0f * magnitude(x));
    return as_f32(as_u32((1.0f - power) / (1.0f + power)) | (as_u32(x) & ~MAGNITUDE_BITS));
}

MO_INLINE float sqrt_softplus(float x) {
    return square_root(x > SOFTPLUS_LINEAR ? x : log_one_plus(exponential(x)));
}

}  // namespace mo
