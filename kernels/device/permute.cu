// Copying tokens to their rows. A token is read once, however many rows it has.

namespace mo {

// The output row of a token's slot, or NONE.
MO_INLINE u32 position_of(const PermuteArgs& a, u32 token, u32 slot) {
    return in_range(i32(a.positions[token * a.slots + slot]), a.output.count, a.status, BAD_POSITION);
}

// Calls `move(token, its input row)` for this wave's tokens.
template <class Move>
MO_INLINE void for_each_token(const PermuteArgs& a, const Share& share, Move move) {
    const u32 tokens = a.live ? lesser(*a.live, a.tokens) : a.tokens;
    for (u32 token = share.first_row; token < tokens; token += share.step) {
        const u32 source = a.sources ? a.sources[token] : token;
        if (source < a.input.count) move(token, source);
    }
}

MO_INLINE u8* scale_at(const PermuteArgs& a, u32 row, u32 column) {
    const u64 major = a.scales_transposed ? column : row, minor = a.scales_transposed ? row : column;
    return a.output_scales.address + major * a.output_scales.stride + minor * a.scale_bytes;
}

template <bool WIDE>
MO_INLINE void weigh_row(const PermuteArgs& a, const Share& share, u32 token, const u8* from) {
    for (u32 column = share.begin + wave_lane() * 8; column < share.end; column += LANES * 8) {
        const Eight x = unpack(load_eight<WIDE>(from, column, a.columns, a.input.dtype), a.input.dtype);
        for (u32 slot = 0; slot < a.slots; ++slot) {
            const u32 row = position_of(a, token, slot);
            if (row == NONE) continue;
            const float weight = a.weights[token * a.slots + slot];
            Eight y;
            MO_UNROLL for (u32 i = 0; i < 8; ++i) y.values[i] = x.values[i] * weight;
            store_eight<WIDE>(row_at(a.output, row), column, a.columns, a.output.dtype, y);
        }
    }
}

MO_INLINE void carry_scales(const PermuteArgs& a, u32 token, const u8* from) {
    for (u32 column = wave_lane(); column < a.scale_columns; column += LANES) {
        for (u32 slot = 0; slot < a.slots; ++slot) {
            const u32 row = position_of(a, token, slot);
            if (row == NONE) continue;
            u8* to = scale_at(a, row, column);
            if (a.scale_bytes == 4) {
                store(to, 0, load<u32>(from, column));
            } else {
                for (u32 i = 0; i < a.scale_bytes; ++i) to[i] = from[column * a.scale_bytes + i];
            }
        }
    }
}

// Without weights the rows are plain bytes, and `columns` counts those.
MO_INLINE void permute(const PermuteArgs& a) {
    const Share share = wave_share(a.tiling, a.columns);
    for_each_token(a, share, [&](u32 token, u32 source) {
        const u8* from = row_at(a.input, source);
        if (!a.weights) {
            spread(a.is_wide, from, share.begin, share.end, a.slots, [&](u32 slot) {
                const u32 row = position_of(a, token, slot);
                return row == NONE ? nullptr : row_at(a.output, row);
            });
        } else if (a.is_wide) {
            weigh_row<true>(a, share, token, from);
        } else {
            weigh_row<false>(a, share, token, from);
        }
        if (a.scale_columns && share.begin == 0) carry_scales(a, token, row_at(a.input_scales, source));
    });
}

}  // namespace mo
