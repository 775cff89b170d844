//! The table of all entry points.

use super::{Description, Role, Variant};
use crate::arguments::{
    CollectArgs, CombineArgs, HandshakeArgs, InboxArgs, MarkArgs, PermuteArgs, PostArgs,
    ProductArgs, RanksArgs, ReturnsArgs, RouteArgs, SendArgs, SortArgs,
};
use crate::twin::Twin;
use crate::{Target, Vendor};

fn everywhere(_: Target) -> bool {
    true
}

/// Whether a block can have 96 KiB of shared memory.
fn large_shared_memory(target: Target) -> bool {
    match target.vendor() {
        Vendor::Nvidia => target.version().0 >= 8,
        Vendor::Amd => target.version() == (9, 0x50),
    }
}

/// Whether it has matrix instructions for both bf16 and f16 that `arch/matrix.h` knows.
fn matrix_cores(target: Target) -> bool {
    match target.vendor() {
        Vendor::Nvidia => target.version().0 >= 8,
        Vendor::Amd => matches!(target.version(), (9, 0x0a | 0x40..) | (11, _) | (12, ..0x50)),
    }
}

macro_rules! families {
    ($(
        $(#[$doc:meta])*
        $family:ident($argument:ident) in $file:literal, $role:ident {
            $($name:literal = $function:literal, $threads:literal threads, $kib:literal KiB, $targets:ident;)+
        }
    )*) => {
        /// Entry points that do one job with one argument. They give the same results.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Family {
            $($(#[$doc])* $family,)*
        }

        /// In the order of [`Family`].
        pub(super) const FAMILIES: &[Description] = &[$(Description {
            family: Family::$family,
            file: $file,
            role: Role::$role,
            argument_type: stringify!($argument),
            argument_bytes: size_of::<$argument>(),
            find_pointers: $argument::find_pointers,
            variants: &[$(Variant {
                name: concat!("moeity_", $name),
                function: $function,
                max_threads: $threads,
                max_shared_bytes: $kib << 10,
                targets: $targets,
            }),+],
        }),*];
    };
}

families! {
    /// Routes. Each variant takes twice the experts of the one before.
    Route(RouteArgs) in "routing/route.cu", Routing {
        "route_64" = "route<2>", 512 threads, 48 KiB, everywhere;
        "route_128" = "route<4>", 512 threads, 48 KiB, everywhere;
        "route_256" = "route<8>", 512 threads, 48 KiB, everywhere;
        "route_512" = "route<16>", 512 threads, 48 KiB, everywhere;
        "route_1024" = "route<32>", 512 threads, 48 KiB, everywhere;
        "route_2048" = "route<64>", 256 threads, 48 KiB, everywhere;
    }
    /// Counts each block's assignments, for a sort of several blocks.
    Count(SortArgs) in "routing/sort.cu", Sorting {
        "count" = "count", 512 threads, 12 KiB, everywhere;
    }
    /// Places assignments in a layout. With more shared memory, more waves share many experts' rows.
    Sort(SortArgs) in "routing/sort.cu", Sorting {
        "sort" = "sort", 512 threads, 48 KiB, everywhere;
        "sort_large" = "sort", 512 threads, 96 KiB, large_shared_memory;
    }
    /// Copies tokens to their rows.
    Permute(PermuteArgs) in "rows/permute.cu", MovingRows {
        "permute" = "permute", 256 threads, 12 KiB, everywhere;
    }
    /// Copies tokens to their rows as FP8.
    Quantize(PermuteArgs) in "rows/quantize.cu", MovingRows {
        "quantize" = "permute_to_fp8", 256 threads, 12 KiB, everywhere;
    }
    /// Sums each token's rows.
    Combine(CombineArgs) in "rows/combine.cu", MovingRows {
        "combine" = "combine", 256 threads, 12 KiB, everywhere;
    }
    /// A matrix product in f32.
    Multiply(ProductArgs) in "gemm/scalar.cu", Multiplying {
        "multiply_f32" = "multiply_scalars", 256 threads, 0 KiB, everywhere;
    }
    /// A product on matrix cores, of weights that are rows of bf16 or f16. Each variant's tiles take more tokens.
    Gemm(ProductArgs) in "gemm/tiled.cu", Tiled {
        "gemm_16" = "multiply_floats<32, 16>", 256 threads, 72 KiB, matrix_cores;
        "gemm_64" = "multiply_floats<64, 64>", 256 threads, 96 KiB, matrix_cores;
        "gemm_128" = "multiply_floats<128, 128>", 256 threads, 96 KiB, matrix_cores;
    }
    /// The same for weights in any format.
    DecodingGemm(ProductArgs) in "gemm/tiled.cu", Tiled {
        "decoding_gemm_16" = "multiply_decoded<32, 16>", 256 threads, 48 KiB, matrix_cores;
        "decoding_gemm_64" = "multiply_decoded<64, 64>", 256 threads, 64 KiB, matrix_cores;
        "decoding_gemm_128" = "multiply_decoded<128, 128>", 256 threads, 64 KiB, matrix_cores;
    }
    /// Finds each token's ranks, for rows by token.
    FindRanks(RanksArgs) in "exchange/send.cu", Sorting {
        "find_ranks" = "find_ranks", 256 threads, 1 KiB, everywhere;
    }
    /// Signals and waits for the other ranks, and plans rounds.
    Handshake(HandshakeArgs) in "exchange/handshake.cu", Signalling {
        "handshake" = "handshake", 256 threads, 33 KiB, everywhere;
    }
    /// Writes a round's tokens to their ranks.
    Send(SendArgs) in "exchange/send.cu", MovingToPeers {
        "send" = "send", 256 threads, 33 KiB, everywhere;
    }
    /// Completes the layout from the inbox.
    Receive(InboxArgs) in "exchange/receive.cu", MovingFromPeers {
        "receive" = "receive", 256 threads, 33 KiB, everywhere;
    }
    /// Writes the experts' outputs to their tokens' ranks.
    SendBack(InboxArgs) in "exchange/receive.cu", MovingToPeers {
        "send_back" = "send_back", 256 threads, 12 KiB, everywhere;
    }
    /// Writes all tokens to their ranks, with their counts.
    Post(PostArgs) in "exchange/post.cu", MovingToPeers {
        "post" = "post", 256 threads, 33 KiB, everywhere;
    }
    /// Copies a round of posted tokens into the layout.
    Collect(CollectArgs) in "exchange/collect.cu", MovingFromPeers {
        "collect" = "collect", 256 threads, 33 KiB, everywhere;
    }
    /// Writes their outputs to their ranks.
    Answer(InboxArgs) in "exchange/collect.cu", MovingToPeers {
        "answer" = "answer", 256 threads, 12 KiB, everywhere;
    }
    /// Sums each token's rows, once they have come back.
    CombineReturns(ReturnsArgs) in "exchange/returns.cu", MovingFromPeers {
        "combine_returns" = "combine_returns", 256 threads, 12 KiB, everywhere;
    }
    /// Writes the clock into the profiler's ring.
    Mark(MarkArgs) in "timeline/mark.cu", Timing {
        "mark" = "mark", 64 threads, 0 KiB, everywhere;
    }
}
