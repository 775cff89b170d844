// The names of target.h on AMD GPUs.

#pragma once

#include "arch/types.h"

#define MO_INLINE __attribute__((device, always_inline)) inline
#define MO_KERNEL(threads) \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads)))
#define MO_UNROLL _Pragma("unroll")
#define MO_NO_UNROLL _Pragma("nounroll")

namespace mo {

#if defined(__GFX9__)
constexpr u32 LANES = 64;
MO_INLINE u64 wave_ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
#else
constexpr u32 LANES = 32;
MO_INLINE u64 wave_ballot(bool vote) { return __builtin_amdgcn_ballot_w32(vote); }
#endif

template <class T>
using Constant = const __attribute__((address_space(4))) T*;

// A pointer in an argument. Unless its type says that it is global, the compilers of ROCm 6 use flat
// accesses, which also wait on shared memory's counter.
#define MO_HAS_GLOBAL
template <class T>
class Global {
    __attribute__((address_space(1))) T* at;

public:
    Global() = default;
    MO_INLINE Global(T* pointer) : at((decltype(at))pointer) {}
    MO_INLINE operator T*() const { return (T*)at; }
    MO_INLINE T* operator->() const { return (T*)at; }
};

MO_INLINE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
MO_INLINE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
MO_INLINE u32 block_threads() { return __builtin_amdgcn_workgroup_size_x(); }
// The first hidden argument. The builtin for a grid's size reads the dispatch packet, which is in
// the host's memory, unless the compiler is recent.
MO_INLINE u32 grid_blocks() { return *(Constant<u32>)__builtin_amdgcn_implicitarg_ptr(); }

extern __attribute__((shared, aligned(16))) u32 dynamic_shared[];
MO_INLINE u32* shared_memory() { return dynamic_shared; }

MO_INLINE u8* global_bytes(u64 address) {
    return (u8*)reinterpret_cast<__attribute__((address_space(1))) u8*>(address);
}

// Scalar registers are few. A kernel's argument by value would all be loaded at the start, and what
// a loop derives from it hoisted out. These leave it in its constant memory until it is used.
#define MO_LEAVES_ARGUMENTS
template <class T>
MO_INLINE const T& argument(const T&) { return *(const T*)(Constant<T>)__builtin_amdgcn_kernarg_segment_ptr(); }
template <class T>
MO_INLINE const T& afresh(const T& part_of_argument) {
    auto at = (Constant<T>)&part_of_argument;
    asm volatile("" : "+s"(at));
    return *(const T*)at;
}

MO_INLINE u32 opaque(u32 x) {
    asm volatile("" : "+v"(x));
    return x;
}

// A value that is the same in all lanes of the wave. Branches on it then need no mask. It is also opaque, since each
// comparison that is hoisted out of a loop takes two scalar registers.
MO_INLINE u32 uniform(u32 x) { return __builtin_amdgcn_readfirstlane(opaque(x)); }

MO_INLINE void sync_block() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
MO_INLINE void sync_wave() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

MO_INLINE u32 first_lane_of_team() { return thread_index() % LANES & 32; }
MO_INLINE u32 team_ballot(bool vote) { return u32(wave_ballot(vote) >> first_lane_of_team()); }
MO_INLINE u32 team_shuffle(u32 x, u32 lane) {
    return __builtin_amdgcn_ds_bpermute((first_lane_of_team() + lane) * 4, x);
}
template <u32 CONTROL>
MO_INLINE u32 within_row(u32 x) { return __builtin_amdgcn_update_dpp(0u, x, CONTROL, 0xf, 0xf, true); }
// Within a row of 16 lanes an operand can be another lane's. Beyond it a swizzle takes the way of
// shared memory; its bit mode has an and-mask in bits 0 to 4, and an xor-mask in 10 to 14.
template <u32 MASK>
MO_INLINE u32 team_swap(u32 x) {
    constexpr u32 QUAD = 0xe4, EACH_OF_QUAD = 0x55, ROTATE_8 = 0x128, MIRROR_8 = 0x141;
    if constexpr (MASK < 4) return within_row<QUAD ^ MASK * EACH_OF_QUAD>(x);
    else if constexpr (MASK < 8) return team_swap<MASK ^ 7>(within_row<MIRROR_8>(x));
    else if constexpr (MASK == 8) return within_row<ROTATE_8>(x);
    else return __builtin_amdgcn_ds_swizzle(x, MASK << 10 | 0x1f);
}

MO_INLINE void atomic_add_shared(u32* at, u32 x) {
    __hip_atomic_fetch_add(at, x, __ATOMIC_RELAXED, /* workgroup */ 3);
}
MO_INLINE void atomic_max_shared(u32* at, u32 x) {
    __hip_atomic_fetch_max(at, x, __ATOMIC_RELAXED, /* workgroup */ 3);
}
MO_INLINE void atomic_or_global(u32* at, u32 x) {
    __hip_atomic_fetch_or(at, x, __ATOMIC_RELAXED, /* agent */ 4);
}
MO_INLINE u32 atomic_add_global(u32* at, u32 x) {
    return __hip_atomic_fetch_add(at, x, __ATOMIC_RELAXED, /* agent */ 4);
}

// A barrier does not wait for a wave's stores, so another wave's fence could overtake them.
MO_INLINE void await_stores() {
#if defined(__GFX9__)
    asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#elif defined(__GFX12__)
    asm volatile("s_wait_storecnt 0" ::: "memory");
#else
    asm volatile("s_waitcnt_vscnt null, 0" ::: "memory");
#endif
}

// A release writes the cache back, and must wait for that. LLVM drops its own wait when it knows of
// no other access in flight (llvm-project 135340 and 178316), but it keeps this one.
MO_INLINE void release_system() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
    await_stores();
}

// Without a scope these four are at system scope.
MO_INLINE void fence_system() {
    release_system();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}
MO_INLINE void store_release(u64* at, u64 x) {
    release_system();
    __atomic_store_n(at, x, __ATOMIC_RELAXED);
}
MO_INLINE u64 load_acquire(const u64* at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
MO_INLINE void store_visible(u64* at, u64 x) { __atomic_store_n(at, x, __ATOMIC_RELAXED); }

// The constant-rate clock. From gfx11 on it is read by the message MSG_RTN_GET_REALTIME.
#if defined(__GFX9__) || defined(__GFX10__)
MO_INLINE u64 clock_ticks() { return __builtin_amdgcn_s_memrealtime(); }
#else
MO_INLINE u64 clock_ticks() { return __builtin_amdgcn_s_sendmsg_rtnl(0x83); }
#endif
MO_INLINE u64 mark_ticks() { return clock_ticks(); }
MO_INLINE void pause() { __builtin_amdgcn_s_sleep(1); }

MO_INLINE u32 popcount(u64 x) { return __builtin_popcountll(x); }
MO_INLINE u32 lowest_bit(u32 x) { return __builtin_ctz(x); }
MO_INLINE u32 as_u32(float x) { return __builtin_bit_cast(u32, x); }
MO_INLINE float as_f32(u32 x) { return __builtin_bit_cast(float, x); }
MO_INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
MO_INLINE float square_root(float x) { return __builtin_sqrtf(x); }

MO_INLINE float f16_to_f32(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
MO_INLINE u16 f32_to_f16(float x) {
    // Otherwise the product before this merges into v_fma_mixlo_f16, which loses -0.
    asm("" : "+v"(x));
    return __builtin_bit_cast(u16, _Float16(x));
}

}  // namespace mo
