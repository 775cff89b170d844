// Matrix cores, and what feeds them. All lanes of a wave must reach the same load_operand and multiply_add.
//
//   Fragments                     the target's layout, from fragments.h
//   load_operand(chunk)           this lane's part of an operand, given the chunk of shared memory that it names
//   multiply_add<IS_F16>(...)     sums += weights · tokensᵀ, in bf16 or f16
//   COPIES_ASYNC                  whether the next three exist
//   copy_async(to, from, bytes)   starts to copy 16 or 0 aligned bytes to shared memory; 0 writes 16 zeros
//   end_copy_group()              closes this thread's copies since the last call, if any, into a group
//   await_copies<N>()             waits for all but this thread's latest N groups
//   load_streaming(at)            a word or a Chunk of weights, whose neighbours will be wanted soon
//   prefetch(at)                  a hint that the second-level cache should fetch this byte
//   pick_bytes(low, high, which)  byte i is that of the eight which nibble i names; each is below 8
//   pack_pair<IS_F16>(low, high)  two floats, rounded to nearest even

#pragma once

#include "arch/fragments.h"
#include "arch/target.h"

#if defined(MOEITY_SIMULATOR)
// The simulator has defined these names before this file.
#elif defined(__CUDA_ARCH__)
#include "arch/nvidia_matrix.h"
#else
#include "arch/amd_matrix.h"
#endif
