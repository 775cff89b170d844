// Probes of the matrix instructions. They follow probes.h, and the kernels' arch/fragments.h.

namespace mo {

// The data is 16 x 32 weights and as many tokens, then for each wave 16 x 16 sums, by token.
template <bool IS_F16>
inline void tile_product(const Probe& p) {
    Chunk* tile = reinterpret_cast<Chunk*>(shared_memory());
    tile[thread_index()] = load_streaming(reinterpret_cast<const Chunk*>(p.data) + thread_index());
    sync_block();
    const u32 lane = thread_index() % LANES;
    const auto operand = [&](u32 row, u32 chunk) {
        return load_operand(reinterpret_cast<const u8*>(tile + row * 4 + chunk) + p.n);
    };
    u32* out = p.data + 512 + thread_index() / LANES * 256;
    const auto place = [&](u32 i) { return Fragments::sum_token(lane, i) * 16 + Fragments::sum_weight(lane, i); };
    float sums[Fragments::SUMS];
    for (u32 i = 0; i < Fragments::SUMS; ++i) sums[i] = as_f32(out[place(i)]);
    for (u32 first = 0; first < 4; first += Fragments::DEPTH / 8) {
        Chunk weights[Fragments::LOADS], tokens[Fragments::LOADS];
        for (u32 i = 0; i < Fragments::LOADS; ++i) {
            weights[i] = operand(Fragments::weight_row(lane), first + Fragments::weight_chunk(lane, i));
            tokens[i] = operand(16 + Fragments::token_row(lane), first + Fragments::token_chunk(lane, i));
        }
        multiply_add<IS_F16>(sums, weights, tokens);
    }
    for (u32 i = 0; i < Fragments::SUMS; ++i) out[place(i)] = as_u32(sums[i]);
}
PROBE(product_bf16) { tile_product<false>(p); }
PROBE(product_f16) { tile_product<true>(p); }

// Thread n holds other weights than the rest.
PROBE(uneven_product) {
    float sums[Fragments::SUMS] = {};
    Chunk weights[Fragments::LOADS] = {}, tokens[Fragments::LOADS] = {};
    weights[0].words[0] = thread_index() == p.n ? 0x3f80 : 0;
    multiply_add<false>(sums, weights, tokens);
    p.data[thread_index()] = as_u32(sums[0]);
}

PROBE(partial_product) {
    float sums[Fragments::SUMS] = {};
    const Chunk zeros[Fragments::LOADS] = {};
    if (thread_index() != p.n) multiply_add<false>(sums, zeros, zeros);
}

// Thread 0 copies four chunks over ones: two in a group each, the second of no bytes; then an empty group; then one
// in a group, and one in none. It waits for all but n groups, and writes back what it sees.
PROBE(copies) {
    if (thread_index() != 0) return;
    u8 *shared = reinterpret_cast<u8*>(shared_memory()), *data = reinterpret_cast<u8*>(p.data);
    for (u32 i = 0; i < 16; ++i) shared_memory()[i] = 1;
    for (u32 i = 0; i < 4; ++i) {
        copy_async(shared + 16 * i, data + 16 * i, i == 1 ? 0 : 16);
        if (i < 3) end_copy_group();
        if (i == 1) end_copy_group();
    }
    if (p.n == 0) await_copies<0>();
    if (p.n == 2) await_copies<2>();
    if (p.n == 3) await_copies<3>();
    for (u32 i = 0; i < 16; ++i) p.data[i] = shared_memory()[i];
}

// Each thread reads its neighbour's copy, after a barrier that follows the wait, or precedes it if n is 1.
PROBE(neighbours_copy) {
    u8* shared = reinterpret_cast<u8*>(shared_memory());
    copy_async(shared + 16 * thread_index(), reinterpret_cast<u8*>(p.data + 4 * thread_index()), 16);
    end_copy_group();
    if (p.n == 1) sync_block();
    await_copies<0>();
    if (p.n == 0) sync_block();
    p.data[512 + thread_index()] = load_operand(shared + 16 * (thread_index() ^ 64)).words[0];
}

PROBE(packing) {
    if (thread_index() != 0) return;
    const float low = as_f32(p.data[0]), high = as_f32(p.data[1]);
    p.data[2] = pack_pair<false>(low, high);
    p.data[3] = pack_pair<true>(low, high);
    p.data[4] = pick_bytes(0x33221100, 0x77665544, u32(p.n));
}

}  // namespace mo

extern "C" void (*MO_SIM_JOIN(moeity_sim_matrix_probe, MO_SIM_CORES)(const char* name))(mo::sim::Thread*) {
    FIND(product_bf16);
    FIND(product_f16);
    FIND(uneven_product);
    FIND(partial_product);
    FIND(copies);
    FIND(neighbours_copy);
    FIND(packing);
    return nullptr;
}
