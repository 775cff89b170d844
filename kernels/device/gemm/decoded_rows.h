// Brings weights to shared memory through the registers: quantised ones, f32 and transposed floats.

#pragma once

#include "arch/matrix.h"
#include "arch/target.h"
#include "gemm/formats.h"
#include "gemm/operands.h"
#include "gemm/tile.h"
#include "gemm/work.h"
#include "generated.h"

namespace mo {

// Each thread has 32 values of a stage, and each half of the threads a half of its rows. So a gate and an up
// projection may be stored differently without parting a wave. `tiled.cu` says when each method is called.
template <class T>
class DecodedRows {
    static constexpr u32 GROUPS = T::STEP / GROUP, OCTETS = T::WEIGHTS / 16;
    static_assert(T::THREADS == T::WEIGHTS * GROUPS, "a group for each thread");

    // Aligned 16-bit floats that are TRANSPOSED are fetched as four columns of eight rows. OTHER_FLOATS are not fetched ahead.
    enum Way : u32 { QUANTISED, TRANSPOSED, OTHER_FLOATS, ABSENT };

    Way way;
    CodeRow row;
    Fetched fetched = {};
    Codes codes = {};

    MO_INLINE static u32 tile_row() { return thread_index() / GROUPS; }
    MO_INLINE static u32 tile_group() { return thread_index() % GROUPS; }
    MO_INLINE static u32 first_of_eight_rows() { return thread_index() / 128 * (T::WEIGHTS / 2) + thread_index() / 16 % OCTETS * 8; }
    MO_INLINE static u32 first_of_four_columns() { return (thread_index() % 128 / (16 * OCTETS) * 16 + thread_index() % 16) * 4; }

    MO_INLINE bool has_codes(const ProductArgs& a, u32 column) const { return way == QUANTISED && column + tile_group() * GROUP < a.depth; }

    MO_INLINE void store_transposed(u32 stage) const {
        const u32 column = first_of_four_columns();
        const u32 offset = stage + chunk_offset<T::WEIGHTS>(first_of_eight_rows(), column / 8) + column % 8 * 2;
        MO_UNROLL for (u32 i = 0; i < 8; ++i) {
            const auto pair = [&](u32 first) {
                return pick_bytes(fetched.chunks[first].words[i / 2], fetched.chunks[first + 1].words[i / 2], i % 2 ? 0x7632 : 0x5410);
            };
            store(shared_at(further<T::WEIGHTS>(offset, i, 0)), 0, pair(0) | u64(pair(2)) << 32);
        }
    }

    MO_INLINE void store_floats(const ProductArgs& a, const Work& work, u32 column, u32 stage) const {
        MO_NO_UNROLL for (u32 chunk = 4 * tile_group(); chunk < 4 * tile_group() + 4; ++chunk) {
            Chunk values = {};
            if (way == OTHER_FLOATS && column + 8 * chunk < a.depth) {
                const ProductArgs& fresh = afresh(a);
                const WeightRow at = weight_row<T::WEIGHTS>(fresh, work.weight_tile, tile_row());
                const Matrix matrix = matrix_of(fresh, work.expert, at.is_second);
                values = rounded(load_weights(matrix, at.stored, column + 8 * chunk, fresh.depth), fresh.operand_type);
            }
            store(shared_at(stage + chunk_offset<T::WEIGHTS>(tile_row(), chunk)), 0, values);
        }
    }

    template <bool IS_FP8, bool IS_F16>
    MO_INLINE void store_codes(u32 stage) const {
        const bool is_split = !IS_FP8 && splits_groups(row.format);
        const u32 chunk = is_split ? tile_group() / 2 * 8 + tile_group() % 2 * 2 : 4 * tile_group();
        const u32 offset = stage + chunk_offset<T::WEIGHTS>(tile_row(), chunk), to_second_half = is_split ? 64 : 32;
        MO_UNROLL for (u32 i = 0; i < 4; ++i) {
            store(shared_at(offset ^ i % 2 * 16 ^ i / 2 * to_second_half), 0, rounded<IS_F16>(decode_eight<IS_FP8>(codes, i)));
        }
    }

public:
    MO_INLINE DecodedRows(const ProductArgs& a, const Work& work) {
        const WeightRow at = weight_row<T::WEIGHTS>(a, work.weight_tile, tile_row());
        const Matrix matrix = matrix_of(a, work.expert, at.is_second);
        const Storage& storage = matrix.storage;
        const WeightEntry& entry = matrix.entry;
        row = {row_address(entry.codes, at.stored), row_address(entry.scales, at.stored / storage.block_rows),
               row_address(entry.zero_points, at.stored / 8), storage.format, storage.row_bytes, storage.scale_type,
               storage.scales_a_group, at.stored % 8 * 4, entry.factor, entry.divisor};
        way = !at.exists ? ABSENT : storage.float_type == NONE ? QUANTISED : OTHER_FLOATS;
        const bool has_octets = (storage.first_row | a.weight_rows) % 8 == 0 && is_aligned(entry.codes);
        if (storage.is_transposed && storage.float_type == a.operand_type && has_octets) {
            const WeightRow first = weight_row<T::WEIGHTS>(a, work.weight_tile, first_of_eight_rows());
            way = TRANSPOSED;
            // The same registers then hold the first row's address, or none, and the stride.
            row.codes = first.exists ? entry.codes.address + 2 * first.stored : 0;
            row.scales = entry.codes.stride;
        }
    }

    MO_INLINE void copy(const ProductArgs&, const Work&, u32, u32) {}

    MO_INLINE void fetch(const ProductArgs& a, u32 column) {
        if (has_codes(a, column)) return fetch_group<GROUPS>(row, column / GROUP + tile_group(), fetched);
        if (way != TRANSPOSED) return;
        MO_UNROLL for (u32 i = 0; i < 4; ++i) {
            const u32 at = column + first_of_four_columns() + i;
            fetched.chunks[i] = {};
            if (row.codes && at < a.depth) {
                fetched.chunks[i] = load_streaming(reinterpret_cast<const Chunk*>(global_bytes(row.codes + at * row.scales)));
            }
        }
    }

    MO_INLINE void unload(const ProductArgs& a, const Work& work, u32 column, u32 stage) {
        codes = {};
        if (has_codes(a, column)) codes = unpack_group(row, column / GROUP + tile_group(), fetched);
        else if (way == TRANSPOSED) store_transposed(stage);
        else store_floats(a, work, column, stage);
    }

    MO_INLINE void finish(const ProductArgs& a, u32 column, u32 stage) {
        if (!has_codes(a, column)) return;
        if (row.format == FP8) return a.operand_type == F16 ? store_codes<true, true>(stage) : store_codes<true, false>(stage);
        return a.operand_type == F16 ? store_codes<false, true>(stage) : store_codes<false, false>(stage);
    }
};

}  // namespace mo
