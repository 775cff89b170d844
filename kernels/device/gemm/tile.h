// A block's tile of a product: its shape, its place in shared memory, and one step along K on the matrix cores.

#pragma once

#include "arch/matrix.h"
#include "arch/target.h"
#include "common/access.h"
#include "common/threads.h"
#include "generated.h"

namespace mo {

// WEIGHTS rows of weights by TOKENS rows of tokens. `plans/tiles.rs` launches with the same numbers.
template <u32 WEIGHTS_, u32 TOKENS_, bool DECODES>
struct Tile {
    static constexpr u32 WEIGHTS = WEIGHTS_, TOKENS = TOKENS_;
    // Columns in a stage of shared memory.
    static constexpr u32 STEP = STAGE_WEIGHTS / WEIGHTS;
    static constexpr u32 STAGES = !COPIES_ASYNC ? 1 : DECODES ? 2 : 3;
    // Copies that bypass the registers leave room for more sums in fewer threads.
    static constexpr u32 THREADS = STAGES == 3 ? 128 : 256;
    static constexpr u32 WEIGHT_BYTES = 2 * STAGE_WEIGHTS, STAGE_BYTES = WEIGHT_BYTES + 2 * TOKENS * STEP;

    // The waves that multiply form a grid. A band is one fragment of tokens for each of its columns, so a tile with
    // few tokens leaves out its last bands and keeps all waves busy.
    static constexpr u32 WAVES = THREADS / LANES;
    static constexpr u32 WEIGHT_WAVES = TOKENS == 16 || (TOKENS == 128 && WAVES == 4) ? 2 : 4;
    static constexpr u32 TOKEN_WAVES = TOKENS == 16 ? 1 : WAVES / WEIGHT_WAVES;
    static constexpr u32 WEIGHT_FRAGMENTS = WEIGHTS / 16 / WEIGHT_WAVES;
    static constexpr u32 BAND = 16 * TOKEN_WAVES, BANDS = TOKENS / BAND;

    using Sums = float[BANDS][WEIGHT_FRAGMENTS][Fragments::SUMS];

    MO_INLINE static u32 wave_weight() { return wave_in_block() % WEIGHT_WAVES * WEIGHT_FRAGMENTS * 16; }
    MO_INLINE static u32 wave_token() { return wave_in_block() / WEIGHT_WAVES * 16; }

    MO_INLINE static bool wave_multiplies(u32 tokens) { return uniform(wave_token()) < tokens; }

    // The bands that are multiplied for so many tokens: one, half or all.
    MO_INLINE static u32 bands_for(u32 tokens) { return tokens <= BAND ? 1 : tokens <= TOKENS / 2 ? BANDS / 2 : BANDS; }
};

// An operand of ROWS rows lies in panels of 64 columns. The eight chunks of a panel's row are shuffled, so that these
// meet no bank twice: eight rows' same chunk, and the chunks that eight neighbouring threads decode.
constexpr u32 PANEL_ROW_BYTES = 128, SHUFFLED_BITS = 0x70;

template <u32 ROWS>
MO_INLINE u32 chunk_offset(u32 row, u32 chunk) {
    const u32 panel = chunk / 8;
    const u32 shuffle = (row & 1) ^ (row & 2) * 3 ^ (row & 4) / 2 ^ (panel & 1) * 6 ^ (panel & 2) / 2;
    return (panel * ROWS + row) * PANEL_ROW_BYTES + (chunk % 8 ^ shuffle) * 16;
}

// The offset `rows` and `chunks` further on, if neither addition carries. Constants then cost one XOR at most.
template <u32 ROWS>
MO_INLINE u32 further(u32 offset, u32 rows, u32 chunks) {
    const u32 change = chunk_offset<ROWS>(rows, chunks);
    return (offset ^ (change & SHUFFLED_BITS)) + (change & ~SHUFFLED_BITS);
}

MO_INLINE u8* shared_at(u32 offset) { return reinterpret_cast<u8*>(shared_memory()) + offset; }

template <bool IS_F16>
MO_INLINE Chunk rounded(const Eight& x) {
    Chunk chunk;
    MO_UNROLL for (u32 i = 0; i < 4; ++i) chunk.words[i] = pack_pair<IS_F16>(x.values[2 * i], x.values[2 * i + 1]);
    return chunk;
}

MO_INLINE Chunk rounded(const Eight& x, u32 type) { return type == F16 ? rounded<true>(x) : rounded<false>(x); }

// The first chunks that a lane names in a stage.
struct LaneOffsets {
    u32 weights[Fragments::LOADS], tokens[Fragments::LOADS];
};

// They are opaque, or the compiler would work them out again at every step.
template <class T>
MO_INLINE LaneOffsets lane_offsets() {
    using F = Fragments;
    const u32 lane = wave_lane(), weight = T::wave_weight() + F::weight_row(lane), token = T::wave_token() + F::token_row(lane);
    LaneOffsets at;
    MO_UNROLL for (u32 part = 0; part < F::LOADS; ++part) {
        at.weights[part] = opaque(chunk_offset<T::WEIGHTS>(weight, F::weight_chunk(lane, part)));
        at.tokens[part] = opaque(T::WEIGHT_BYTES + chunk_offset<T::TOKENS>(token, F::token_chunk(lane, part)));
    }
    return at;
}

// Every sum takes its columns in ascending order, DEPTH at a time, whatever the tile. So a token's bits do not depend on
// its batch.
template <class T, bool IS_F16, u32 BANDS>
MO_INLINE void multiply_bands(typename T::Sums& sums, LaneOffsets at, u32 stage) {
    using F = Fragments;
    // With operands twice as large, gfx11 has no registers for offsets that are worked out before the main loop.
    MO_UNROLL for (u32 part = 0; F::LOADS > 1 && part < F::LOADS; ++part) {
        at.weights[part] = opaque(at.weights[part]);
        at.tokens[part] = opaque(at.tokens[part]);
    }
    MO_UNROLL for (u32 chunk = 0; chunk < T::STEP / 8; chunk += F::DEPTH / 8) {
        Chunk weights[T::WEIGHT_FRAGMENTS][F::LOADS];
        MO_UNROLL for (u32 i = 0; i < T::WEIGHT_FRAGMENTS * F::LOADS; ++i) {
            const u32 fragment = i / F::LOADS, part = i % F::LOADS;
            weights[fragment][part] = load_operand(shared_at(further<T::WEIGHTS>(stage + at.weights[part], 16 * fragment, chunk)));
        }
        MO_UNROLL for (u32 band = 0; band < BANDS; ++band) {
            Chunk tokens[F::LOADS];
            MO_UNROLL for (u32 part = 0; part < F::LOADS; ++part) {
                tokens[part] = load_operand(shared_at(further<T::TOKENS>(stage + at.tokens[part], band * T::BAND, chunk)));
            }
            MO_UNROLL for (u32 i = 0; i < T::WEIGHT_FRAGMENTS; ++i) multiply_add<IS_F16>(sums[band][i], weights[i], tokens);
        }
    }
}

template <class T, bool IS_F16>
MO_INLINE void multiply_stage(typename T::Sums& sums, const LaneOffsets& at, u32 stage, u32 bands) {
    if (T::BANDS == 1 || bands == T::BANDS) return multiply_bands<T, IS_F16, T::BANDS>(sums, at, stage);
    if constexpr (T::BANDS > 2) {
        if (bands > 1) return multiply_bands<T, IS_F16, T::BANDS / 2>(sums, at, stage);
    }
    if constexpr (T::BANDS > 1) multiply_bands<T, IS_F16, 1>(sums, at, stage);
}

}  // namespace mo
