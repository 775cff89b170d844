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
    MO_INLINE static u32 staged_rows(const Work& work) { return T::bands_for(work.rows) * T::BAND; }

    MO_INLINE static RowStart start(const ProductArgs& a, const Work& work, u32 row) {
        const u32 token = row < work.rows ? token_of(a.tokens, work.first_row + row) : NONE;
        const bool exists = token < a.tokens.rows.count;
        return {exists, address_of(row_at(a.tokens.rows, exists ? token : 0))};
    }

    MO_INLINE static Eight convert(const ProductArgs& a, const Work& work, u32 row, u32 column) {
        return row < work.rows ? load_tokens(a.tokens, work.first_row + row, column, a.depth) : Eight{};
    }
};

template <class T>
struct WeightSource {
    static constexpr u32 ROWS = T::WEIGHTS, OFFSET = 0;

    MO_INLINE static bool is_plain(const ProductArgs& a, const Work& work) {
        const bool are_aligned = is_aligned(matrix_of(a, work.expert, false).entry.codes) &
                                 is_aligned(matrix_of(a, work.expert, a.pairing == HALVES).entry.codes);
        return uniform(are_aligned && a.depth % 8 == 0);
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
        return load_any_eight(global_bytes(address), column, a.depth, a.operand_type);
    }
};

// A thread moves the same chunk of every PASS-th row. What does not exist is staged as zeros. `tiled.cu` says when each
// method is called.
template <class T, class Source>
class FloatRows {
    static constexpr u32 CHUNKS = T::STEP / 8, PASS = T::THREADS / CHUNKS, EACH = Source::ROWS / PASS;

    u64 addresses[EACH];
    Chunk held[EACH];
    // A bit for each of the addresses.
    u32 existing = 0;
    bool is_plain;

    MO_INLINE static u32 first_row() { return thread_index() / CHUNKS % PASS; }
    MO_INLINE static u32 chunk() { return thread_index() % CHUNKS; }
    MO_INLINE static u32 offset(u32 stage, u32 row) { return stage + Source::OFFSET + chunk_offset<Source::ROWS>(row, chunk()); }
    MO_INLINE static u8* target(u32 stage, u32 i) { return shared_at(further<Source::ROWS>(offset(stage, first_row()), i * PASS, 0)); }

    MO_INLINE u32 present(const ProductArgs& a, u32 column) const { return column + chunk() * 8 < a.depth ? existing : 0; }

    MO_INLINE static void convert(const ProductArgs& a, const Work& work, u32 column, u32 stage) {
        column += chunk() * 8;
        MO_NO_UNROLL for (u32 row = first_row(); row < Source::staged_rows(work); row += PASS) {
            const ProductArgs& fresh = afresh(a);
            const Eight x = column < fresh.depth ? Source::convert(fresh, work, row, column) : Eight{};
            store(shared_at(offset(stage, row)), 0, rounded(x, fresh.operand_type));
        }
    }

public:
    MO_INLINE FloatRows(const ProductArgs& a, const Work& work) : held(), is_plain(Source::is_plain(a, work)) {
        MO_UNROLL for (u32 i = 0; i < EACH; ++i) {
            const RowStart start = Source::start(a, work, first_row() + i * PASS);
            addresses[i] = start.address + chunk() * 16;
            existing |= u32(start.exists) << i;
        }
    }

    MO_INLINE void copy(const ProductArgs& a, const Work& work, u32 column, u32 stage) {
        if constexpr (COPIES_ASYNC) {
            if (!is_plain) return convert(a, work, column, stage);
            const u32 wanted = present(a, column);
            MO_UNROLL for (u32 i = 0; i < EACH; ++i) {
                if (i * PASS >= Source::staged_rows(work)) break;
                copy_async(target(stage, i), global_bytes(addresses[i] + 2 * column), wanted >> i & 1 ? 16 : 0);
            }
        }
    }

    MO_INLINE void fetch(const ProductArgs& a, u32 column) {
        if constexpr (!COPIES_ASYNC) {
            const u32 wanted = is_plain ? present(a, column) : 0;
            MO_UNROLL for (u32 i = 0; i < EACH; ++i) {
                held[i] = {};
                if (wanted >> i & 1) held[i] = load<Chunk>(global_bytes(addresses[i] + 2 * column), 0);
            }
        }
    }

    MO_INLINE void unload(const ProductArgs& a, const Work& work, u32 column, u32 stage) {
        if constexpr (!COPIES_ASYNC) {
            if (!is_plain) return convert(a, work, column, stage);
            MO_UNROLL for (u32 i = 0; i < EACH; ++i) {
                if (i * PASS < Source::staged_rows(work)) store(target(stage, i), 0, held[i]);
            }
        }
    }

    MO_INLINE void finish(const ProductArgs&, u32, u32) {}
};

}  // namespace mo
