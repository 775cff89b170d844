//! The cases. Each is a function of its group's module.

mod broke;
mod combine;
mod exchange;
mod failure;
pub mod formats;
mod fp8;
mod invariance;
mod large;
mod low_latency;
mod multiply;
mod permute;
mod quantized_rows;
mod record;
mod replicas;
mod route;
mod sort;
mod streams;
mod tiles;
mod timeline;

use crate::Case;

/// The one list of cases: hands the quick groups, and then the large one, to another macro.
#[doc(hidden)]
#[macro_export]
macro_rules! with_cases {
    ($then:path, $($arguments:tt)*) => {
        $then! {
            $($arguments)*
            [
                route {
                    random with_sort published_models expert_counts limits saturation
                    expert_capacity many_tokens last_bits near_ties groups_of_32
                }
                sort {
                    random boundaries many_ids mostly_padding each_output_alone launches linear_scratch row_limit
                }
                permute { random quantized carried_scales widths many_rows repeated_positions }
                fp8 { every_code_and_boundary every_half_value scales }
                combine { random widths many_rows rounding }
                multiply { projection exact_projection experts exact_experts model_shapes bad_segments }
                formats { random exact every_code model_shapes any_batch not_finite refused_on_a_gpu }
                tiles { edges long_rows many_experts any_tile bad_segments }
                quantized_rows { layouts weights }
                invariance { routing projection chain }
                broke {
                    non_finite_logits negative_bias_in_groups vanishing_sigmoid equal_logits
                    every_expert_competes no_tokens strided_logits huge_row_stride one_order
                    one_expert skipped_rows_of_nan
                }
                exchange {
                    random through_a_collective sixty_four_ranks idle_ranks skipped_and_repeated_ids
                    odd_shapes many_tokens one_expert many_steps two_in_flight plan_reused never_combined
                    launches
                }
                low_latency {
                    random sixty_four_ranks idle_ranks skipped_and_repeated_ids odd_shapes many_tokens
                    one_expert many_steps two_in_flight plan_reused never_combined launches one_round
                    one_token_a_rank most_slots counted_once stale_placement no_extra_launch
                    too_many_rounds batch_above_the_limit silent_rank abandoned_step failed_capture
                    other_protocol
                }
                record { random limits under_a_graph no_extra_launch past_four_billion }
                replicas { one_token_a_rank most_slots counted_once stale_placement no_extra_launch }
                streams { fork_and_join branch_of_a_graph }
                timeline { random replayed_steps }
                failure {
                    too_many_rounds batch_above_the_limit silent_rank abandoned_step mismatch
                    wrong_addresses failed_capture
                }
            ]
            large { long_prefill huge_row_stride row_limit }
        }
    };
}

macro_rules! tables {
    ([$($group:ident { $($name:ident)* })*] $large:ident { $($large_name:ident)* }) => {
        const QUICK: &[Case] = &[$($(tables!(@case $group $name),)*)*];
        const LARGE: &[Case] = &[$(tables!(@case $large $large_name),)*];
    };
    (@case $group:ident $name:ident) => {
        Case { name: concat!(stringify!($group), "::", stringify!($name)), check: $group::$name }
    };
}

with_cases!(tables,);

/// Every case that needs little memory.
pub fn cases() -> impl Iterator<Item = Case> {
    QUICK.iter().copied()
}

/// The cases that need 6 GB of the backend's memory.
pub fn large_cases() -> impl Iterator<Item = Case> {
    LARGE.iter().copied()
}
