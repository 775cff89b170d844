// Receiving at low latency: all rows are in the inbox, and each round lays out the next of them and answers them.

#pragma once

#include "arch/target.h"
#include "common/record.h"
#include "common/threads.h"
#include "exchange/gate.h"
#include "exchange/handshake.cu"
#include "exchange/inbox.h"
#include "exchange/peers.h"
#include "generated.h"
#include "rows/share.h"
#include "rows/spread.h"
#include "rows/terms.h"

namespace mo {

// Records whose senders have only numbered their rows.
struct NumberedRecords {
    MO_INLINE static u32 tokens_of(const RankSetup& s, u32 source) {
        return s.signals.all_counts[counts_of(s, s.plan.state->steps, source) + s.buckets.count_words - 1];
    }

    MO_INLINE static u32 count(const InboxArgs& a) {
        const RankSetup& s = a.handshake.setup;
        u32 most = 0;
        for (u32 source = team_lane(); source < s.ranks; source += TEAM) most = greater(most, tokens_of(s, source));
        return team_max(most) * s.ranks;
    }

    // The others hold an older step's.
    MO_INLINE static bool was_sent(const RankSetup& s, u32 record) {
        return record / s.ranks < tokens_of(s, record % s.ranks);
    }

    MO_INLINE static u32 row(const RankSetup& s, const u32* header, u32 slot) {
        const u32 own = own_buckets(s), local = s.form.by_token ? 0 : header[HEADER_TARGETS + slot];
        if (local >= own) return NONE;
        const u32 number = header[s.form.by_token ? HEADER_ROW : HEADER_TARGETS + 2 * s.slots + slot];
        const u32 shift = s.plan.buckets[first_of(s.buckets.owners, s.rank) + local].row_shift;
        const u32 row = s.plan.earlier[header[HEADER_SOURCE] * own + local] + number + shift;
        return row - s.plan.starts[local] < s.plan.sizes[local] ? row : NONE;
    }
};

// Where one of our assignments is added up: on which rank, and in which round.
struct alignas(16) Trip {
    u64 place;
    bool leads;
};
constexpr u64 NOWHERE = ~u64(0);

MO_INLINE u64 place_of(const RankSetup& s, u32 index) {
    const u32 slot = s.sent.slots[index];
    if (slot == NONE) return NOWHERE;
    const u64 rank = u64(owner_of(s.experts, slot)) << 32;
    if (s.form.by_token) return rank;
    const BucketPlan plan = s.plan.buckets[slot];
    return rank | (plan.start + s.sent.positions[index] + plan.number_shift) / s.limits.round_rows;
}

// Not a generic lambda, which NVRTC takes for a host function.
template <class Work>
MO_INLINE void for_each_slot(const RankSetup& s, Work work) {
    sync_wave();
    MO_NO_UNROLL for (u32 slot = wave_lane(); slot < s.slots; slot += LANES) work(slot);
}

// A partial sum comes back in the return row of its first term. The sums take the token's routed slots in turn,
// which adds them by rank and round.
MO_INLINE void list_partial_sums(const RankSetup& s, u32 token, Trip* trips) {
    for_each_slot(s, [&](u32 slot) { trips[slot].place = place_of(s, token * s.slots + slot); });
    for_each_slot(s, [&](u32 slot) {
        u32 first = 0;
        while (trips[first].place != trips[slot].place) first += 1;
        trips[slot].leads = first == slot && trips[slot].place != NOWHERE;
    });
    for_each_slot(s, [&](u32 slot) {
        if (!trips[slot].leads) return;
        u32 before = 0, taker = 0;
        MO_NO_UNROLL for (u32 i = 0; i < s.slots; ++i) before += trips[i].leads && trips[i].place < trips[slot].place;
        while (trips[taker].place == NOWHERE || before-- > 0) taker += 1;
        s.sent.returned[token * s.slots + taker] = token * s.slots + slot;
    });
}

// Does for our own tokens what had to wait for the step's plan.
MO_INLINE void settle_own_tokens(const CollectArgs& a) {
    const HandshakeArgs& step = a.inbox.handshake;
    const RankSetup& s = step.setup;
    if (records_ids(step.record)) {
        MO_NO_UNROLL for (u32 index = thread_in_grid(); index < step.tokens * s.slots; index += grid_threads()) {
            record_id(step.record, a.assignments, index, s.sent.slots[index]);
        }
    }
    if (!s.form.reduces) return;
    MO_NO_UNROLL for (u32 token = thread_in_grid() / LANES; token < step.tokens; token += grid_threads() / LANES) {
        list_partial_sums(afresh(s), token, wave_list<Trip>(s.slots));
    }
    sync_block();  // the next lists are shorter by token, so a wave's lies in another's trips
}

MO_INLINE void collect(const CollectArgs& a) {
    meet_first<Plans::A_STEP>(a.inbox.handshake);
    if (a.inbox.round == 0 && a.inbox.handshake.setup.plan.state->rounds) settle_own_tokens(afresh(a));
    lay_out<NumberedRecords>(afresh(a).inbox);
}

// A record's first slot that has a row in this round, or a number past the last.
MO_INLINE u32 first_slot_here(const InboxArgs& a, const u32* header) {
    const u32 slots = a.handshake.setup.slots;
    u32 from_end = 0;
    MO_NO_UNROLL for (u32 slot = team_lane(); slot < slots; slot += TEAM) {
        const bool is_here = header[HEADER_TARGETS + slot] != NONE && row_of<NumberedRecords>(a, header, slot) != NONE;
        from_end = greater(from_end, is_here ? slots - slot : 0);
    }
    return slots - team_max(from_end);
}

// An output that goes home as it is.
struct alignas(16) Return {
    u64 address, to;
};

MO_INLINE void answer(const InboxArgs& a) {
    const RankSetup& s = a.handshake.setup;
    for_each_record<NumberedRecords>(a, [&](u32, const u32* header, const Share& share) {
        const Peer& peer = s.peers[header[HEADER_SOURCE]];
        if (u64(header[HEADER_HOME]) + s.slots > peer.return_rows) return;
        const auto home_of = [&](u32 slot) { return peer_row(peer.returns, s.inbox.returns, header[HEADER_HOME] + slot); };
        const u32 first = s.form.reduces ? first_slot_here(afresh(a), header) : 0;
        if (first == s.slots) return;
        if (a.sums) return send_sum<NumberedRecords>(afresh(a), header, share, home_of(first));
        Return* list = wave_list<Return>(s.slots);
        const u32 count = fill_list(list, rows_of_record(s), [&](u32 i) {
            const u32 row = row_of<NumberedRecords>(afresh(a), header, i);
            return row == NONE ? Return{} : Return{address_of(row_at(a.rows, row)), address_of(home_of(first + i))};
        });
        MO_NO_UNROLL for (u32 i = 0; i < count; ++i) {
            const Return each = list[i];
            spread(a.is_wide, global_bytes(each.address), share.begin, share.end, 1, [&](u32) { return each.to; });
        }
    });
    if (a.round + 1 == s.plan.state->rounds) return last_block_signals(afresh(s), [] {});
    if (a.round < s.plan.state->rounds) fence_block();
}

}  // namespace mo
