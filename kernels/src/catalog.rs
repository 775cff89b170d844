//! The entry points, and the source text that holds them.

use std::fmt::Write;

use crate::arguments::{
    self, CombineArgs, HandshakeArgs, InboxArgs, MarkArgs, MlpArgs, PermuteArgs, ProjectArgs,
    RanksArgs, RouteArgs, SendArgs, SortArgs,
};
use crate::constants;
use crate::twin::Twin;

/// What a kernel is for, and so what its compiled code must show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Exact arithmetic on logits.
    Routing,
    /// Integer work on ids.
    Sorting,
    /// Rows in 16-byte loads and stores.
    MovingRows,
    /// Rows into peers' memory, likewise, and then a fence at system scope.
    MovingToPeers,
    /// Matrix products.
    Multiplying,
    /// Flags between devices, at system scope.
    Signalling,
    /// The clock, into memory that the host reads meanwhile. It waits for nothing.
    Timing,
}

/// A file of the device source: its name and its text.
type File = (&'static str, &'static str);

macro_rules! files {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../device/", $name)))),*]
    };
}

const TARGET: &[File] = files!["target.h"];
const COMMON: &[File] = files!["threads.h", "math.h", "access.h"];
const SORT: &[File] = files!["index.h", "record.h", "replicas.h", "sort.cu"];
const ROUTE: &[File] =
    files!["index.h", "record.h", "replicas.h", "sort.cu", "select.h", "route.cu"];
const PERMUTE: &[File] = files!["copy.h", "permute.cu"];
const QUANTIZE: &[File] = files!["copy.h", "permute.cu", "quantize.cu"];
const COMBINE: &[File] = files!["terms.h", "combine.cu"];
const MULTIPLY: &[File] = files!["multiply.cu"];
const HANDSHAKE: &[File] =
    files!["index.h", "record.h", "replicas.h", "wiring.h", "shares.h", "handshake.cu"];
const SEND: &[File] = files!["record.h", "replicas.h", "wiring.h", "send.cu"];
const INBOX: &[File] = files!["index.h", "terms.h", "copy.h", "wiring.h", "inbox.cu"];
const TIMELINE: &[File] = files!["timeline.cu"];

/// The dynamic shared memory that every target gives a block without being asked.
pub(crate) const SHARED_LIMIT: usize = 48 << 10;

struct Entry {
    name: &'static str,
    function: &'static str,
    files: &'static [File],
    role: Role,
    max_threads: u32,
    max_shared_bytes: usize,
    argument_type: &'static str,
    argument_bytes: usize,
    find_pointers: fn(usize, &mut Vec<usize>),
}

macro_rules! kernels {
    ($(
        $(#[$doc:meta])*
        $kernel:ident = $name:literal: $function:literal($argument:ident) in $files:ident,
        $role:ident, $threads:literal threads, $shared:expr;
    )*) => {
        /// An entry point of the device source.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Kernel {
            $($(#[$doc])* $kernel,)*
        }

        impl Kernel {
            /// Every kernel, in the order of [`Self::index`].
            pub const ALL: &[Self] = &[$(Self::$kernel),*];
        }

        const ENTRIES: &[Entry] = &[$(Entry {
            name: concat!("moeity_", $name),
            function: $function,
            files: $files,
            role: Role::$role,
            max_threads: $threads,
            max_shared_bytes: $shared,
            argument_type: stringify!($argument),
            argument_bytes: size_of::<$argument>(),
            find_pointers: $argument::find_pointers,
        }),*];
    };
}

kernels! {
    /// Routes among up to 64 experts.
    Route64 = "route_64": "route<2>"(RouteArgs) in ROUTE, Routing, 512 threads, SHARED_LIMIT;
    /// Routes among up to 128 experts.
    Route128 = "route_128": "route<4>"(RouteArgs) in ROUTE, Routing, 512 threads, SHARED_LIMIT;
    /// Routes among up to 256 experts.
    Route256 = "route_256": "route<8>"(RouteArgs) in ROUTE, Routing, 512 threads, SHARED_LIMIT;
    /// Routes among up to 512 experts.
    Route512 = "route_512": "route<16>"(RouteArgs) in ROUTE, Routing, 512 threads, SHARED_LIMIT;
    /// Routes among up to 1,024 experts.
    Route1024 = "route_1024": "route<32>"(RouteArgs) in ROUTE, Routing, 512 threads, SHARED_LIMIT;
    /// Routes among up to 2,048 experts.
    Route2048 = "route_2048": "route<64>"(RouteArgs) in ROUTE, Routing, 256 threads, SHARED_LIMIT;
    /// Counts each block's assignments, for a sort of several blocks.
    Count = "count": "count"(SortArgs) in SORT, Sorting, 512 threads, 12 << 10;
    /// Places assignments in a layout.
    Sort = "sort": "sort"(SortArgs) in SORT, Sorting, 512 threads, SHARED_LIMIT;
    /// Copies tokens to their rows.
    Permute = "permute": "permute"(PermuteArgs) in PERMUTE, MovingRows, 256 threads, 12 << 10;
    /// Copies tokens to their rows as FP8.
    Quantize = "quantize": "permute_to_fp8"(PermuteArgs) in QUANTIZE, MovingRows, 256 threads, 12 << 10;
    /// Sums each token's rows.
    Combine = "combine": "combine"(CombineArgs) in COMBINE, MovingRows, 256 threads, 12 << 10;
    /// The gate's linear layer.
    Project = "project": "project"(ProjectArgs) in MULTIPLY, Multiplying, 256 threads, 0;
    /// The first half of the gated MLP.
    GateAndUp = "gate_and_up": "gate_and_up"(MlpArgs) in MULTIPLY, Multiplying, 256 threads, 0;
    /// The second half of the gated MLP.
    Down = "down": "down"(MlpArgs) in MULTIPLY, Multiplying, 256 threads, 0;
    /// Finds each token's ranks, for rows by token.
    FindRanks = "find_ranks": "find_ranks"(RanksArgs) in SEND, Sorting, 256 threads, 0;
    /// Signals and waits for the other ranks, and plans rounds.
    Handshake = "handshake": "handshake"(HandshakeArgs) in HANDSHAKE, Signalling, 256 threads, 33 << 10;
    /// Writes tokens to their ranks.
    Send = "send": "send"(SendArgs) in SEND, MovingToPeers, 256 threads, 25 << 10;
    /// Copies the inbox into the layout.
    Receive = "receive": "receive"(InboxArgs) in INBOX, MovingRows, 256 threads, 12 << 10;
    /// Writes the experts' outputs to their tokens' ranks.
    SendBack = "send_back": "send_back"(InboxArgs) in INBOX, MovingToPeers, 256 threads, 12 << 10;
    /// Writes the clock into the profiler's ring.
    Mark = "mark": "mark"(MarkArgs) in TIMELINE, Timing, 64 threads, 0;
}

impl Kernel {
    /// Its place in [`Self::ALL`].
    pub const fn index(self) -> usize {
        self as usize
    }

    /// The symbol in a compiled image.
    pub const fn name(self) -> &'static str {
        self.entry().name
    }

    /// What it is for.
    pub const fn role(self) -> Role {
        self.entry().role
    }

    /// The most threads that a block has.
    pub const fn max_threads(self) -> u32 {
        self.entry().max_threads
    }

    /// The most dynamic shared memory that a launch asks for.
    pub const fn max_shared_bytes(self) -> u32 {
        self.entry().max_shared_bytes as u32
    }

    /// The C++ struct, in namespace `mo`, that is its one argument.
    pub const fn argument_type(self) -> &'static str {
        self.entry().argument_type
    }

    /// The size of that struct.
    pub const fn argument_bytes(self) -> usize {
        self.entry().argument_bytes
    }

    /// Where that struct holds device pointers. One is null if it would point at nothing.
    pub fn pointer_offsets(self) -> Vec<usize> {
        let mut found = Vec::new();
        (self.entry().find_pointers)(0, &mut found);
        found
    }

    const fn entry(self) -> &'static Entry {
        &ENTRIES[self.index()]
    }
}

/// One C++17 translation unit with these entry points. It includes nothing.
pub fn source(kernels: &[Kernel]) -> String {
    let generated = constants::declarations() + &arguments::declarations();
    let generated = format!("namespace mo {{\n{generated}}}\n");
    let mut files: Vec<(&str, &str)> = [TARGET, &[("generated.h", &generated)], COMMON].concat();
    for file in kernels.iter().flat_map(|kernel| kernel.entry().files) {
        if !files.iter().any(|(name, _)| *name == file.0) {
            files.push(*file);
        }
    }

    let mut text = String::new();
    for (name, body) in files {
        let _ = writeln!(text, "#line 1 \"{name}\"\n{body}");
    }
    text += "#line 1 \"entries.cu\"\n";
    for Entry { name, function, max_threads, argument_type, .. } in
        kernels.iter().map(|k| k.entry())
    {
        let _ = writeln!(
            text,
            "MO_KERNEL({max_threads}) void {name}(const mo::{argument_type} args) \
             {{ mo::{function}(mo::argument(args)); }}"
        );
    }
    text
}
