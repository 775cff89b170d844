// The names of matrix.h on NVIDIA GPUs, from sm_80 on.

#pragma once

#include "arch/fragments.h"
#include "arch/target.h"

namespace mo {

using Fragments = NvidiaFragments;

MO_INLINE u32 shared_address(const void* at) { return u32(__cvta_generic_to_shared(at)); }

MO_INLINE Chunk load_operand(const u8* chunk) {
    Chunk x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.words[0]), "=r"(x.words[1]), "=r"(x.words[2]), "=r"(x.words[3])
                 : "r"(shared_address(chunk))
                 : "memory");
    return x;
}

#define MO_MMA(type)                                                                              \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                   \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <bool IS_F16>
MO_INLINE void multiply_add(float (&sums)[8], const Chunk (&weights)[1], const Chunk (&tokens)[1]) {
    MO_UNROLL for (u32 half = 0; half < 2; ++half) {
        const u32 *a = weights[0].words, *b = tokens[0].words + 2 * half;
        float* d = sums + 4 * half;
        if constexpr (IS_F16) MO_MMA("f16");
        else MO_MMA("bf16");
    }
}

constexpr bool COPIES_ASYNC = true;

MO_INLINE void copy_async(u8* to, const u8* from, u32 bytes) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes)
                 : "memory");
}
MO_INLINE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <u32 PENDING>
MO_INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// A step takes as few as 32 bytes of a row. The hint has memory deliver the next steps' with them.
MO_INLINE u32 load_streaming(const u32* at) {
    u32 x;
    asm volatile("ld.global.nc.L2::256B.u32 %0, [%1];" : "=r"(x) : "l"(at));
    return x;
}
MO_INLINE Chunk load_streaming(const Chunk* at) {
    Chunk x;
    asm volatile("ld.global.nc.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.words[0]), "=r"(x.words[1]), "=r"(x.words[2]), "=r"(x.words[3])
                 : "l"(at));
    return x;
}

MO_INLINE void prefetch(const u8* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// __byte_perm would first mask the nibbles.
MO_INLINE u32 pick_bytes(u32 low, u32 high, u32 which) {
    u32 x;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(x) : "r"(low), "r"(high), "r"(which));
    return x;
}

template <bool IS_F16>
MO_INLINE u32 pack_pair(float low, float high) {
    u32 x;
    if constexpr (IS_F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(x) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(x) : "f"(high), "f"(low));
    return x;
}

}  // namespace mo
