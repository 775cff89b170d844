// A token on its way to its ranks, in either protocol. It is read once, and quantised once if at all.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/replicas.h"
#include "exchange/peers.h"
#include "generated.h"
#include "rows/fp8.h"
#include "rows/share.h"
#include "rows/spread.h"

namespace mo {

// A replica that is chosen before anything is counted follows from the token alone.
MO_INLINE u32 slot_by_token(const RankSetup& s, const ReplicaTable& table, u32 index, u32 expert, u32 turn) {
    return table.words ? choose_slot(replicas_of(table, expert), index / s.slots + s.rank, turn) : expert;
}

// In these, `list` has an item for each slot: its `rank` and `record`, and a `row_to` that is null unless it leads.
template <class Item>
MO_INLINE u8* scales_to(const RankSetup& s, const Item& to) {
    return peer_row(s.peers[to.rank].scales, s.inbox.scales, to.record);
}

template <bool WIDE, class Item>
MO_INLINE void send_quantized(const Outgoing& o, const RankSetup& s, u32 token, const Share& share, const Item* list) {
    const float weight = o.weighs ? as_f32(o.weights[token]) : 1.0f;
    for_each_sixteen<WIDE>(row_at(o.rows, token), o.rows.dtype, share, o.columns, [&](const Eight(&x)[2], u32 column) {
        const Quantized result = quantize(afresh(o).format, x, weight, column < o.columns);
        const u32 scale = scale_word_at(afresh(o).format, column);
        if (column >= o.columns) return;
        MO_NO_UNROLL for (u32 slot = 0; slot < s.slots; ++slot) {
            if (!list[slot].row_to) continue;
            store_codes<WIDE>(address_of(list[slot].row_to), column, o.columns, result.codes);
            if (scale != NONE) store(scales_to(afresh(s), list[slot]), scale, result.scale_word);
        }
    });
}

template <class Item>
MO_INLINE void send_token(const Outgoing& o, const RankSetup& s, u32 token, const Share& share, const Item* list) {
    if (o.quantizes && o.is_wide) return send_quantized<true>(afresh(o), afresh(s), token, share, list);
    if (o.quantizes) return send_quantized<false>(afresh(o), afresh(s), token, share, list);
    spread(o.is_wide, row_at(o.rows, token), share.begin, share.end, s.slots,
           [&](u32 slot) { return address_of(list[slot].row_to); });
    if (share.begin != 0 || !o.scale_bytes) return;
    const auto to = [&](u32 slot) { return list[slot].row_to ? address_of(scales_to(s, list[slot])) : 0; };
    if (o.scales_are_words) {
        spread_units<u32>(row_at(o.scales, token), 0, o.scale_bytes, s.slots, to);
    } else {
        spread_units<u8>(row_at(o.scales, token), 0, o.scale_bytes, s.slots, to);
    }
}

}  // namespace mo
