// Copying tokens to their rows.

namespace mo {

// The output row of a token's slot, or NONE.
MO_INLINE u32 position_of(const PermuteArgs& a, u32 token, u32 slot) {
    return in_range(i32(a.positions[token * a.slots + slot]), a.output.count, a.status, BAD_POSITION);
}

MO_INLINE void permute(const PermuteArgs& a) {
    const Share share = wave_share(a.tiling, a.columns);
    for (u32 token = share.first_row; token < a.input.count; token += share.step) {
        const auto row_of = [&](u32 slot) { return position_of(a, token, slot); };
        const auto weight_of = [&](u32 slot) { return a.weights[token * a.slots + slot]; };
        copy_to_rows(row_at(a.input, token), a.output, share, a.columns, a.is_wide, a.slots, row_of,
                     a.weights != nullptr, weight_of);
        if (a.scales.columns && share.begin == 0) carry_scales(row_at(a.input_scales, token), a.scales, a.slots, row_of);
    }
}

}  // namespace mo
