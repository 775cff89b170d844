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
    enum Way : u32 { QUANTISED, TRANSPOSED, OTHER_FLOATS };

    // The same in a whole wave.
    Way way;
    CodeRow row;
    // Where this thread's values go in a stage, and the columns of its row from its first value on.
    u32 offset, columns;
    Fetched fetched = {};
    Codes codes = {};

    MO_INLINE static u32 first_of_eight_rows(u32 thread) { return thread / 128 * (T::WEIGHTS / 2) + thread / 16 % OCTETS * 8; }
    MO_INLINE static u32 first_of_four_columns(u32 thread) { return (thread % 128 / (16 * OCTETS) * 16 + thread % 16) * 4; }

    // Opaque, so that no format's offsets are worked out ahead and kept in registers.
    MO_INLINE static u32 group_at(u32 column) { return opaque(column / GROUP + thread_index() % GROUPS); }

    MO_INLINE bool goes(Way one) const { return uniform(way) == one; }
    MO_INLINE CodeRow uniform_row() const {
        CodeRow fresh = row;
        fresh.format = uniform(row.format);
        fresh.scale_type = uniform(row.scale_type);
        fresh.has_zero_points = uniform(row.has_zero_points);
        fresh.divisor = as_f32(uniform(as_u32(row.divisor)));
        return fresh;
    }

    MO_INLINE void store_transposed(u32 stage) const {
        MO_UNROLL for (u32 i = 0; i < 8; ++i) {
            const auto pair = [&](u32 first) {
                return pick_bytes(fetched.chunks[first].words[i / 2], fetched.chunks[first + 1].words[i / 2], i % 2 ? 0x7632 : 0x5410);
            };
            store(shared_at(further<T::WEIGHTS>(stage + offset, i, 0)), 0, pair(0) | u64(pair(2)) << 32);
        }
    }

    MO_INLINE void store_floats(const ProductArgs& a, const Work& work, u32 column, u32 stage) const {
        const u32 thread = opaque(thread_index());
        MO_NO_UNROLL for (u32 i = 0; i < 4; ++i) {
            Chunk values = {};
            if (column + 8 * i < columns) {
                const ProductArgs& fresh = afresh(a);
                const WeightRow at = weight_row<T::WEIGHTS>(fresh, work.weight_tile, thread / GROUPS);
                const Matrix matrix = matrix_of(fresh, work.expert, at.is_second);
                const Eight x = load_weights(matrix, at.stored, column + thread % GROUPS * GROUP + 8 * i, fresh.depth);
                values = rounded(x, fresh.operand_type);
            }
            store(shared_at((stage + offset) ^ 16 * i), 0, values);
        }
    }

    template <bool IS_FP8, bool IS_F16>
    MO_INLINE void store_codes(u32 format, u32 stage) const {
        const u32 to_second_half = !IS_FP8 && splits_groups(format) ? 64 : 32;
        MO_UNROLL for (u32 i = 0; i < 4; ++i) {
            const Chunk values = rounded<IS_F16>(decode_eight<IS_FP8>(codes, i));
            store(shared_at((stage + offset) ^ i % 2 * 16 ^ i / 2 * to_second_half), 0, values);
        }
    }

    template <bool IS_F16>
    MO_INLINE void store_e2m1(u32 format, u32 stage) const {
        Magnitudes table = magnitudes_of<IS_F16>(codes.scales[0]);
        MO_UNROLL for (u32 i = 0; i < 4; ++i) {
            if (i == 2 && format == NVFP4) table = magnitudes_of<IS_F16>(codes.scales[1]);
            store(shared_at((stage + offset) ^ 16 * i), 0, pick_eight(table, codes.bytes[i]));
        }
    }

    template <bool IS_F16>
    MO_INLINE void store_group(u32 stage) const {
        const u32 format = uniform(row.format);
        if (format == FP8) store_codes<true, IS_F16>(format, stage);
        else if (is_e2m1(format)) store_e2m1<IS_F16>(format, stage);
        else store_codes<false, IS_F16>(format, stage);
    }

public:
    MO_INLINE DecodedRows(const ProductArgs& a, const Work& work) {
        const u32 thread = opaque(thread_index()), group = thread % GROUPS;
        const WeightRow at = weight_row<T::WEIGHTS>(a, work.weight_tile, thread / GROUPS);
        const Matrix matrix = matrix_of(a, work.expert, uniform(at.is_second));
        const Storage& storage = matrix.storage;
        const WeightEntry& entry = matrix.entry;
        row = {row_address(entry.codes, at.stored), row_address(entry.scales, at.stored / storage.block_rows),
               row_address(entry.zero_points, at.stored / 8), storage.format, storage.row_bytes, storage.scale_type,
               storage.scales_a_group, entry.zero_points.address != 0, at.stored % 8 * 4, entry.factor, entry.divisor};
        way = storage.float_type == NONE ? QUANTISED : OTHER_FLOATS;
        const bool is_split = way == QUANTISED && splits_groups(row.format);
        offset = chunk_offset<T::WEIGHTS>(thread / GROUPS, is_split ? group / 2 * 8 + group % 2 * 2 : 4 * group);
        columns = at.exists ? a.depth - lesser(group * GROUP, a.depth) : 0;

        const bool has_octets = (storage.first_row | a.weight_rows) % 8 == 0 && is_aligned(entry.codes);
        if (storage.is_transposed && storage.float_type == a.operand_type && has_octets) {
            const WeightRow first = weight_row<T::WEIGHTS>(a, work.weight_tile, first_of_eight_rows(thread));
            const u32 column = first_of_four_columns(thread);
            way = TRANSPOSED;
            // The same registers then hold the first value's address, and the stride.
            row.codes = row_address(entry.codes, column) + 2 * first.stored;
            row.scales = entry.codes.stride;
            offset = chunk_offset<T::WEIGHTS>(first_of_eight_rows(thread), column / 8) + column % 8 * 2;
            columns = first.exists ? a.depth - lesser(column, a.depth) : 0;
        }
        offset = opaque(offset);
        columns = opaque(columns);
        if (way == QUANTISED && at.exists) prefetch_start<GROUPS>(row, group);
    }

    MO_INLINE void copy(const ProductArgs&, const Work&, u32, u32) {}

    MO_INLINE void fetch(const ProductArgs&, u32 column) {
        if (goes(QUANTISED) && column < columns) fetch_group<GROUPS>(uniform_row(), group_at(column), fetched);
        if (!goes(TRANSPOSED)) return;
        MO_UNROLL for (u32 i = 0; i < 4; ++i) {
            const u8* from = global_bytes(row.codes + opaque(column + i) * row.scales);
            fetched.chunks[i] = {};
            if (column + i < columns) fetched.chunks[i] = load_streaming(reinterpret_cast<const Chunk*>(from));
        }
    }

    MO_INLINE void unload(const ProductArgs& a, const Work& work, u32 column, u32 stage) {
        if (goes(TRANSPOSED)) store_transposed(stage);
        else if (goes(OTHER_FLOATS)) store_floats(a, work, column, stage);
        else if (column < columns) codes = unpack_group(uniform_row(), group_at(column), fetched);
    }

    MO_INLINE void finish(const ProductArgs& a, u32 stage) {
        if (goes(QUANTISED)) a.operand_type == F16 ? store_group<true>(stage) : store_group<false>(stage);
        // These are zeros in any format, for a group that does not exist.
        codes = {};
    }
};

}  // namespace mo
