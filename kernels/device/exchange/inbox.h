// Reading the inbox, in either protocol. `Records` says how many records there may be, which of them were sent, and
// which row of the layout each of a record's slots has.

#pragma once

#include "arch/target.h"
#include "common/access.h"
#include "common/index.h"
#include "common/threads.h"
#include "exchange/peers.h"
#include "generated.h"
#include "rows/copy.h"
#include "rows/share.h"
#include "rows/terms.h"

namespace mo {

// Calls `visit(record, its header, share)` for this wave's part of the records that have arrived.
// Only the device knows how many they are, so it is here that a few rows are cut finely.
template <class Records, class Visit>
MO_INLINE void for_each_record(const InboxArgs& a, Visit visit) {
    const RankSetup& s = a.handshake.setup;
    const u32 records = s.plan.state->live ? lesser(Records::count(a), s.inbox.headers.count) : 0;
    if (records == 0) return;
    const u32 waves = grid_threads() / LANES, passes = divide_up(a.columns, a.pass * LANES);
    const u32 span = divide_up(passes, lesser(greater(waves / records, 1), passes)) * a.pass * LANES;
    const u32 pieces = divide_up(a.columns, span);
    const Share share = wave_share({waves / pieces, pieces, span}, a.columns);
    for (u32 record = share.first_row; record < records; record += share.step) {
        const u32* header = reinterpret_cast<const u32*>(row_at(s.inbox.headers, record));
        if (Records::was_sent(s, record) && header[HEADER_SOURCE] < s.ranks) visit(record, header, share);
    }
}

MO_INLINE u32 rows_of_record(const RankSetup& s) { return s.form.by_token ? 1 : s.slots; }

// One of a record's rows in the layout, or NONE.
template <class Records>
MO_INLINE u32 row_of(const InboxArgs& a, const u32* header, u32 i) {
    const u32 row = Records::row(a.handshake.setup, header, i);
    return row < a.handshake.index.rows ? row : NONE;
}

MO_INLINE u32 weight_of(const RankSetup& s, const u32* header, u32 slot) {
    return header[HEADER_TARGETS + s.slots + slot];
}

// The last bucket that starts at or before a row.
MO_INLINE u32 bucket_at(const RankSetup& s, u32 row) {
    u32 low = 0;
    for (u32 high = own_buckets(s); high - low > 1;) {
        const u32 middle = (low + high) / 2;
        (s.plan.starts[middle] <= row ? low : high) = middle;
    }
    return low;
}

template <class Records>
MO_INLINE void index_record(const InboxArgs& a, const u32* header) {
    const RankSetup& s = a.handshake.setup;
    for (u32 slot = wave_lane(); slot < s.slots; slot += LANES) {
        const u32 row = row_of<Records>(a, header, slot);
        if (row == NONE) continue;
        if (s.form.by_token) {
            a.token_ids[u64(row) * s.slots + slot] = header[HEADER_TARGETS + slot];
            a.token_weights[u64(row) * s.slots + slot] = weight_of(s, header, slot);
        } else {
            write_row(a.handshake.index, row, row, bucket_at(s, row), weight_of(s, header, slot));
        }
    }
}

// All of the index but the live rows, as far as the last round filled it.
MO_INLINE void index_padding(const InboxArgs& a) {
    const RankSetup& s = a.handshake.setup;
    const RowIndex& index = a.handshake.index;
    const u32 own = own_buckets(s), total = s.plan.starts[own], extent = s.plan.state->extent;
    if (total > index.rows) return;  // only a peer that breaks the protocol can cause it
    finish_index(index, own, s.plan.sizes, s.plan.starts, lesser(extent, index.rows), [](u32 bucket) { return bucket; });
    const u64 end = s.form.by_token ? u64(lesser(extent, index.rows)) * s.slots : 0;
    for (u64 i = u64(total) * s.slots + thread_in_grid(); i < end; i += grid_threads()) {
        a.token_ids[i] = NONE;
        a.token_weights[i] = 0;
    }
    if (thread_in_grid() == 0) {
        a.total[0] = total;
        a.total[1] = index.rows;
        s.plan.state->clean_rows = index.rows - total;
    }
}

template <class Records>
MO_INLINE void lay_out(const InboxArgs& a) {
    const RankSetup& s = a.handshake.setup;
    index_padding(afresh(a));
    for_each_record<Records>(a, [&](u32 record, const u32* header, const Share& share) {
        const u32 landed = s.form.lands_in_layout ? header[HEADER_ROW] : NONE;
        if (s.form.lands_in_layout && landed >= s.inbox.rows.count) return;
        const auto list_all_but = [&](u32 skipped) {
            const auto row_at_slot = [&](u32 i) {
                const u32 row = row_of<Records>(afresh(a), header, i);
                return row == skipped ? NONE : row;
            };
            const auto weight_at_slot = [&](u32 i) { return a.weighs_rows ? as_f32(weight_of(s, header, i)) : 1.0f; };
            return list_places(a.rows, rows_of_record(s), row_at_slot, weight_at_slot);
        };
        Places places = list_all_but(a.weighs_rows ? NONE : landed);
        const u8* from = row_at(s.inbox.rows, s.form.lands_in_layout ? landed : record);
        copy_to_rows(from, places, a.rows.dtype, share, a.columns, a.is_wide, a.weighs_rows);
        if (share.begin != 0) return;
        index_record<Records>(afresh(a), header);
        if (!a.scales.columns) return;
        if (s.form.lands_in_layout) places = list_all_but(NONE);
        carry_scales(row_at(s.inbox.scales, record), a.scales, places);
    });
}

// Lists the outputs of a record's rows, and returns how many they are.
template <class Records>
MO_INLINE u32 list_outputs(const InboxArgs& a, const u32* header, Term* terms) {
    const RankSetup& s = a.handshake.setup;
    return fill_list(terms, rows_of_record(s), [&](u32 i) {
        const u32 row = row_of<Records>(a, header, i);
        return row == NONE ? Term{} : term_of(a.rows, row, a.weighs_rows ? as_f32(weight_of(s, header, i)) : 1.0f);
    });
}

template <class Records>
MO_INLINE void send_sum(const InboxArgs& a, const u32* header, const Share& share, u8* to) {
    Term* terms = wave_list<Term>(a.handshake.setup.slots);
    const u32 count = list_outputs<Records>(a, header, terms);
    add_terms(a.is_wide, {terms, count, a.rows.dtype, 0.0f}, share, a.columns, to, a.rows.dtype);
}

}  // namespace mo
