//! An engine that receives by token, and hands the received ids to its own stages on that rank.

use std::thread;

use moeity::backend::reference;
use moeity::{
    Combine, DType, Dispatch, Endpoint, Exchange, ExchangeSpec, Layout, Moe, Permute, Result, Sort,
    Spec, Stream, TokenBatch, View, ViewMut,
};

const EXPERTS: usize = 6;
const SLOTS: usize = 3;
const CAPACITY: usize = 4;

/// Expert e multiplies by e + 1.
fn local_experts(
    stream: &Stream,
    mut batch: TokenBatch<'_>,
    experts: std::ops::Range<usize>,
) -> Result<()> {
    let moe = Moe::plan(stream.backend(), &Spec::new(experts.len(), SLOTS))?;
    let (mut positions, mut row_experts) = ([0_i32; CAPACITY * SLOTS], [0_i32; CAPACITY * SLOTS]);
    let sort = Sort::new(Layout::sorted()).positions(ViewMut::vector(&mut positions));
    moe.sort(stream, batch.ids(), None, sort.row_experts(ViewMut::vector(&mut row_experts)))?;
    let (positions, mut rows) =
        (View::new(&positions, CAPACITY, SLOTS)?, [f32::NAN; CAPACITY * SLOTS]);
    moe.permute(
        stream,
        Permute::new(batch.input(), positions, ViewMut::new(&mut rows, CAPACITY * SLOTS, 1)?),
    )?;
    for (row, local) in rows.iter_mut().zip(row_experts) {
        *row *= (experts.start as i32 + local + 1) as f32;
    }
    let (rows, ids, weights) =
        (View::new(&rows, CAPACITY * SLOTS, 1)?, batch.ids(), batch.weights());
    moe.combine(stream, Combine::permuted(rows, positions, ids, weights, batch.output()))
}

fn step(stream: &Stream, exchange: &mut Exchange, x: &[f32], ids: &[i32]) -> Result<Vec<f32>> {
    let (tokens, weights, experts) =
        (x.len(), vec![0.5_f32; ids.len()], exchange.spec().experts_of(exchange.rank()));
    let dispatch = Dispatch::new(
        View::new(x, tokens, 1)?,
        View::new(ids, tokens, SLOTS)?,
        View::new(&weights, tokens, SLOTS)?,
    );
    let mut step = exchange.dispatch(stream, dispatch)?;
    while let Some(mut round) = step.next_round()? {
        local_experts(stream, round.tokens()?, experts.clone())?;
        round.send_back()?;
    }
    let mut output = vec![0.0; tokens];
    step.combine(ViewMut::new(&mut output, tokens, 1)?)?;
    Ok(output)
}

#[test]
fn received_ids_serve_the_local_stages_and_combine_still_uses_the_senders() {
    let stream = &reference().stream().unwrap();
    let spec = ExchangeSpec::new(&Spec::new(EXPERTS, SLOTS), 2, 3, 1, DType::F32)
        .by_token()
        .capacity(CAPACITY);
    let endpoints = [0, 1].map(|rank| Endpoint::new(stream, &spec, rank).unwrap());
    let addresses = endpoints.each_ref().map(|endpoint| endpoint.address().to_vec());
    let [mut first, mut second] = endpoints.map(|endpoint| endpoint.connect(&addresses).unwrap());
    thread::scope(|scope| {
        let other = scope.spawn(|| step(stream, &mut second, &[2.0, 20.0], &[5, 4, 0, 1, 1, 1]));
        let ours = step(stream, &mut first, &[2.0, 20.0, 200.0], &[0, 3, 1, 2, -1, 5, 4, 0, 3]);
        assert_eq!(ours.unwrap(), [7.0, 90.0, 1000.0]);
        assert_eq!(other.join().unwrap().unwrap(), [12.0, 60.0]);
    });
    assert_eq!((first.rounds(), first.high_water()), (2, 5));
}
