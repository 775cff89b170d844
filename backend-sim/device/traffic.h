// Hands every load and store of the kernels to src/tests/counter.rs. The compiler calls these as it
// would ThreadSanitizer's runtime, which this build does without.

extern "C" {

using Size = __SIZE_TYPE__;

// Only the unit tests have it.
__attribute__((weak)) void moeity_sim_access(const void* at, Size bytes, bool writes, const void* site);
__attribute__((weak)) void moeity_sim_fence();

// Weak, since each build of the kernels has a copy.
#define MO_SIM_HOOK __attribute__((weak, disable_sanitizer_instrumentation))
#define MO_SIM_COUNT(at, bytes, writes) \
    if (moeity_sim_access) moeity_sim_access(at, bytes, writes, __builtin_return_address(0))

#define MO_SIM_PLAIN(bytes)                                                                         \
    MO_SIM_HOOK void __tsan_read##bytes(void* at) { MO_SIM_COUNT(at, bytes, false); }               \
    MO_SIM_HOOK void __tsan_write##bytes(void* at) { MO_SIM_COUNT(at, bytes, true); }               \
    MO_SIM_HOOK void __tsan_unaligned_read##bytes(void* at) { MO_SIM_COUNT(at, bytes, false); }     \
    MO_SIM_HOOK void __tsan_unaligned_write##bytes(void* at) { MO_SIM_COUNT(at, bytes, true); }
MO_SIM_PLAIN(1) MO_SIM_PLAIN(2) MO_SIM_PLAIN(4) MO_SIM_PLAIN(8) MO_SIM_PLAIN(16)

#define MO_SIM_UPDATE(bits, Word, update)                                     \
    MO_SIM_HOOK Word __tsan_atomic##bits##_##update(Word* at, Word x, int) { \
        MO_SIM_COUNT(at, sizeof x, false);                                    \
        MO_SIM_COUNT(at, sizeof x, true);                                     \
        return __atomic_##update(at, x, __ATOMIC_SEQ_CST);                    \
    }
#define MO_SIM_ATOMIC(bits, Word)                                         \
    MO_SIM_HOOK Word __tsan_atomic##bits##_load(const Word* at, int) {    \
        MO_SIM_COUNT(at, sizeof *at, false);                              \
        return __atomic_load_n(at, __ATOMIC_SEQ_CST);                     \
    }                                                                     \
    MO_SIM_HOOK void __tsan_atomic##bits##_store(Word* at, Word x, int) { \
        MO_SIM_COUNT(at, sizeof x, true);                                 \
        __atomic_store_n(at, x, __ATOMIC_SEQ_CST);                        \
    }                                                                     \
    MO_SIM_UPDATE(bits, Word, fetch_add) MO_SIM_UPDATE(bits, Word, fetch_or)
MO_SIM_ATOMIC(32, mo::u32) MO_SIM_ATOMIC(64, mo::u64)

// Unoptimised, a copy of a struct is one of these, so a chunk keeps its width.
MO_SIM_HOOK void* __tsan_memcpy(void* to, const void* from, Size bytes) {
    MO_SIM_COUNT(from, bytes, false);
    MO_SIM_COUNT(to, bytes, true);
    return __builtin_memcpy(to, from, bytes);
}
MO_SIM_HOOK void* __tsan_memset(void* to, int byte, Size bytes) {
    MO_SIM_COUNT(to, bytes, true);
    return __builtin_memset(to, byte, bytes);
}

MO_SIM_HOOK void __tsan_atomic_thread_fence(int) {
    if (moeity_sim_fence) moeity_sim_fence();
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
MO_SIM_HOOK void __tsan_init() {}

}  // extern "C"
