// The end of a step in either protocol: waiting for the outputs, and summing them.

#pragma once

#include "arch/target.h"
#include "exchange/handshake.cu"
#include "generated.h"
#include "rows/combine.cu"

namespace mo {

MO_INLINE void combine_returns(const ReturnsArgs& a) {
    meet_first<Plans::NOTHING>(a.handshake);
    combine(afresh(a).combine);
}

}  // namespace mo
