// Receiving a round whose senders knew each row's place, and sending its outputs home.

#pragma once

#include "arch/target.h"
#include "exchange/gate.h"
#include "exchange/handshake.cu"
#include "exchange/inbox.h"
#include "exchange/peers.h"
#include "generated.h"
#include "rows/share.h"
#include "rows/spread.h"
#include "rows/terms.h"

namespace mo {

struct PlacedRecords {
    MO_INLINE static u32 count(const InboxArgs& a) {
        return a.records != NONE ? a.records : a.handshake.setup.plan.state->live;
    }

    MO_INLINE static bool was_sent(const RankSetup&, u32) { return true; }

    MO_INLINE static u32 row(const RankSetup& s, const u32* header, u32 slot) {
        return header[s.form.by_token ? HEADER_ROW : HEADER_TARGETS + slot];
    }
};

MO_INLINE void receive(const InboxArgs& a) {
    meet_first<Plans::A_ROUND>(a.handshake);
    lay_out<PlacedRecords>(afresh(a));
}

MO_INLINE void send_back(const InboxArgs& a) {
    const RankSetup& s = a.handshake.setup;
    for_each_record<PlacedRecords>(a, [&](u32, const u32* header, const Share& share) {
        const Peer& peer = s.peers[header[HEADER_SOURCE]];
        const u32 home = header[HEADER_HOME] - peer.first_return;
        if (home >= peer.return_rows) return;
        u8* to = peer_row(peer.returns, s.inbox.returns, home);
        if (a.sums) return send_sum<PlacedRecords>(afresh(a), header, share, to);
        Term* terms = wave_list<Term>(s.slots);
        const u32 count = lesser(list_outputs<PlacedRecords>(a, header, terms), peer.return_rows - home);
        MO_NO_UNROLL for (u32 i = 0; i < count; ++i, to += s.inbox.returns.stride) {
            spread(a.is_wide, global_bytes(terms[i].address), share.begin, share.end, 1,
                   [&](u32) { return address_of(to); });
        }
    });
    if (has_flags(s) && a.round < s.plan.state->rounds) last_block_signals(afresh(s), [] {});
}

}  // namespace mo
