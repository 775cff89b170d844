// Copying one token to its rows of a layout. It is read once, however many they are.
// `row_of(i)` gives each of `copies` rows, or NONE.

namespace mo {

MO_INLINE u8* scale_at(const ScaleRows& scales, u32 row, u32 column) {
    const u64 major = scales.is_transposed ? column : row, minor = scales.is_transposed ? row : column;
    return scales.rows.address + major * scales.rows.stride + minor * scales.bytes;
}

template <bool WIDE, class RowOf, class WeightOf>
MO_INLINE void weigh_row(const u8* from, const Rows& to, const Share& share, u32 columns, u32 copies, RowOf row_of,
                         WeightOf weight_of) {
    for (u32 column = share.begin + wave_lane() * 8; column < share.end; column += LANES * 8) {
        const Eight x = unpack(load_eight<WIDE>(from, column, columns, to.dtype), to.dtype);
        for (u32 copy = 0; copy < copies; ++copy) {
            const u32 row = row_of(copy);
            if (row == NONE) continue;
            const float weight = weight_of(copy);
            Eight y;
            MO_UNROLL for (u32 i = 0; i < 8; ++i) y.values[i] = x.values[i] * weight;
            store_eight<WIDE>(row_at(to, row), column, columns, to.dtype, y);
        }
    }
}

// Unless it `weighs`, the rows are plain bytes, and `columns` counts those.
template <class RowOf, class WeightOf>
MO_INLINE void copy_to_rows(const u8* from, const Rows& to, const Share& share, u32 columns, bool wide, u32 copies,
                            RowOf row_of, bool weighs, WeightOf weight_of) {
    if (!weighs) {
        spread(wide, from, share.begin, share.end, copies, [&](u32 copy) {
            const u32 row = row_of(copy);
            return row == NONE ? nullptr : row_at(to, row);
        });
    } else if (wide) {
        weigh_row<true>(from, to, share, columns, copies, row_of, weight_of);
    } else {
        weigh_row<false>(from, to, share, columns, copies, row_of, weight_of);
    }
}

template <class RowOf>
MO_INLINE void carry_scales(const u8* from, const ScaleRows& scales, u32 copies, RowOf row_of) {
    for (u32 column = wave_lane(); column < scales.columns; column += LANES) {
        for (u32 copy = 0; copy < copies; ++copy) {
            const u32 row = row_of(copy);
            if (row == NONE) continue;
            u8* to = scale_at(scales, row, column);
            if (scales.bytes == 4) {
                store(to, 0, load<u32>(from, column));
            } else {
                for (u32 i = 0; i < scales.bytes; ++i) to[i] = from[column * scales.bytes + i];
            }
        }
    }
}

}  // namespace mo
