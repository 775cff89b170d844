use moeity_core::ops::{RawStream, RouteCall, Routing, SortCall, Sorting};
use moeity_core::{Result, Score};

use super::{Grid, Launcher};
use crate::arguments::RouteArgs;
use crate::constants::{NONE, TEAM, score_code};
use crate::{Family, Kernel};

/// Up to here one block routes and sorts.
const FUSED_TOKENS: usize = 16;
/// Small blocks spread a middling batch over all multiprocessors.
const BLOCK_TOKENS: usize = 4;

pub(super) fn kernel_for(experts: usize) -> Kernel {
    Family::Route.variant(experts.div_ceil(2 * TEAM).next_power_of_two().ilog2() as usize)
}

impl Launcher {
    /// # Safety
    ///
    /// As for [`Routing::route_and_sort`].
    unsafe fn launch_route(
        &self,
        stream: RawStream,
        call: &RouteCall,
        sort: Option<&SortCall>,
    ) -> Result<()> {
        let (tokens, experts) = (call.logits.rows, call.logits.cols);
        let kernel = kernel_for(experts);
        let max_threads = kernel.max_threads() as usize;
        let mut argument = route_argument(call);
        let has_capacity = argument.expert_capacity != NONE;
        let counter_bytes = if has_capacity { 4 * experts } else { 0 };

        let grid = if let Some(sort) = sort {
            let grid;
            (argument.sort, grid) = self.plan_sort(sort, 1, kernel);
            (argument.sorts, argument.block_run) = (true, tokens as u32);
            // A capacity drops ids once they are written, which only the first block does.
            let blocks = if has_capacity { 1 } else { grid.blocks };
            Grid { blocks, shared_bytes: grid.shared_bytes.max(counter_bytes), ..grid }
        } else {
            // A grid has at most 2³² threads on AMD, so the blocks of a huge batch take more.
            let run = BLOCK_TOKENS.max(tokens >> 20);
            let run = if has_capacity { run.next_multiple_of(call.sequence_length) } else { run };
            argument.block_run = run as u32;
            let threads = (run.next_multiple_of(2) * TEAM).min(max_threads);
            Grid { blocks: tokens.div_ceil(run), threads, shared_bytes: counter_bytes }
        };
        // SAFETY: the kernel stays within the calls' matrices, for which the caller vouches.
        unsafe { self.launch(stream, kernel, grid, &argument) }
    }
}

impl Routing for Launcher {
    unsafe fn route(&self, stream: RawStream, call: &RouteCall) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_route(stream, call, None) }
    }

    unsafe fn route_and_sort(
        &self,
        stream: RawStream,
        route: &RouteCall,
        sort: &SortCall,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if route.logits.rows <= FUSED_TOKENS {
                return self.launch_route(stream, route, Some(sort));
            }
            self.route(stream, route)?;
            self.sort(stream, sort)
        }
    }
}

fn route_argument(call: &RouteCall) -> RouteArgs {
    let (router, experts) = (call.router, call.logits.cols);
    let renormalize = router.renormalize.unwrap_or_default();
    let groups = router.groups.map_or(1, |groups| groups.count);
    RouteArgs {
        logits: call.logits.into(),
        bias: call.bias.into(),
        expert_scales: call.expert_scales.into(),
        given_table: call.given.map(|given| given.table).into(),
        given_rows: call.given.and_then(|given| given.rows).into(),
        token_count: call.token_count.into(),
        mask: call.mask.into(),
        ids: call.ids.into(),
        weights: call.weights.into(),
        status: call.status.into(),
        experts: experts as u32,
        top_k: call.top_k as u32,
        slots: call.ids.cols as u32,
        score: score_code(router.score),
        groups: groups as u32,
        group_size: (experts / groups) as u32,
        groups_kept: router.groups.map_or(1, |groups| groups.keep) as u32,
        given_table_rows: call.given.map_or(0, |given| given.table.rows) as u32,
        expert_capacity: router.expert_capacity.map_or(NONE, |n| n.try_into().unwrap_or(NONE)),
        sequence_length: call.sequence_length as u32,
        jitter: if let Score::SparseMixer { jitter } = router.score { jitter } else { 0.0 },
        eps: renormalize.eps,
        floor: renormalize.floor,
        scale: router.scale,
        shared_weight: call.shared_weight,
        groups_by_two: router.groups.is_some_and(|groups| groups.best == 2),
        has_given_ids: call.given.is_some(),
        ranks_by_logit: call.ranks_by_logit(),
        bias_on_logits: router.bias_on_logits,
        softmax_of_chosen: call.softmax_of_chosen(),
        renormalizes: router.renormalize.is_some(),
        ..RouteArgs::default()
    }
}
