// Where a product finds its rows of weights and of tokens, and how it reads any of them that hold floats.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/math.h"
#include "common/threads.h"
#include "generated.h"

namespace mo {

struct Segment {
    u32 begin, count;
};

// An expert's rows, cut to those that the output has.
MO_INLINE Segment segment_of(const ProductArgs& a, u32 expert) {
    if (expert >= a.experts) return {0, 0};
    if (!a.counts) return {0, a.output.count};
    const u32 begin = lesser(a.offsets[expert], a.output.count);
    return {begin, lesser(a.counts[expert], a.output.count - begin)};
}

// Weights

struct Matrix {
    Storage storage;
    WeightEntry entry;
};

// Only a product whose pairing is HALVES has a second matrix.
MO_INLINE Matrix matrix_of(const ProductArgs& a, u32 expert, bool is_second) {
    Matrix matrix = {a.first, a.only_entry};
    if (is_second) matrix.storage = a.second;
    if (a.table) matrix.entry = a.table[expert * 3 + a.first_entry + is_second];
    return matrix;
}

// A tile of HEIGHT rows of weights has each gate's row together with its up row.
struct WeightRow {
    bool is_second, exists;
    u32 stored;
};

template <u32 HEIGHT>
MO_INLINE WeightRow weight_row(const ProductArgs& a, u32 tile, u32 row) {
    const bool has_halves = a.pairing == HALVES, is_second = has_halves && row >= HEIGHT / 2;
    const u32 index = has_halves ? tile * (HEIGHT / 2) + row % (HEIGHT / 2) : tile * HEIGHT + row;
    const u32 first = a.first.first_row, second = a.second.first_row;
    return {is_second, index < a.weight_rows, index + (is_second ? second : first)};
}

MO_INLINE u32 size_of(u32 float_type) { return float_type == F32 ? 4 : 2; }

MO_INLINE u64 row_address(const Strided& rows, u32 row) { return rows.address + row * rows.stride; }

MO_INLINE bool is_aligned(const Strided& rows) { return (rows.address | rows.stride) % 16 == 0; }

// Eight floats from a line whose values are `step` bytes apart. Those from `depth` on read as 0, here and below.
MO_INLINE Eight load_line(u64 line, u64 step, u32 column, u32 depth, u32 type) {
    const u64 first = line + column * step;
    if (step == size_of(type) && first % 16 == 0 && column + 8 <= depth) {
        return unpack(load_eight<true>(global_bytes(first), 0, 8, type), type);
    }
    Eight x = {};
    // As a loop that shifts its values along, this rare case takes little code.
    MO_NO_UNROLL for (u32 at = 0; at < 8; ++at) {
        MO_UNROLL for (u32 i = 0; i < 7; ++i) x.values[i] = x.values[i + 1];
        x.values[7] = column + at < depth ? load_float(global_bytes(first + at * step), 0, type) : 0.0f;
    }
    return x;
}

MO_INLINE Eight load_weights(const Matrix& matrix, u32 stored, u32 column, u32 depth) {
    const Strided& codes = matrix.entry.codes;
    const u32 type = matrix.storage.float_type;
    const u64 across = matrix.storage.is_transposed ? size_of(type) : codes.stride;
    const u64 along = matrix.storage.is_transposed ? codes.stride : size_of(type);
    return load_line(codes.address + stored * across, along, column, depth, type);
}

// Adding 0 where there is no bias gives a sum of zeros one sign, however many zeros pad it.
MO_INLINE float load_bias(const ProductArgs& a, u32 expert, const WeightRow& row) {
    const Matrix matrix = matrix_of(a, expert, row.is_second);
    if (!row.exists || !matrix.entry.bias) return 0.0f;
    return load_float(global_bytes(matrix.entry.bias), row.stored, matrix.storage.bias_type);
}

// Tokens

MO_INLINE Eight load_fp8_tokens(const Tokens& tokens, u32 token, u32 column, u32 depth) {
    const u8* at = row_at(tokens.rows, token) + column;
    u64 codes = 0;
    if (address_of(at) % 8 == 0 && column + 8 <= depth) {
        codes = load<u64>(at, 0);
    } else {
        MO_NO_UNROLL for (u32 i = 0; i < lesser(depth - column, 8); ++i) codes |= u64(at[i]) << 8 * i;
    }
    const u32 group = column / FP8_GROUP;
    const u32 word = tokens.scales[token * tokens.scale_row_stride + (tokens.is_ue8m0 ? group / 4 : group) * tokens.scale_word_stride];
    const float scale = as_f32(tokens.is_ue8m0 ? (word >> group % 4 * 8 & 0xff) << 23 : word);
    Eight x;
    MO_UNROLL for (u32 i = 0; i < 8; ++i) {
        x.values[i] = from_e4m3(u32(codes >> 8 * i) & 0xff, tokens.rows.dtype == E4M3_FNUZ) * scale;
    }
    return x;
}

// A row's token. One past the input's rows stands for zeros.
MO_INLINE u32 token_of(const Tokens& tokens, u32 row) {
    return tokens.indices ? tokens.indices[row] / tokens.ids_per_token : row;
}

// Without the routing weight. `column` is below `depth`.
MO_INLINE Eight load_tokens(const Tokens& tokens, u32 row, u32 column, u32 depth) {
    const u32 token = token_of(tokens, row), type = tokens.rows.dtype;
    if (token >= tokens.rows.count) return {};
    if (tokens.scales) return load_fp8_tokens(tokens, token, column, depth);
    return load_line(address_of(row_at(tokens.rows, token)), size_of(type), column, depth, type);
}

}  // namespace mo
