//! The exchange's cases again. A context that is named for this group chooses the other protocol.

pub use super::exchange::{
    idle_ranks, launches, many_steps, many_tokens, never_combined, odd_shapes, one_expert,
    one_round, plan_reused, random, sixty_four_ranks, skipped_and_repeated_ids, two_in_flight,
};
pub use super::failure::{
    abandoned_step, batch_above_the_limit, failed_capture, other_protocol, silent_rank,
    too_many_rounds,
};
pub use super::replicas::{
    counted_once, most_slots, no_extra_launch, one_token_a_rank, stale_placement,
};
