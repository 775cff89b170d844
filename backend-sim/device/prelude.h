// The simulator's branch of kernels/device/arch/target.h. The build defines MO_SIM_LANES and MO_SIM_CORES before it.

#define MOEITY_SIMULATOR

#define MO_SIM_PASTE(a, b) a##b
#define MO_SIM_JOIN(a, b) MO_SIM_PASTE(a, b)
// The builds for all matrix cores are linked into one program.
#define mo MO_SIM_JOIN(mo, MO_SIM_CORES)

#define MO_INLINE inline
#define MO_KERNEL(threads) static
#define MO_UNROLL _Pragma("GCC unroll 8")
#define MO_NO_UNROLL

// The simulator's own state is shared by all fibers, which is no race.
#if defined(MO_SIM_THREAD_SANITIZER)
#define MO_SIM_UNWATCHED __attribute__((noinline, disable_sanitizer_instrumentation)) inline
#else
#define MO_SIM_UNWATCHED inline
#endif

// Where a call stands in the source. Its address would not do: the optimiser duplicates calls.
#define MO_SIM_SITE const char* file = __builtin_FILE(), u32 line = __builtin_LINE()

namespace mo {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// Each of these has a twin in src/thread.rs.
namespace sim {

enum class Stop : u32 {
    EXIT, PAUSE, SYNC_BLOCK, SYNC_WAVE, WAVE_BALLOT, TEAM_BALLOT, SHUFFLE, MAX, LOAD_MATRICES, MULTIPLY, MISUSE
};

struct Thread;
struct Copies;

struct Block {
    void (*entry)(Thread*);
    void (*suspend)(const void* fiber);
    const void* argument;
    u32* shared;
    u64 clock;
    u64 clock_reads;
    u32 index;
    u32 threads;
    u32 blocks;
};

struct Thread {
    Block* block;
    const void* fiber;
    const char* file;
    u32 line;
    Stop stop;
    u32 index;
    u32 value;
    u32 lane;
    u32 polls;
    u64 result;
    void* registers;
    Copies* copies;
};

static_assert(sizeof(Block) == 64 && sizeof(Thread) == 72, "as in src/thread.rs");

static thread_local Thread* current;

// A thread's asynchronous copies that have not landed, for matrix.h.
struct Copies {
    static constexpr u32 CAPACITY = 128;
    struct Copy {
        alignas(16) u32 words[4];
        void* to;
        u32 group;
    };
    u32 started = 0, landed = 0, groups = 0;
    Copy ring[CAPACITY];
};

MO_SIM_UNWATCHED const void* enter(Thread* self, Copies* copies) {
    current = self;
    self->copies = copies;
    return self->block->argument;
}

// Not inlined, so that the kernel has the build's limit on a frame to itself.
template <typename Argument, void (*KERNEL)(Argument)>
__attribute__((noinline)) void run(const void* bytes) {
    Argument argument;
    __builtin_memcpy(static_cast<void*>(&argument), bytes, sizeof argument);
    KERNEL(argument);
}

template <typename Argument, void (*KERNEL)(Argument)>
void entry(Thread* self) {
    Copies copies;
    run<Argument, KERNEL>(enter(self, &copies));
}

// Hands over to the scheduler, which resumes this thread with its result.
MO_SIM_UNWATCHED u64 stop(Stop why, const char* file, u32 line, u32 value = 0, u32 lane = 0) {
    Thread* self = current;
    self->stop = why;
    self->file = file;
    self->line = line;
    self->value = value;
    self->lane = lane;
    self->block->suspend(self->fiber);
    current = self;
    return self->result;
}

// Whether MOEITY_MUTATION names this call as FILE:LINE. The call is then done wrongly, so that
// .ci/steps/sanitizers can show that a test notices.
#if defined(MO_SIM_THREAD_SANITIZER)
extern "C" char* getenv(const char*);
static const char* const MUTATION = getenv("MOEITY_MUTATION");

MO_SIM_UNWATCHED bool is_mutated(const char* file, u32 line) {
    if (!MUTATION) return false;
    char site[64];
    __builtin_snprintf(site, sizeof site, "%s:%u", file, line);
    return __builtin_strcmp(site, MUTATION) == 0;
}
#else
inline bool is_mutated(const char*, u32) { return false; }
#endif

MO_SIM_UNWATCHED bool polled_long() { return ++current->polls % 4096 == 0; }

}  // namespace sim

inline constexpr u32 LANES = MO_SIM_LANES;

MO_SIM_UNWATCHED u32 thread_index() { return sim::current->index; }
MO_SIM_UNWATCHED u32 block_index() { return sim::current->block->index; }
MO_SIM_UNWATCHED u32 block_threads() { return sim::current->block->threads; }
MO_SIM_UNWATCHED u32 grid_blocks() { return sim::current->block->blocks; }
MO_SIM_UNWATCHED u32* shared_memory() { return sim::current->block->shared; }

inline void sync_block(MO_SIM_SITE) {
    if (!sim::is_mutated(file, line)) sim::stop(sim::Stop::SYNC_BLOCK, file, line);
}
inline void sync_wave(MO_SIM_SITE) {
    if (!sim::is_mutated(file, line)) sim::stop(sim::Stop::SYNC_WAVE, file, line);
}
inline u64 wave_ballot(bool vote, MO_SIM_SITE) {
    const u64 votes = sim::stop(sim::Stop::WAVE_BALLOT, file, line, vote);
    return sim::is_mutated(file, line) ? u32(votes) : votes;
}
inline u32 team_ballot(bool vote, MO_SIM_SITE) {
    return u32(sim::stop(sim::Stop::TEAM_BALLOT, file, line, vote));
}
inline u32 team_shuffle(u32 x, u32 lane, MO_SIM_SITE) {
    return u32(sim::stop(sim::Stop::SHUFFLE, file, line, x, lane));
}
template <u32 MASK>
inline u32 team_swap(u32 x, MO_SIM_SITE) {
    return team_shuffle(x, thread_index() % 32 ^ MASK, file, line);
}
// AMD has no such instruction, so 64 lanes execute the portable form.
#if MO_SIM_LANES == 32
#define MO_HAS_TEAM_MAX
inline u32 team_max(u32 x, MO_SIM_SITE) { return u32(sim::stop(sim::Stop::MAX, file, line, x)); }
#endif

inline void atomic_add_shared(u32* at, u32 x) { __atomic_fetch_add(at, x, __ATOMIC_RELAXED); }
inline void atomic_max_shared(u32* at, u32 x) {
    // No other thread of the block runs between the load and the store.
    if (__atomic_load_n(at, __ATOMIC_RELAXED) < x) {
        __atomic_store_n(at, x, __ATOMIC_RELAXED);
    } else {
        // ThreadSanitizer should see a write, whichever thread came first.
        __atomic_fetch_or(at, 0, __ATOMIC_RELAXED);
    }
}
inline void atomic_or_global(u32* at, u32 x) { __atomic_fetch_or(at, x, __ATOMIC_RELAXED); }
inline u32 atomic_add_global(u32* at, u32 x) { return __atomic_fetch_add(at, x, __ATOMIC_RELAXED); }

inline void pause(MO_SIM_SITE) { sim::stop(sim::Stop::PAUSE, file, line); }
MO_SIM_UNWATCHED u64 clock_ticks() {
    sim::Block* block = sim::current->block;
    block->clock_reads += 1;
    return block->clock;
}

// The clock above is for deadlines, and stands still while a kernel works. Marks take the host's.
extern "C" int clock_gettime(int clock, long* seconds_and_nanoseconds);
inline u64 mark_ticks() {
    constexpr int MONOTONIC = 1;
    long now[2] = {};
    clock_gettime(MONOTONIC, now);
    return u64(now[0]) * 1000000000 + u64(now[1]);
}

inline void await_stores() {}
inline void fence_system() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }
// ThreadSanitizer does not follow fences, so here the addition itself orders.
inline u32 arrive(u32* count, MO_SIM_SITE) {
    if (sim::is_mutated(file, line)) return __atomic_fetch_add(count, 1, __ATOMIC_RELAXED);
    fence_system();
    return __atomic_fetch_add(count, 1, __ATOMIC_ACQ_REL);
}
inline void store_release(u64* at, u64 x, MO_SIM_SITE) {
    if (sim::is_mutated(file, line)) return __atomic_store_n(at, x, __ATOMIC_RELAXED);
    __atomic_store_n(at, x, __ATOMIC_RELEASE);
}
inline u64 load_acquire(const u64* at, MO_SIM_SITE) {
    // Fibers are not preempted, so a loop that never pauses would starve its block.
    if (sim::polled_long()) pause(file, line);
    if (sim::is_mutated(file, line)) return __atomic_load_n(at, __ATOMIC_RELAXED);
    return __atomic_load_n(at, __ATOMIC_ACQUIRE);
}
inline void store_visible(u64* at, u64 x) { __atomic_store_n(at, x, __ATOMIC_RELAXED); }

inline u32 popcount(u64 x) { return __builtin_popcountll(x); }
inline u32 lowest_bit(u32 x) { return __builtin_ctz(x); }
inline u32 as_u32(float x) { return __builtin_bit_cast(u32, x); }
inline float as_f32(u32 x) { return __builtin_bit_cast(float, x); }
inline float square_root(float x) { return __builtin_sqrtf(x); }

#if defined(__x86_64__) && !defined(__FMA__)
// The baseline has no such instruction, and a call to the C library is several times slower.
static const bool HAS_FMA = (__builtin_cpu_init(), __builtin_cpu_supports("fma"));
inline float fused(float a, float b, float c) {
    if (__builtin_expect(!HAS_FMA, false)) return __builtin_fmaf(a, b, c);
    // Volatile, or it could be hoisted above the test.
    asm volatile("vfmadd231ss %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}
#else
inline float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#endif

inline float f16_to_f32(u16 bits) {
    const u32 sign = u32(bits & 0x8000) << 16;
    const u32 magnitude = bits & 0x7fff;
    if (magnitude >= 0x7c00) return as_f32(sign | 0x7f800000 | magnitude << 13);
    if (magnitude < 0x0400) return as_f32(sign | as_u32(float(magnitude) * 0x1p-24f));
    return as_f32(sign | (magnitude + (112 << 10)) << 13);
}
inline u16 f32_to_f16(float x) {
    const u32 sign = as_u32(x) >> 16 & 0x8000;
    const u32 magnitude = as_u32(x) & 0x7fffffff;
    if (magnitude > 0x7f800000) return 0x7fff;
    if (magnitude >= as_u32(65520.0f)) return u16(sign | 0x7c00);
    // The last place of 0.5 is that of a subnormal f16, so the sum does the rounding.
    if (magnitude < as_u32(0x1p-14f)) {
        return u16(sign | (as_u32(as_f32(magnitude) + 0.5f) - as_u32(0.5f)));
    }
    return u16(sign | (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

}  // namespace mo

#if defined(MO_SIM_THREAD_SANITIZER)
// Rust synchronises where ThreadSanitizer cannot see, so accesses made through the C library must
// be ignored. That would hide the kernels' copies of structs too. These local definitions take the
// calls that the compiler emits for them.
extern "C" {
using Size = __SIZE_TYPE__;
void __tsan_read_range_pc(const void* at, Size bytes, void* pc);
void __tsan_write_range_pc(void* at, Size bytes, void* pc);
}

#define MO_SIM_REPLACES(name) \
    __asm__(name) __attribute__((used, noinline, disable_sanitizer_instrumentation))
static void* watched_copy(void*, const void*, Size) MO_SIM_REPLACES("__tsan_memcpy");
static void* watched_move(void*, const void*, Size) MO_SIM_REPLACES("__tsan_memmove");
static void* watched_fill(void*, int, Size) MO_SIM_REPLACES("__tsan_memset");

static void* watched_copy(void* to, const void* from, Size bytes) {
    __tsan_read_range_pc(from, bytes, __builtin_return_address(0));
    __tsan_write_range_pc(to, bytes, __builtin_return_address(0));
    return __builtin_memcpy(to, from, bytes);
}
static void* watched_move(void* to, const void* from, Size bytes) {
    __tsan_read_range_pc(from, bytes, __builtin_return_address(0));
    __tsan_write_range_pc(to, bytes, __builtin_return_address(0));
    return __builtin_memmove(to, from, bytes);
}
static void* watched_fill(void* to, int byte, Size bytes) {
    __tsan_write_range_pc(to, bytes, __builtin_return_address(0));
    return __builtin_memset(to, byte, bytes);
}

extern "C" __attribute__((weak, disable_sanitizer_instrumentation)) const char*
__tsan_default_options() {
    return "ignore_interceptors_accesses=1:halt_on_error=1:allocator_may_return_null=1";
}
#endif
