// All that differs between targets. No other file names a vendor, and none includes a header.
//
// A wave is the LANES threads that the hardware runs together. A team is 32 consecutive threads:
// a whole wave, or half of one. Arithmetic is done by teams, so its order is the same everywhere.
// All threads of the team, wave or block must reach the same team_, wave_ or sync_ call, but the
// two teams of a wave may part. Only sync_wave and sync_block order memory.

namespace mo {
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
}  // namespace mo

#if defined(__CUDACC_RTC__)
// NVRTC has no offsetof, and takes this for a constant only through the intrinsic.
#define MO_OFFSET(type, field) mo::u64(__INTADDR__(&((type*)0)->field))
#else
#define MO_OFFSET(type, field) __builtin_offsetof(type, field)
#endif

#if defined(MOEITY_SIMULATOR)

// The simulator has defined the other names before this file.
namespace mo {
MO_INLINE u8* global_bytes(u64 address) { return reinterpret_cast<u8*>(address); }
MO_INLINE u32 opaque(u32 x) { return x; }
}  // namespace mo

#elif defined(__CUDA_ARCH__)

#define MO_INLINE __device__ __forceinline__
// Without the 1, ptxas spills registers to reach the next step of occupancy.
#define MO_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1)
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

#elif defined(__AMDGCN__)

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

MO_INLINE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
MO_INLINE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
MO_INLINE u32 block_threads() { return __builtin_amdgcn_workgroup_size_x(); }
MO_INLINE u32 grid_blocks() { return __builtin_amdgcn_grid_size_x() / block_threads(); }

extern __attribute__((shared, aligned(16))) u32 dynamic_shared[];
MO_INLINE u32* shared_memory() { return dynamic_shared; }

MO_INLINE u8* global_bytes(u64 address) {
    return (u8*)reinterpret_cast<__attribute__((address_space(1))) u8*>(address);
}

// Scalar registers are few. A kernel's argument by value would all be loaded at the start, and what
// a loop derives from it hoisted out. These leave it in its constant memory until it is used.
#define MO_LEAVES_ARGUMENTS
template <class T>
using Constant = const __attribute__((address_space(4))) T*;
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

// Without a scope these four are at system scope.
MO_INLINE void fence_system() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, ""); }
MO_INLINE void store_release(u64* at, u64 x) { __atomic_store_n(at, x, __ATOMIC_RELEASE); }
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

#else
#error "compile this for an NVIDIA or AMD device, or through the simulator"
#endif
