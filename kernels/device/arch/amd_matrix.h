// The names of matrix.h on AMD GPUs: MFMA from gfx90a on, and WMMA on gfx11 and gfx12.

#pragma once

#include "arch/fragments.h"
#include "arch/target.h"

namespace mo {

template <class T, u32 N>
using Vector = T __attribute__((ext_vector_type(N)));

MO_INLINE Chunk load_operand(const u8* chunk) { return *reinterpret_cast<const Chunk*>(chunk); }

#if defined(__GFX9__)
using Fragments = Gfx9Fragments;
#define MO_PRODUCT_F16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, 0, 0, 0)
#define MO_PRODUCT_BF16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0)
#elif defined(__GFX11__)
using Fragments = Gfx11Fragments;
#define MO_PRODUCT_F16 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32
#define MO_PRODUCT_BF16 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32
#else
using Fragments = Gfx12Fragments;
#define MO_PRODUCT_F16 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12
#define MO_PRODUCT_BF16 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12
#endif

template <bool IS_F16>
MO_INLINE void multiply_add(float (&sums)[Fragments::SUMS], const Chunk (&weights)[Fragments::LOADS],
                            const Chunk (&tokens)[Fragments::LOADS]) {
    constexpr u32 PRODUCTS = Fragments::DEPTH / 16, VALUES = 8 * Fragments::LOADS / PRODUCTS;
    Vector<float, Fragments::SUMS> d;
    MO_UNROLL for (u32 i = 0; i < Fragments::SUMS; ++i) d[i] = sums[i];
    MO_UNROLL for (u32 product = 0; product < PRODUCTS; ++product) {
        Vector<u32, VALUES / 2> a, b;
        MO_UNROLL for (u32 i = 0; i < VALUES / 2; ++i) {
            const u32 word = product * VALUES / 2 + i;
            a[i] = weights[word / 4].words[word % 4];
            b[i] = tokens[word / 4].words[word % 4];
        }
        using Halves = Vector<_Float16, VALUES>;
        using Shorts = Vector<short, VALUES>;
        if constexpr (IS_F16) d = MO_PRODUCT_F16(__builtin_bit_cast(Halves, a), __builtin_bit_cast(Halves, b), d);
        else d = MO_PRODUCT_BF16(__builtin_bit_cast(Shorts, a), __builtin_bit_cast(Shorts, b), d);
    }
    MO_UNROLL for (u32 i = 0; i < Fragments::SUMS; ++i) sums[i] = d[i];
#if defined(__GFX11__)
    // The scheduler would load so many operands ahead that the largest tile spills.
    __builtin_amdgcn_sched_barrier(0);
#endif
}

// Copies go through registers, so these are never called.
constexpr bool COPIES_ASYNC = false;
MO_INLINE void copy_async(u8*, const u8*, u32) {}
MO_INLINE void end_copy_group() {}
template <u32 PENDING>
MO_INLINE void await_copies() {}

template <class T>
MO_INLINE T load_streaming(const T* at) { return *at; }
MO_INLINE void prefetch(const u8*) {}

// The instruction's selectors are bytes.
MO_INLINE u32 pick_bytes(u32 low, u32 high, u32 which) {
    const u32 pairs = (which & 0xff) | (which & 0xff00) << 8;
    return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}

// The upper half of the result is x in bf16.
MO_INLINE u32 rounded_to_bf16(float x) { return x != x ? 0x7fc00000 : as_u32(x) + 0x7fff + (as_u32(x) >> 16 & 1); }

template <bool IS_F16>
MO_INLINE u32 pack_pair(float low, float high) {
    if constexpr (IS_F16) return f32_to_f16(low) | u32(f32_to_f16(high)) << 16;
#if defined(__gfx950__)
    return __builtin_bit_cast(u32, __builtin_convertvector(Vector<float, 2>{low, high}, Vector<__bf16, 2>));
#else
    return pick_bytes(rounded_to_bf16(low), rounded_to_bf16(high), 0x7632);
#endif
}

}  // namespace mo
