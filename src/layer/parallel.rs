//! One rank's pass, with the experts spread over an exchange.

use moeity_core::{CombineInto, Dispatch, Error, Exchange, Experts, Moe, Result, Stream};

use super::by_token::ByToken;
use super::forward::{Forward, Routing, Stage};
use super::workspace::TokenViews;

pub fn forward(
    (exchange, mut by_token): (&mut Exchange, Option<&mut ByToken>),
    stream: &Stream,
    moe: &Moe,
    pass: &mut Forward<'_, '_>,
    views: TokenViews<'_>,
    experts: &mut dyn Experts,
) -> Result<()> {
    let TokenViews { mut ids, mut weights, logits, shared, shared_gate, dense } = views;
    let routing = pass.routing(stream, logits)?;
    if pass.expert_map.is_some() {
        return Err(Error::invalid("expert_map", "does not apply to a parallel layer"));
    }
    let (ids, weights) = match routing {
        Routing::Given(ids, weights) => (ids, weights),
        Routing::Ours(routing) => {
            moe.route(stream, &routing, ids.reborrow(), weights.reborrow())?;
            (ids.into_view(), weights.into_view())
        }
    };
    pass.reached(Stage::Route)?;

    let dispatch = Dispatch::new(pass.input, ids, weights);
    let dispatch =
        pass.replicas.into_iter().fold(dispatch, |it, (all, layer)| it.replicas(all, layer));
    let dispatch = pass.record.into_iter().fold(dispatch, Dispatch::record);
    pass.spans.enter(stream, Stage::Dispatch)?;
    let mut step =
        exchange.dispatch(stream, pass.status.into_iter().fold(dispatch, Dispatch::status))?;
    pass.reached(Stage::Dispatch)?;
    let shared = pass.run_shared(stream, dense, shared, shared_gate)?;
    // A further round's dispatch counts as combine: only `next_round` knows if there is one.
    pass.spans.enter(stream, Stage::Dispatch)?;
    while let Some(mut round) = step.next_round()? {
        pass.reached(Stage::Dispatch)?;
        if let Some(by_token) = &mut by_token {
            by_token.run(stream, round.tokens()?, &mut pass.spans, experts)?;
        } else {
            let batch = round.batch()?;
            pass.spans.enter_experts(stream, batch.index().counts)?;
            experts.run(stream, batch)?;
        }
        pass.reached(Stage::Experts)?;
        pass.spans.enter(stream, Stage::Combine)?;
        round.send_back()?;
        pass.reached(Stage::Combine)?;
    }
    step.combine(
        shared.into_iter().fold(CombineInto::new(pass.output.reborrow()), CombineInto::shared),
    )?;
    pass.reached(Stage::Combine)
}
