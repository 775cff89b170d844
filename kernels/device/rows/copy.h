// Copying one token to its rows of a layout. It is read once, however many they are.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/threads.h"
#include "generated.h"
#include "rows/share.h"
#include "rows/spread.h"

namespace mo {

// A row that a token goes to.
struct alignas(16) Place {
    u64 address;
    float weight;
    u32 row;
};

struct Places {
    const Place* list;
    u32 count;
};

// Lists `row_of(i)` of `rows`, unless it is NONE, with `weight_of(i)`, for i below `count`.
template <class RowOf, class WeightOf>
MO_INLINE Places list_places(const Rows& rows, u32 count, RowOf row_of, WeightOf weight_of) {
    Place* list = wave_list<Place>(count);
    const auto place_of = [&](u32 i) {
        const float weight = weight_of(i);
        const u32 row = row_of(i);
        return row == NONE ? Place{} : Place{address_of(row_at(rows, row)), weight, row};
    };
    return {list, fill_list(list, count, place_of)};
}

MO_INLINE u8* scale_at(const ScaleRows& scales, u32 row, u32 column) {
    const u64 major = scales.is_transposed ? column : row, minor = scales.is_transposed ? row : column;
    return scales.rows.address + major * scales.rows.stride + minor * scales.bytes;
}

template <bool WIDE>
MO_INLINE void weigh_row(const u8* from, const Places& places, u32 type, const Share& share, u32 columns) {
    for (u32 column = share.begin + wave_lane() * 8; column < share.end; column += LANES * 8) {
        const Eight x = unpack(load_eight<WIDE>(from, column, columns, type), type);
        MO_NO_UNROLL for (u32 copy = 0; copy < places.count; ++copy) {
            const Place place = places.list[copy];
            Eight y;
            MO_UNROLL for (u32 i = 0; i < 8; ++i) y.values[i] = x.values[i] * place.weight;
            store_eight<WIDE>(global_bytes(place.address), column, columns, type, y);
        }
    }
}

// Unless it `weighs`, the rows are plain bytes, and `columns` counts those.
MO_INLINE void copy_to_rows(const u8* from, const Places& places, u32 type, const Share& share, u32 columns, bool wide,
                            bool weighs) {
    if (places.count == 0) return;
    if (!weighs) {
        spread(wide, from, share.begin, share.end, places.count, [&](u32 copy) { return places.list[copy].address; });
    } else if (wide) {
        weigh_row<true>(from, places, type, share, columns);
    } else {
        weigh_row<false>(from, places, type, share, columns);
    }
}

template <class Unit>
MO_INLINE void carry_units(const u8* from, const ScaleRows& scales, const Places& places) {
    const u32 units = scales.bytes / u32(sizeof(Unit));
    MO_NO_UNROLL for (u32 column = wave_lane(); column < scales.columns; column += LANES) {
        MO_NO_UNROLL for (u32 unit = 0; unit < units; ++unit) {
            const Unit value = load<Unit>(from, column * units + unit);
            MO_NO_UNROLL for (u32 copy = 0; copy < places.count; ++copy) {
                store(scale_at(scales, places.list[copy].row, column), unit, value);
            }
        }
    }
}

MO_INLINE void carry_scales(const u8* from, const ScaleRows& scales, const Places& places) {
    if (scales.bytes == 4) {
        carry_units<u32>(from, scales, places);
    } else {
        carry_units<u8>(from, scales, places);
    }
}

}  // namespace mo
