// How the blocks of one launch take turns, so that a launch can wait for peers, move rows and signal.
// No block waits for one that has not started, so none need be resident together.

#pragma once

#include "arch/target.h"
#include "common/threads.h"
#include "exchange/peers.h"
#include "generated.h"

namespace mo {

// A ticket is the gate's launches so far times this, plus the blocks of this launch that came before.
constexpr u32 TICKETS = 1 << 16;

// The block that starts first runs `lead`. All then see what it wrote and what it acquired.
template <class Lead>
MO_INLINE void first_block_leads(Gate* gate, Lead lead) {
    u32* shared = shared_memory();
    if (thread_index() == 0) {
        const u32 ticket = *shared = atomic_add_global(&gate->entered, 1);
        if (ticket % TICKETS == grid_blocks() - 1) atomic_add_global(&gate->entered, TICKETS - grid_blocks());
        while (ticket % TICKETS != 0 && load_acquire(&gate->opened) != ticket / TICKETS + 1) pause();
    }
    sync_block();
    const u32 ticket = uniform(*shared);
    sync_block();
    if (ticket % TICKETS != 0) return;
    lead();
    await_stores();
    sync_block();
    if (thread_index() == 0) store_release(&gate->opened, ticket / TICKETS + 1);
}

// Makes the block's stores visible to peers, for a signal that a later launch gives.
MO_INLINE void fence_block() {
    await_stores();
    sync_block();
    if (thread_index() == 0) fence_system();
}

// Each block fences its stores once. In the block that ends last, one thread runs `finish`, and a wave then tells the
// peers that all rows are out.
template <class Finish>
MO_INLINE void last_block_signals(const RankSetup& s, Finish finish) {
    await_stores();
    sync_block();
    if (wave_in_block() != 0) return;
    const bool is_last = thread_index() == 0 && arrive(&s.plan.gate->finished) == grid_blocks() - 1;
    if (wave_ballot(is_last) == 0) return;
    if (is_last) {
        fence_system();
        s.plan.gate->finished = 0;
        s.plan.state->epoch += 1;
        finish();
    }
    sync_wave();
    signal(s, s.plan.state->epoch, LANES);
}

}  // namespace mo
