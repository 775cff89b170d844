// All that differs between targets. Only this folder names a vendor, and nothing includes a vendor's header.
//
// A wave is the LANES threads that the hardware runs together. A team is 32 consecutive threads:
// a whole wave, or half of one. Arithmetic is done by teams, so its order is the same everywhere.
// All threads of the team, wave or block must reach the same team_, wave_ or sync_ call, but the
// two teams of a wave may part. Only sync_wave and sync_block order memory.

#pragma once

#include "arch/types.h"

#if defined(MOEITY_SIMULATOR)
// The simulator has defined the other names before this file.
namespace mo {
MO_INLINE u8* global_bytes(u64 address) { return reinterpret_cast<u8*>(address); }
MO_INLINE u32 opaque(u32 x) { return x; }
MO_INLINE u32 uniform(u32 x) { return x; }
}  // namespace mo
#elif defined(__CUDA_ARCH__)
#include "arch/nvidia.h"
#elif defined(__AMDGCN__)
#include "arch/amd.h"
#else
#error "compile this for an NVIDIA or AMD device, or through the simulator"
#endif

#if !defined(MOEITY_SIMULATOR)
namespace mo {
// Adds 1 once all that this thread has seen is visible to the system, and returns the count before.
MO_INLINE u32 arrive(u32* count) {
    fence_system();
    return atomic_add_global(count, 1);
}
}  // namespace mo
#endif

#ifndef MO_PAIRED_KERNEL
#define MO_PAIRED_KERNEL MO_KERNEL
#endif

#ifndef MO_OFFSET
#define MO_OFFSET(type, field) __builtin_offsetof(type, field)
#endif

#ifndef MO_HAS_GLOBAL
namespace mo {
template <class T>
using Global = T*;
}  // namespace mo
#endif
