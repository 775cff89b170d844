// Weighted sums of rows, which a wave has listed.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/threads.h"
#include "generated.h"
#include "rows/share.h"

namespace mo {

// The 16-byte loads that a lane has in flight.
constexpr u32 SUM_DEPTH = 8;

struct alignas(16) Term {
    u64 address;
    float weight;
    u32 dtype;
};

MO_INLINE Term term_of(const Rows& rows, u32 row, float weight) {
    return {address_of(row_at(rows, row)), weight, rows.dtype};
}

struct Sum {
    const Term* terms;
    u32 count;
    // The type of all terms, or NONE if they may differ.
    u32 dtype;
    float start;
};

// Adds terms COUNT at a time, and what is left in halves of that. A condition on each load instead
// would have AMD's compiler wait for one before it starts the next. TYPE is NONE to ask each term.
template <bool WIDE, u32 TYPE, u32 COUNT>
MO_INLINE void add_runs(const Term* terms, u32 left, u32 column, u32 columns, Eight& total) {
    const auto type_of = [](const Term& term) { return TYPE == NONE ? term.dtype : TYPE; };
    MO_NO_UNROLL for (; left >= COUNT; left -= COUNT, terms += COUNT) {
        Packed packed[COUNT];
        MO_UNROLL for (u32 j = 0; j < COUNT; ++j) {
            packed[j] = load_eight<WIDE>(global_bytes(terms[j].address), column, columns, type_of(terms[j]));
        }
        MO_UNROLL for (u32 j = 0; j < COUNT; ++j) {
            const Eight x = unpack(packed[j], type_of(terms[j]));
            MO_UNROLL for (u32 i = 0; i < 8; ++i) total.values[i] = fused(terms[j].weight, x.values[i], total.values[i]);
        }
    }
    if constexpr (COUNT > 1) {
        if (left) add_runs<WIDE, TYPE, COUNT / 2>(terms, left, column, columns, total);
    }
}

template <bool WIDE>
MO_INLINE void add_terms_as(const Sum& sum, const Share& share, u32 columns, u8* output, u32 output_type) {
    MO_NO_UNROLL for (u32 column = share.begin + wave_lane() * 8; column < share.end; column += LANES * 8) {
        Eight total;
        MO_UNROLL for (u32 i = 0; i < 8; ++i) total.values[i] = sum.start;
        if (WIDE && sum.dtype == BF16) {
            add_runs<WIDE, BF16, SUM_DEPTH>(sum.terms, sum.count, column, columns, total);
        } else if (WIDE && sum.dtype == F16) {
            add_runs<WIDE, F16, SUM_DEPTH>(sum.terms, sum.count, column, columns, total);
        } else if (WIDE && sum.dtype == F32) {
            add_runs<WIDE, F32, SUM_DEPTH / 2>(sum.terms, sum.count, column, columns, total);
        } else {
            add_runs<WIDE, NONE, WIDE ? 2 : 1>(sum.terms, sum.count, column, columns, total);
        }
        store_eight<WIDE>(output, column, columns, output_type, total);
    }
}

// Adds the terms to the start in order, by fused multiply-add, and rounds once.
MO_INLINE void add_terms(bool wide, const Sum& sum, const Share& share, u32 columns, u8* output, u32 output_type) {
    if (wide) {
        add_terms_as<true>(sum, share, columns, output, output_type);
    } else {
        add_terms_as<false>(sum, share, columns, output, output_type);
    }
}

}  // namespace mo
