// The simulator's branch of kernels/device/arch/matrix.h. The build defines MO_SIM_CORES before it.
//
// The instructions themselves are in src/matrix. This precedes the kernels' source, so whatever needs a
// type of that source is a template.

namespace mo {

struct Chunk;
struct MO_SIM_JOIN(MO_SIM_CORES, Fragments);
using Fragments = MO_SIM_JOIN(MO_SIM_CORES, Fragments);

namespace sim {

// Each of these has a twin in src/matrix.
enum class Cores : u32 { Nvidia, Gfx9, Gfx11, Gfx12 };

struct Registers {
    u32 weights[8], tokens[8];
    float sums[8];
};

inline constexpr Cores CORES = Cores::MO_SIM_CORES;

// It is copied whole, which the sanitizers and the counter see as one access.
struct alignas(16) Sixteen {
    u32 words[4];
};

inline constexpr u32 POISON = 0x7fa57fa5;

MO_SIM_UNWATCHED Copies& own_copies() { return *current->copies; }

MO_SIM_UNWATCHED void meet(Stop why, void* registers, bool is_f16, const char* file, u32 line) {
    current->registers = registers;
    stop(why, file, line, is_f16, u32(CORES));
}

inline void require(bool is_sound, const char* file, u32 line) {
    if (!is_sound) stop(Stop::MISUSE, file, line);
}

inline bool is_aligned(const void* at, u64 bytes) { return reinterpret_cast<u64>(at) % bytes == 0; }

inline void land_oldest(Copies& copies) {
    const Copies::Copy& copy = copies.ring[copies.landed++ % Copies::CAPACITY];
    *static_cast<Sixteen*>(copy.to) = *reinterpret_cast<const Sixteen*>(copy.words);
}

}  // namespace sim

template <class C = Chunk>
inline C load_operand(const unsigned char* chunk, MO_SIM_SITE) {
    sim::require(sim::is_aligned(chunk, 16), file, line);
    C x = *reinterpret_cast<const C*>(chunk);
    if constexpr (sim::CORES == sim::Cores::Nvidia) sim::meet(sim::Stop::LOAD_MATRICES, &x, false, file, line);
    return x;
}

template <bool IS_F16, u32 SUMS, class C, u32 LOADS>
inline void multiply_add(float (&sums)[SUMS], const C (&weights)[LOADS], const C (&tokens)[LOADS], MO_SIM_SITE) {
    static_assert(SUMS * LANES == 16 * 16 && LOADS == (sim::CORES == sim::Cores::Gfx11 ? 2 : 1));
    sim::Registers registers;
    __builtin_memcpy(registers.weights, weights, sizeof weights);
    __builtin_memcpy(registers.tokens, tokens, sizeof tokens);
    __builtin_memcpy(registers.sums, sums, sizeof sums);
    sim::meet(sim::Stop::MULTIPLY, &registers, IS_F16, file, line);
    __builtin_memcpy(sums, registers.sums, sizeof sums);
}

inline constexpr bool COPIES_ASYNC = sim::CORES == sim::Cores::Nvidia;

// A copy spoils its destination at once and lands as late as it may, so that both an early reuse and a missing
// wait show.
inline void copy_async(unsigned char* to, const unsigned char* from, u32 bytes, MO_SIM_SITE) {
    using sim::POISON, sim::Sixteen;
    const bool are_aligned = sim::is_aligned(to, 16) && sim::is_aligned(from, 16);
    sim::require(COPIES_ASYNC && are_aligned && (bytes == 0 || bytes == 16), file, line);
    sim::Copies& copies = sim::own_copies();
    if (copies.started - copies.landed == sim::Copies::CAPACITY) sim::land_oldest(copies);
    sim::Copies::Copy& copy = copies.ring[copies.started++ % sim::Copies::CAPACITY];
    copy = {{}, to, copies.groups};
    if (bytes) *reinterpret_cast<Sixteen*>(copy.words) = *reinterpret_cast<const Sixteen*>(from);
    *reinterpret_cast<Sixteen*>(to) = {{POISON, POISON, POISON, POISON}};
}

inline void end_copy_group() { sim::own_copies().groups += 1; }

template <u32 PENDING>
inline void await_copies(MO_SIM_SITE) {
    if (sim::is_mutated(file, line)) return;
    sim::Copies& copies = sim::own_copies();
    while (copies.landed != copies.started &&
           copies.ring[copies.landed % sim::Copies::CAPACITY].group + PENDING < copies.groups) {
        sim::land_oldest(copies);
    }
}

inline void prefetch(const unsigned char*) {}

template <class T>
inline T load_streaming(const T* at, MO_SIM_SITE) {
    sim::require(sim::is_aligned(at, sizeof(T)), file, line);
    return *at;
}

inline u32 pick_bytes(u32 low, u32 high, u32 which, MO_SIM_SITE) {
    // The vendors disagree on what a nibble's top bit means.
    sim::require((which & 0x8888) == 0, file, line);
    const u64 bytes = u64(high) << 32 | low;
    u32 x = 0;
    MO_UNROLL for (u32 i = 0; i < 4; ++i) x |= u32(bytes >> (which >> 4 * i & 7) * 8 & 0xff) << 8 * i;
    return x;
}

template <bool IS_F16>
inline u32 pack_pair(float low, float high) {
    const auto narrow = [](float x) -> u32 {
        if (IS_F16) return f32_to_f16(x);
        if (x != x) return sim::CORES == sim::Cores::Nvidia ? 0x7fff : 0x7fc0;
        return (as_u32(x) + 0x7fff + (as_u32(x) >> 16 & 1)) >> 16;
    };
    return narrow(low) | narrow(high) << 16;
}

}  // namespace mo
