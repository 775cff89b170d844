// Weighted sums of rows. A wave first lists a token's terms in shared memory, its lanes looking the
// slots up side by side; then the sum has no dependent load and no hole.

namespace mo {

struct alignas(16) Term {
    u64 row;
    float weight;
    u32 dtype;
};
static_assert(sizeof(Term) == TERM_BYTES, "the launch plans size shared memory by this");

MO_INLINE Term term_of(const Rows& rows, u32 row, float weight) {
    return {reinterpret_cast<u64>(row_at(rows, row)), weight, rows.dtype};
}

// This wave's list, of at most `most` terms.
MO_INLINE Term* wave_terms(u32 most) {
    return reinterpret_cast<Term*>(shared_memory()) + wave_in_block() * most;
}

// Lists `term_at(i)` for i below `count`, without those whose row is 0, and returns how many stay.
template <class TermAt>
MO_INLINE u32 list_terms(Term* terms, u32 count, TermAt term_at) {
    sync_wave();  // the last list may still be in use
    u32 listed = 0;
    for (u32 base = 0; base < count; base += LANES) {
        Term term = {};
        if (base + wave_lane() < count) term = term_at(base + wave_lane());
        const u64 present = wave_ballot(term.row != 0);
        if (term.row) terms[listed + popcount(present & earlier_lanes())] = term;
        listed += popcount(present);
    }
    sync_wave();
    return listed;
}

// Adds the terms to `start` in order, by fused multiply-add, and rounds once.
template <bool WIDE>
MO_INLINE void add_terms(const Term* terms, u32 count, float start, const Share& share, u32 columns,
                         u8* output, u32 output_type) {
    constexpr u32 DEPTH = WIDE ? 4 : 1;
    for (u32 column = share.begin + wave_lane() * 8; column < share.end; column += LANES * 8) {
        Eight sum = {{start, start, start, start, start, start, start, start}};
        MO_NO_UNROLL for (u32 first = 0; first < count; first += DEPTH) {
            Packed packed[DEPTH] = {};
            MO_UNROLL for (u32 j = 0; j < DEPTH; ++j) {
                if (first + j >= count) continue;
                const Term term = terms[first + j];
                packed[j] = load_eight<WIDE>(global_bytes(term.row), column, columns, term.dtype);
            }
            MO_UNROLL for (u32 j = 0; j < DEPTH; ++j) {
                if (first + j >= count) continue;
                const Term term = terms[first + j];
                const Eight x = unpack(packed[j], term.dtype);
                MO_UNROLL for (u32 i = 0; i < 8; ++i) {
                    sum.values[i] = fused(term.weight, x.values[i], sum.values[i]);
                }
            }
        }
        store_eight<WIDE>(output, column, columns, output_type, sum);
    }
}

}  // namespace mo
