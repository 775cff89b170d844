// From a tile's sums to its outputs: bias, activation and rounding.

#pragma once

#include "arch/matrix.h"
#include "arch/target.h"
#include "gemm/activation.h"
#include "gemm/operands.h"
#include "gemm/tile.h"
#include "gemm/work.h"
#include "generated.h"

namespace mo {

MO_INLINE void store_pair(const ProductArgs& a, u32 row, u32 column, const float (&x)[2]) {
    u8* to = row_at(a.output, row);
    const u32 type = a.output.dtype;
    const bool has_both = column + 1 < a.outputs;
    if (has_both && type != F32 && address_of(to) % 4 == 0) {
        return store(to, column / 2, type == F16 ? pack_pair<true>(x[0], x[1]) : pack_pair<false>(x[0], x[1]));
    }
    store_float(to, column, type, x[0]);
    if (has_both) store_float(to, column + 1, type, x[1]);
}

// A band at a time passes through shared memory, where a gate's sum meets the up sum of another wave. A thread then has
// two neighbouring outputs of every few tokens. It begins with a barrier.
template <class T>
MO_INLINE void write_outputs(const ProductArgs& a, const Work& work, const typename T::Sums& sums) {
    // The padding spreads a fragment's tokens over the banks.
    constexpr u32 PITCH = T::WEIGHTS + 4;
    static_assert(T::BAND * PITCH * 4 <= T::STAGES * T::STAGE_BYTES, "a band fits where the operands were");
    float* band_sums = reinterpret_cast<float*>(shared_memory());

    // Opaque, so that none of this is worked out before the main loop.
    const u32 thread = opaque(thread_index()), lane = thread % LANES;
    const bool is_paired = a.pairing != UNPAIRED;
    const u32 pair = is_paired ? thread % (T::WEIGHTS / 4) : thread % (T::WEIGHTS / 2);
    const u32 first_token = is_paired ? thread / (T::WEIGHTS / 4) : thread / (T::WEIGHTS / 2);
    const u32 tokens_at_once = T::THREADS / (T::WEIGHTS / 2) * (is_paired ? 2 : 1);
    const u32 column = work.weight_tile * (is_paired ? T::WEIGHTS / 2 : T::WEIGHTS) + 2 * pair;
    const u32 to_up = a.pairing == HALVES ? T::WEIGHTS / 2 : a.pairing == ALTERNATE;
    u32 rows[2];
    float biases[2][2] = {};
    MO_UNROLL for (u32 i = 0; i < 2; ++i) {
        rows[i] = (2 * pair + i) * (a.pairing == ALTERNATE ? 2 : 1);
        if (!a.has_bias) continue;
        MO_UNROLL for (u32 up = 0; up < 2; ++up) {
            biases[i][up] = load_bias(a, work.expert, weight_row<T::WEIGHTS>(a, work.weight_tile, rows[i] + up * to_up));
        }
    }

    MO_NO_UNROLL for (u32 first = 0; first < work.rows; first += T::BAND) {
        sync_block();
        MO_UNROLL for (u32 band = 0; band < T::BANDS; ++band) {
            if (band * T::BAND != first || !T::wave_multiplies(work.rows)) continue;
            MO_UNROLL for (u32 i = 0; i < T::WEIGHT_FRAGMENTS * Fragments::SUMS; ++i) {
                const u32 fragment = i / Fragments::SUMS, sum = i % Fragments::SUMS;
                const u32 token = T::wave_token() + Fragments::sum_token(lane, sum);
                const u32 weight = T::wave_weight() + 16 * fragment + Fragments::sum_weight(lane, sum);
                band_sums[token * PITCH + weight] = sums[band][fragment][sum];
            }
        }
        sync_block();
        if (column >= a.outputs) continue;
        MO_NO_UNROLL for (u32 token = first_token; token < lesser(work.rows - first, T::BAND); token += tokens_at_once) {
            const float* of_token = band_sums + token * PITCH;
            float x[2];
            MO_UNROLL for (u32 i = 0; i < 2; ++i) x[i] = of_token[rows[i]] + biases[i][0];
            if (a.activation.kind != LINEAR) {
                MO_UNROLL for (u32 i = 0; i < 2; ++i) x[i] = activate(a, x[i], of_token[rows[i] + to_up] + biases[i][1]);
            }
            store_pair(a, work.first_row + first + token, column, x);
        }
    }
}

}  // namespace mo
