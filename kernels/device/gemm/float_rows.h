// Brings rows of floats to shared memory: every product's tokens, and weights that need no decoding.

#pragma once

#include "arch/matrix.h"
#include "arch/target.h"
#include "gemm/operands.h"
#include "gemm/tile.h"
#include "gemm/work.h"
#include "generated.h"

namespace mo {

// A source is plain if its rows are aligned chunks of the operands' type, which can be copied as they are. Otherwise
// they are converted on the way, and the block waits for those loads.
struct RowStart {
    bool exists;
    u64 address;
};

template <class T>
struct TokenSource {
    static constexpr u32 ROWS = T::TOKENS, OFFSET = T::WEIGHT_BYTES;

    MO_INLINE static bool is_plain(const ProductArgs& a, const Work&) { return a.tokens.is_plain; }
    MO_INLINE static u32 staged_rows(const Work& work) { return work.rows <= 16 ? 16 : T::bands_for(work.rows) * T::BAND; }

    MO_INLINE static RowStart start(const ProductArgs& a, const Work& work, u32 row) {
        const u32 token = row < work.rows ? token_of(a.tokens, work.first_row + row) : NONE;
        const bool exists = token < a.tokens.rows.count;
        return {exists, address_of(row_at(a.tokens.rows, exists ? token : 0))};
    }

    MO_INLINE static Eight convert(const ProductArgs& a, const Work& work, u32 row, u32 column) {
        if (row >= work.rows) return {};
        Eight x = load_tokens(a.tokens, work.first_row + row, column, a.depth);
        if (!a.tokens.weights) return x;
        MO_UNROLL for (u32 i = 0; i < 8; ++i) x.values[i] *= a.tokens.weights[work.first_row + row];
        // As if the weighted row had been stored in the token's type.
        const u32 type = a.tokens.rows.dtype;
        return type == F32 ? x : type == F16 ? unpack_halves<F16>(rounded<true>(x)) : unpack_halves<BF16>(rounded<false>(x));
    }
};

template <class T>
struct WeightSource {
    static constexpr u32 ROWS = T::WEIGHTS, OFFSET = 0;

    MO_INLINE static bool is_plain(const ProductArgs& a, const Work& work) {
        const Strided first = matrix_of(a, work.expert, false).entry.codes;
        const Strided second = matrix_of(a, work.expert, a.pairing == HALVES).entry.codes;
        return is_aligned({first.address | second.address, first.stride | second.stride}) && a.depth % 8 == 0;
    }
    MO_INLINE static u32 staged_rows(const Work&) { return ROWS; }

    MO_INLINE static RowStart start(const ProductArgs& a, const Work& work, u32 row) {
        const WeightRow at = weight_row<ROWS>(a, work.weight_tile, row);
        return {at.exists, row_address(matrix_of(a, work.expert, at.is_second).entry.codes, at.exists ? at.stored : 0)};
    }

    MO_INLINE static Eight convert(const ProductArgs& a, const Work& work, u32 row, u32 column) {
        const WeightRow at = weight_row<ROWS>(a, work.weight_tile, row);
        if (!at.exists) return {};
        const u64 address = row_address(matrix_of(a, work.expert, at.is_second).entry.codes, at.stored);
        return load_line(address, 2, column, a.depth, a.operand_type == F16 ? F16 : BF16);
    }
};

// A thread moves the same chunk of every PASS-th row. What does not exist is staged as zeros. `tiled.cu` says when each
// method is called.
template <class T, class Source>
class FloatRows {
    static constexpr u32 CHUNKS = T::STEP / 8, PASS = T::THREADS / CHUNKS, EACH = Source::ROWS / PASS;

    u64 addresses[EACH];
    Chunk held[EACH];
    // A bit for each of the addresses, the first row's place in a stage, and the columns of a row from this chunk on.
    u32 existing = 0, offset, columns;
    u32 staged_rows, is_plain;

    MO_INLINE u8* target(u32 stage, u32 i) const { return shared_at(further<Source::ROWS>(stage + offset, i * PASS, 0)); }
    MO_INLINE u32 present(u32 column) const { return column < columns ? existing : 0; }

    MO_INLINE void convert(const ProductArgs& a, const Work& work, u32 column, u32 stage) const {
        // Whatever this rare way works out ahead of the main loop would take registers from the usual one.
        const u32 thread = opaque(thread_index()), chunk = thread % CHUNKS;
        const Work own = {opaque(work.expert), work.first_row, work.rows, work.weight_tile};
        MO_NO_UNROLL for (u32 row = thread / CHUNKS; row < staged_rows; row += PASS) {
            const ProductArgs& fresh = afresh(a);
            const Eight x = column < columns ? Source::convert(fresh, own, row, column + 8 * chunk) : Eight{};
            store(shared_at(stage + Source::OFFSET + chunk_offset<Source::ROWS>(row, chunk)), 0, rounded(x, fresh.operand_type));
        }
    }

public:
    MO_INLINE FloatRows(const ProductArgs& a, const Work& work)
        : held(), staged_rows(uniform(Source::staged_rows(work))), is_plain(uniform(Source::is_plain(a, work))) {
        const u32 thread = opaque(thread_index()), first_row = thread / CHUNKS, chunk = thread % CHUNKS;
        offset = opaque(Source::OFFSET + chunk_offset<Source::ROWS>(first_row, chunk));
        columns = opaque(a.depth - lesser(8 * chunk, a.depth));
        MO_UNROLL for (u32 i = 0; i < EACH; ++i) {
            const RowStart start = Source::start(a, work, first_row + i * PASS);
            addresses[i] = start.address + chunk * 16;
            existing |= u32(start.exists) << i;
        }
        existing = opaque(existing);
    }

    MO_INLINE void copy(const ProductArgs& a, const Work& work, u32 column, u32 stage) {
        if constexpr (COPIES_ASYNC) {
            if (!anew(is_plain)) return convert(a, work, column, stage);
            const u32 wanted = present(column);
            MO_UNROLL for (u32 i = 0; i < EACH; ++i) {
                if (i * PASS >= 16 && i * PASS >= staged_rows) break;
                copy_async(target(stage, i), global_bytes(addresses[i] + 2 * column), wanted >> i & 1 ? 16 : 0);
            }
        }
    }

    MO_INLINE void fetch(const ProductArgs&, u32 column) {
        if constexpr (!COPIES_ASYNC) {
            const u32 wanted = anew(is_plain) ? present(column) : 0;
            MO_UNROLL for (u32 i = 0; i < EACH; ++i) {
                held[i] = {};
                if (wanted >> i & 1) held[i] = load<Chunk>(global_bytes(addresses[i] + 2 * column), 0);
            }
        }
    }

    MO_INLINE void unload(const ProductArgs& a, const Work& work, u32 column, u32 stage) {
        if constexpr (!COPIES_ASYNC) {
            if (!anew(is_plain)) return convert(a, work, column, stage);
            MO_UNROLL for (u32 i = 0; i < EACH; ++i) {
                if (i * PASS < 16 || i * PASS < anew(staged_rows)) store(target(stage, i), 0, held[i]);
            }
        }
    }

    MO_INLINE void finish(const ProductArgs&, u32) {}
};

}  // namespace mo
