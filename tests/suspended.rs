//! A step whose halves are separate calls, with no borrow between them.

use moeity::{
    DType, Dispatch, Error, Exchange, ExchangeSpec, Result, Spec, View, ViewMut, backend,
};

#[test]
fn a_suspended_step_goes_on_where_it_was_left() -> Result<()> {
    let stream = &backend::cpu()?.stream()?;
    let spec = ExchangeSpec::new(&Spec::new(4, 1), 1, 2, 1, DType::F32).by_token().capacity(1);
    for spec in [spec, spec.low_latency()] {
        let mut exchange =
            Exchange::connect(stream, &spec, 0, |ours| Ok::<_, Error>(vec![ours.to_vec()]))?;
        let (rows, ids, mut output) = ([2.0_f32, 3.0], [0, 3], [0.0_f32; 2]);
        let tokens =
            Dispatch::new(View::new(&rows, 2, 1)?, View::new(&ids, 2, 1)?, View::new(&rows, 2, 1)?);
        // SAFETY: what is dispatched lives on, unchanged, and there is one stream.
        unsafe {
            assert!(exchange.resume(stream).is_err());
            exchange.dispatch(stream, tokens)?.suspend();
            for _ in 0..2 {
                let mut step = exchange.resume(stream)?;
                assert!(step.current_round().is_none() && step.next_round()?.is_some());
                step.suspend();

                let mut step = exchange.resume(stream)?;
                let mut round = step.current_round().expect("it has not been sent back");
                let mut batch = round.tokens()?;
                let (input, mut rows) = batch.input_and_output();
                assert!(input.is_none());
                rows.host_row_mut::<f32>(0)?[0] *= 10.0;
                round.send_back()?;
                step.suspend();
            }
            exchange.resume(stream)?.combine(ViewMut::new(&mut output, 2, 1)?)?;
            assert_eq!(output, [20.0, 30.0]);
            assert!(exchange.resume(stream).is_err());

            exchange.dispatch(stream, tokens)?.suspend();
            assert!(matches!(
                exchange.dispatch(stream, tokens),
                Err(Error::PeerLost { peer: 0, .. })
            ));
        }
    }
    Ok(())
}
