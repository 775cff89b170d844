//! Two ranks share four experts. Every token goes to expert 0, and a small buffer costs only rounds.

use moeity::*;

const TOKENS: usize = 8;

fn serve(stream: &Stream, mut exchange: Exchange) -> Result<()> {
    let (hidden, ids, weights) =
        ([exchange.rank() as f32 + 1.0; TOKENS], [0_i32; TOKENS], [0.5_f32; TOKENS]);
    let column = |values| View::new::<f32>(values, TOKENS, 1);
    let tokens = Dispatch::new(column(&hidden)?, View::new(&ids, TOKENS, 1)?, column(&weights)?);

    let mut step = exchange.dispatch(stream, tokens)?;
    while let Some(mut round) = step.next_round()? {
        let mut batch = round.batch()?;
        for row in 0..batch.input().rows() {
            batch.output().host_row_mut::<f32>(row)?[0] *= 10.0;
        }
        round.send_back()?;
    }
    let mut output = [0.0_f32; TOKENS];
    step.combine(ViewMut::new(&mut output, TOKENS, 1)?)?;

    let (rank, rounds, peak) = (exchange.rank(), exchange.rounds(), exchange.high_water());
    println!("rank {rank}: {rounds} rounds; a capacity of {peak} would have needed one");
    assert_eq!((output, rounds), (hidden.map(|x| 5.0 * x), 3));
    Ok(())
}

fn main() -> Result<()> {
    let spec = ExchangeSpec::new(&Spec::new(4, 1), 2, TOKENS, 1, DType::F32).capacity(6);
    let stream = &backend::cpu()?.stream()?;
    let endpoints = [Endpoint::new(stream, &spec, 0)?, Endpoint::new(stream, &spec, 1)?];
    // Processes would gather these by any means that they have.
    let addresses = &endpoints.each_ref().map(|endpoint| endpoint.address().to_vec());
    std::thread::scope(|scope| {
        let ranks = endpoints.map(|it| scope.spawn(move || serve(stream, it.connect(addresses)?)));
        ranks.into_iter().try_for_each(|rank| rank.join().expect("no rank panics"))
    })
}
