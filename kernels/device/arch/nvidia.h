// The names of target.h on NVIDIA GPUs.

#pragma once

#include "arch/types.h"

#if defined(__CUDACC_RTC__)
// NVRTC has no offsetof, and takes this for a constant only through the intrinsic.
#define MO_OFFSET(type, field) mo::u64(__INTADDR__(&((type*)0)->field))
#endif

#define MO_INLINE __device__ __forceinline__
// Without the 1, ptxas spills registers to reach the next step of occupancy.
#define MO_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1)
// Keeps to the registers with which two blocks share a multiprocessor.
#define MO_PAIRED_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 2)
#define MO_UNROLL _Pragma("unroll")
#define MO_NO_UNROLL _Pragma("unroll 1")

namespace mo {

constexpr u32 LANES = 32;

MO_INLINE u32 thread_index() { return threadIdx.x; }
MO_INLINE u32 block_index() { return blockIdx.x; }
MO_INLINE u32 block_threads() { return blockDim.x; }
MO_INLINE u32 grid_blocks() { return gridDim.x; }

extern __shared__ __align__(16) u32 dynamic_shared[];
MO_INLINE u32* shared_memory() { return dynamic_shared; }

// An address that was loaded from memory, with the hint that spares its accesses a generic lookup.
// As __cvta_global_to_generic, the same hint sends CUDA 13.0's optimiser into an endless loop.
MO_INLINE u8* global_bytes(u64 address) {
    u8* bytes = reinterpret_cast<u8*>(address);
    __builtin_assume(__isGlobal(bytes));
    return bytes;
}

MO_INLINE u32 opaque(u32 x) {
    asm volatile("" : "+r"(x));
    return x;
}

MO_INLINE u32 uniform(u32 x) { return x; }

MO_INLINE void sync_block() { __syncthreads(); }
MO_INLINE void sync_wave() { __syncwarp(); }
MO_INLINE u64 wave_ballot(bool vote) { return __ballot_sync(~0u, vote); }
MO_INLINE u32 team_ballot(bool vote) { return __ballot_sync(~0u, vote); }
MO_INLINE u32 team_shuffle(u32 x, u32 lane) { return __shfl_sync(~0u, x, lane); }
template <u32 MASK>
MO_INLINE u32 team_swap(u32 x) { return __shfl_xor_sync(~0u, x, MASK); }
#if __CUDA_ARCH__ >= 800
#define MO_HAS_TEAM_MAX
MO_INLINE u32 team_max(u32 x) { return __reduce_max_sync(~0u, x); }
#endif

MO_INLINE void atomic_add_shared(u32* at, u32 x) { atomicAdd(at, x); }
MO_INLINE void atomic_max_shared(u32* at, u32 x) { atomicMax(at, x); }
MO_INLINE void atomic_or_global(u32* at, u32 x) { atomicOr(at, x); }
MO_INLINE u32 atomic_add_global(u32* at, u32 x) { return atomicAdd(at, x); }

// A barrier already puts the block's stores before any later fence of one of its threads.
MO_INLINE void await_stores() {}

// These four are at system scope: other devices and the host see them. The last orders nothing.
MO_INLINE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
MO_INLINE void store_release(u64* at, u64 x) {
    asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(at), "l"(x) : "memory");
}
MO_INLINE u64 load_acquire(const u64* at) {
    u64 x;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(x) : "l"(at) : "memory");
    return x;
}
MO_INLINE void store_visible(u64* at, u64 x) {
    asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(at), "l"(x) : "memory");
}

MO_INLINE u64 clock_ticks() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}
MO_INLINE u64 mark_ticks() { return clock_ticks(); }
MO_INLINE void pause() { __nanosleep(32); }

MO_INLINE u32 popcount(u64 x) { return __popcll(x); }
MO_INLINE u32 lowest_bit(u32 x) { return __ffs(x) - 1; }
MO_INLINE u32 as_u32(float x) { return __float_as_uint(x); }
MO_INLINE float as_f32(u32 x) { return __uint_as_float(x); }
MO_INLINE float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
MO_INLINE float square_root(float x) { return __fsqrt_rn(x); }

MO_INLINE float f16_to_f32(u16 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
MO_INLINE u16 f32_to_f16(float x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

}  // namespace mo
