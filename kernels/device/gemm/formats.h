// The quantised formats, which `docs/experts.md` lays out. A thread takes a group of 32 values of one row: `fetch_group`
// loads its bytes, `unpack_group` makes a byte of each code, and `decode_eight` gives the reference's values, bit for bit.
// E2M1 has only eight magnitudes, so `magnitudes_of` scales and rounds those once, and `pick_eight` looks them up.

#pragma once

#include "arch/matrix.h"
#include "arch/target.h"
#include "common/access.h"
#include "common/math.h"
#include "gemm/pieces.h"
#include "generated.h"

namespace mo {

constexpr u32 GROUP = 32;

// One stored row, and what its scales need.
struct CodeRow {
    u64 codes, scales, zero_points;
    u32 format, bytes, scale_type, scales_a_group, has_zero_points, zero_shift;
    float factor, divisor;
};

// In the K formats a byte serves two groups. So two threads split both, and each has a half of either.
MO_INLINE bool splits_groups(u32 format) { return format == Q4_K || format == Q5_K || format == Q6_K; }

MO_INLINE bool is_e2m1(u32 format) { return format == MXFP4 || format == NVFP4 || format == GGUF_MXFP4; }

// The registers hold only one step's bytes, too few to keep memory busy. So the cache is asked for a row this far ahead.
constexpr u32 PREFETCHED_BYTES = 512, SECTOR = 32;

// `group` is among the GROUPS of a step.
template <u32 GROUPS>
MO_INLINE void prefetch_start(const CodeRow& row, u32 group) {
    MO_UNROLL for (u32 i = 0; i < PREFETCHED_BYTES / SECTOR / GROUPS; ++i) {
        const u32 offset = (i * GROUPS + group) * SECTOR;
        if (offset < row.bytes) prefetch(global_bytes(row.codes + offset));
    }
}

// A step covers GROUPS groups of a row. What a block's groups share is loaded with its first step, and kept.
template <u32 GROUPS>
MO_INLINE void fetch_group(const CodeRow& row, u32 group, Fetched& to) {
    const u8* codes = global_bytes(row.codes);
    const u32 block = group / 8, within = group % 8;
    u32(&small)[4] = to.chunks[3].words;
    u32 first = 16 * group, second = 0, third = 0, pieces = 1;
    const auto fetch_half = [&](u32 offset) {
        small[0] = codes[offset];
        small[1] = codes[offset + 1];
    };
    if (row.format == Q4_K || row.format == Q5_K) {
        const bool has_fifth_bits = row.format == Q5_K;
        second = block * (has_fifth_bits ? 176 : 144);
        first = second + (has_fifth_bits ? 48 : 16) + 16 * within;
        third = second + 16 + within % 2 * 16;
        if (within < GROUPS) pieces = has_fifth_bits ? 3 : 2;
    } else if (row.format == MXFP4) {
        small[0] = *global_bytes(row.scales + group);
    } else if (row.format == FP8 || row.format == INT4) {
        const u32 index = u32(u64(group) * row.scales_a_group >> 31);
        const u8* scales = global_bytes(row.scales);
        if (row.scale_type == F32) small[0] = load<u32>(scales, index);
        else if (row.scale_type == U8) small[0] = scales[index];
        else small[0] = load<u16>(scales, index);
        if (row.has_zero_points) small[1] = load<u32>(global_bytes(row.zero_points), index);
        if (row.format == FP8) first = 32 * group, second = first + 16, pieces = 2;
    } else if (row.format == NVFP4) {
        const u8* scales = global_bytes(row.scales + 2 * group);
        small[0] = scales[0];
        small[1] = scales[first + 8 < row.bytes];
    } else if (row.format == Q6_K) {
        const u32 start = block * 210, scale = start + 192 + within / 2 * 4 + within % 2;
        first = start + within / 4 * 64 + within % 2 * 16;
        second = first + 32;
        third = start + 128 + within / 4 * 32 + within % 2 * 16;
        pieces = within % 4 < GROUPS ? 3 : 0;
        if (within < GROUPS) fetch_half(start + 208);
        small[2] = codes[scale];
        small[3] = codes[scale + 2];
    } else if (row.format == IQ4_XS) {
        const u32 start = block * 136;
        first = start + 8 + 16 * within;
        if (within < GROUPS) fetch_half(start);
        if (within % 4 < GROUPS) small[2] = codes[start + 2 + within / 4];
        small[3] = codes[start + 4 + within / 2];
    } else if (row.format == GGUF_MXFP4) {
        small[0] = codes[17 * group];
        first = 17 * group + 1;
    } else {
        const u32 start = group * (row.format == Q8_0 ? 34 : 18);
        fetch_half(start);
        first = start + 2, second = first + 16, pieces = row.format == Q8_0 ? 2 : 1;
    }
    const bool are_whole = first + (row.format == FP8 ? 32 : 16) <= row.bytes;
    fetch_pieces(codes, row.bytes, {{first, second, third}, pieces, are_whole, row.format == GGUF_MXFP4}, to);
    if (first + PREFETCHED_BYTES < row.bytes) prefetch(codes + first + PREFETCHED_BYTES);
}

// A value is (byte - zero) * scale - minimum, with a scale and a minimum for each 16. In FP8 the byte is the code.
// In E2M1 the first four words have the nibbles, in the order of their columns.
struct Codes {
    u32 bytes[8];
    float zero, scales[2], minimums[2];
};

constexpr u32 NIBBLES = 0x0f0f0f0f, LOW_BITS = 0x01010101;

// The bytes that IQ4's table has for a word's eight nibbles, in their order. They are its values plus 128.
MO_INLINE void look_up(u32 word, u32& first, u32& second) {
    const u32 within = word & 0x77777777, which = (word >> 1 & 0x44444444) | 0x32103210;
    const auto four = [&](u32 shift) {
        return pick_bytes(pick_bytes(u32(IQ4_LOW), u32(IQ4_LOW >> 32), within >> shift),
                          pick_bytes(u32(IQ4_HIGH), u32(IQ4_HIGH >> 32), within >> shift), which >> shift);
    };
    first = four(0);
    second = four(16);
}

// 2 to the power of (exponent - 128), for E2M1's doubled values.
MO_INLINE float halved_power(u32 exponent) { return as_f32(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23); }

MO_INLINE float scale_from(u32 bits, u32 type) {
    if (type == U8) return bits == 0xff ? not_a_number() : 2.0f * halved_power(bits);
    return type == F32 ? as_f32(bits) : widen(u16(bits), type);
}

MO_INLINE void unpack_k_nibbles(const CodeRow& row, u32 within, const Fetched& fetched, const Chunk& nibbles, Codes& to) {
    const Chunk header = piece_of<1>(fetched);
    const u32 *h = header.words, shift = within / 2 % 2 * 16;
    const u32 scales = (within < 4 ? h[1] & 0x3f3f3f3f : (h[3] & NIBBLES) | (h[1] >> 2 & 0x30303030)) >> shift;
    const u32 minimums = (within < 4 ? h[2] & 0x3f3f3f3f : (h[3] >> 4 & NIBBLES) | (h[2] >> 2 & 0x30303030)) >> shift;
    MO_UNROLL for (u32 half = 0; half < 2; ++half) {
        to.scales[half] = f16_to_f32(u16(h[0])) * float(scales >> 8 * half & 0xff);
        to.minimums[half] = f16_to_f32(u16(h[0] >> 16)) * float(minimums >> 8 * half & 0xff);
    }
    MO_UNROLL for (u32 i = 0; i < 8; ++i) to.bytes[i] = nibbles.words[i % 4] >> i / 4 * 4 & NIBBLES;
    to.zero = 0.0f;
    if (row.format != Q5_K) return;
    const Chunk bits = piece_of<2>(fetched);
    MO_UNROLL for (u32 i = 0; i < 8; ++i) to.bytes[i] |= (bits.words[i % 4] >> (within / 2 * 2 + i / 4) & LOW_BITS) << 4;
}

MO_INLINE Codes unpack_group(const CodeRow& row, u32 group, const Fetched& fetched) {
    const u32 *small = fetched.chunks[3].words, within = group % 8;
    const Chunk first = piece_of<0>(fetched);
    const auto half = [&] { return f16_to_f32(u16(small[0] | small[1] << 8)); };
    Codes to = {{}, 128.0f, {}, {}};
    const auto scale_all = [&](float scale) { to.scales[0] = to.scales[1] = scale; };
    if (row.format == Q4_K || row.format == Q5_K) {
        unpack_k_nibbles(row, within, fetched, first, to);
    } else if (row.format == MXFP4 || row.format == NVFP4) {
        MO_UNROLL for (u32 i = 0; i < 4; ++i) to.bytes[i] = first.words[i];
        if (row.format == MXFP4) {
            scale_all(small[0] == 0xff ? not_a_number() : halved_power(small[0]));
        } else {
            MO_UNROLL for (u32 i = 0; i < 2; ++i) to.scales[i] = from_e4m3(small[i], false) * row.factor;
            if (row.divisor != 1.0f) to.scales[0] /= row.divisor, to.scales[1] /= row.divisor;
            to.scales[0] *= 0.5f, to.scales[1] *= 0.5f;
        }
    } else if (row.format == FP8) {
        const Chunk second = piece_of<1>(fetched);
        u32 carries = 0;
        MO_UNROLL for (u32 i = 0; i < 8; ++i) {
            to.bytes[i] = (i < 4 ? first : second).words[i % 4];
            carries |= (to.bytes[i] & 0x7f7f7f7f) + LOW_BITS;
        }
        // One NaN makes the row's sums NaN, so it may as well be the scale.
        scale_all(carries & 0x80808080 ? not_a_number() : 256.0f * scale_from(small[0], row.scale_type));
    } else if (row.format == INT4) {
        MO_UNROLL for (u32 i = 0; i < 8; ++i) {
            to.bytes[i] = pick_bytes(first.words[i / 2] & NIBBLES, first.words[i / 2] >> 4 & NIBBLES, i % 2 ? 0x7362 : 0x5140);
        }
        to.zero = row.has_zero_points ? float(small[1] >> row.zero_shift & 15) : 8.0f;
        scale_all(scale_from(small[0], row.scale_type));
    } else if (row.format == Q6_K) {
        const Chunk second = piece_of<1>(fetched), pairs = piece_of<2>(fetched);
        const u32 shift = within / 2 % 2 * 4;
        MO_UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 low = (i < 4 ? first : second).words[i % 4] >> shift & NIBBLES;
            to.bytes[i] = low | (pairs.words[i % 4] >> (shift + i / 4 * 2) & 0x03030303) << 4;
        }
        to.zero = 32.0f;
        MO_UNROLL for (u32 i = 0; i < 2; ++i) to.scales[i] = half() * float(i32(small[2 + i] ^ 0x80) - 0x80);
    } else if (row.format == Q8_0) {
        const Chunk second = piece_of<1>(fetched);
        MO_UNROLL for (u32 i = 0; i < 8; ++i) to.bytes[i] = (i < 4 ? first : second).words[i % 4] ^ 0x80808080;
        scale_all(half());
    } else if (row.format == Q4_0) {
        MO_UNROLL for (u32 i = 0; i < 8; ++i) to.bytes[i] = first.words[i % 4] >> i / 4 * 4 & NIBBLES;
        to.zero = 8.0f;
        scale_all(half());
    } else if (row.format == GGUF_MXFP4) {
        // Byte j holds columns j and j + 16. Each even byte of `pairs` then has two neighbours.
        MO_UNROLL for (u32 i = 0; i < 4; ++i) {
            const auto pairs = [&](u32 index) {
                const u32 word = first.words[i % 2 * 2 + index] >> i / 2 * 4;
                return (word & NIBBLES) | (word >> 4 & ~NIBBLES);
            };
            to.bytes[i] = pick_bytes(pairs(0), pairs(1), 0x6420);
        }
        scale_all(halved_power(small[0]));
    } else {
        MO_UNROLL for (u32 i = 0; i < 4; ++i) {
            u32 early, late;
            look_up(first.words[i], early, late);
            to.bytes[i] = pick_bytes(early, late, 0x6420);
            to.bytes[i + 4] = pick_bytes(early, late, 0x7531);
        }
        float scale = half();
        if (row.format == IQ4_XS) {
            scale *= float(i32((small[3] >> within % 2 * 4 & 15) | (small[2] >> within % 4 * 2 & 3) << 4) - 32);
        }
        scale_all(scale);
    }
    return to;
}

template <bool IS_FP8>
MO_INLINE Eight decode_eight(const Codes& codes, u32 eighth) {
    // A byte in the last place of this float adds itself to it.
    constexpr float UNIT = 8388608.0f;
    const float scale = codes.scales[eighth / 2];
    Eight x;
    if constexpr (IS_FP8) {
        // Every other code of a word becomes an f16, as 1/256 of its value. Opaque, or the compiler does them singly.
        MO_UNROLL for (u32 i = 0; i < 4; ++i) {
            const u32 high = codes.bytes[2 * eighth + i / 2] << (i % 2 ? 0 : 8);
            const u32 pair = opaque((high & 0x80008000) | (high >> 1 & 0x3f803f80));
            x.values[i / 2 * 4 + i % 2] = f16_to_f32(u16(pair)) * scale;
            x.values[i / 2 * 4 + i % 2 + 2] = f16_to_f32(u16(pair >> 16)) * scale;
        }
    } else {
        MO_UNROLL for (u32 i = 0; i < 8; ++i) {
            const float code = as_f32(pick_bytes(codes.bytes[2 * eighth + i / 4], as_u32(UNIT), 0x7650 + i % 4)) - (UNIT + codes.zero);
            x.values[i] = fused(code, scale, -codes.minimums[eighth / 2]);
        }
    }
    return x;
}

// The low and the high bytes of eight 16-bit floats.
struct Magnitudes {
    u32 low[2], high[2];
};

// The scale is for E2M1's doubled values.
template <bool IS_F16>
MO_INLINE Magnitudes magnitudes_of(float scale) {
    const auto pair = [&](float first, float second) { return pack_pair<IS_F16>(first * scale, second * scale); };
    const u32 pairs[4] = {pair(0, 1), pair(2, 3), pair(4, 6), pair(8, 12)};
    return {{pick_bytes(pairs[0], pairs[1], 0x6420), pick_bytes(pairs[2], pairs[3], 0x6420)},
            {pick_bytes(pairs[0], pairs[1], 0x7531), pick_bytes(pairs[2], pairs[3], 0x7531)}};
}

// The 16-bit values of a word's nibbles. A zero may have the other sign than the reference's, which changes no sum.
MO_INLINE Chunk pick_eight(const Magnitudes& table, u32 word) {
    Chunk values;
    MO_UNROLL for (u32 half = 0; half < 2; ++half) {
        const u32 which = (word & 0x77777777) >> 16 * half;
        const u32 signs = pick_bytes(word << 4, word, half ? 0x7362 : 0x5140) & 0x80808080;
        const u32 low = pick_bytes(table.low[0], table.low[1], which);
        const u32 high = pick_bytes(table.high[0], table.high[1], which) ^ signs;
        values.words[2 * half] = pick_bytes(low, high, 0x5140);
        values.words[2 * half + 1] = pick_bytes(low, high, 0x7362);
    }
    return values;
}

}  // namespace mo
