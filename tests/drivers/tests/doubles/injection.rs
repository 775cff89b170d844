//! An error from any driver call comes back as an error.

use std::cell::{Cell, RefCell};

use moeity::{Endpoint, Error, ExchangeSpec, Transport};
use moeity_double_model::{Hook, Status};

use crate::*;

thread_local! {
    static CALLS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    static FAILING: Cell<Option<usize>> = const { Cell::new(None) };
    /// Calls before the scenario began to drop what it had made.
    static BODY: Cell<usize> = const { Cell::new(0) };
}

extern "C" fn hook(name: *const u8, length: usize) -> i32 {
    // SAFETY: the double passes a whole string.
    let name = unsafe { String::from_utf8_lossy(std::slice::from_raw_parts(name, length)) };
    CALLS.with_borrow_mut(|calls| {
        calls.push(name.into());
        if FAILING.get() == Some(calls.len() - 1) { Status::Unknown as i32 } else { 0 }
    })
}

/// Makes every kind of call, and drops nothing but two events before its end.
fn scenario(double: &Double) -> Result<()> {
    let (stream, other) = (&double.open(0)?.stream()?, &double.open(1)?.stream()?);
    let (square, mut output) =
        (Buffer::from_slice(stream, &values())?, Buffer::new(stream, 4 * TOKENS * HIDDEN)?);
    let square = square.view(F32, HIDDEN, HIDDEN)?;
    let (mut layer, mut weights) = (local(stream)?, weights(stream, square, 2)?);
    let mut work =
        || pass(stream, &mut layer, square, &mut weights, output.view_mut(F32, TOKENS, HIDDEN)?);
    // SAFETY: the graph is dropped before all that it uses.
    let mut graph = unsafe { stream.capture(&mut work) }?;
    stream.time(|| graph.replay())?;
    stream.copy(square.slice_rows(0..1)?, output.view_mut(F32, 1, HIDDEN)?)?;
    output.to_vec::<f32>()?;

    let spec = ExchangeSpec::new(&spec(), 2, TOKENS, HIDDEN, F32).transport(Transport::Processes);
    let (ours, theirs) = (Endpoint::new(stream, &spec, 0)?, Endpoint::new(other, &spec, 1)?);
    let addresses = [ours.address().to_vec(), theirs.address().to_vec()];
    let _exchange = ours.connect(&addresses)?;
    BODY.set(CALLS.with_borrow(Vec::len));
    Ok(())
}

#[test]
#[ignore = "needs the doubles"]
fn every_call_can_fail() {
    on_each_double(|double| {
        // SAFETY: that is its type.
        let set_hook =
            unsafe { double.function::<extern "C" fn(Option<Hook>)>("moeity_double_set_hook") };
        // A thread of its own, in case a failure leaves a context current.
        let run = |failing| {
            let work = || {
                FAILING.set(failing);
                (scenario(double), CALLS.take(), BODY.get())
            };
            std::thread::scope(|scope| scope.spawn(work).join().unwrap())
        };
        scenario(double).unwrap();
        set_hook(Some(hook));
        let (_, calls, body) = run(None);
        assert!(body > 100, "{calls:?}");
        for (index, name) in calls.iter().enumerate() {
            // A destructor has nobody to tell, and leaks what it cannot be sure is idle.
            let is_dropping = index >= body
                || calls[index.saturating_sub(1)..]
                    .iter()
                    .take(4)
                    .any(|call| call.contains("EventDestroy"));
            if is_dropping {
                let _ = run(Some(index));
                continue;
            }
            let before = double.census();
            let error = run(Some(index)).0.expect_err(name);
            let is_typed =
                matches!(error, Error::Driver { code: 999, .. } | Error::Unavailable { .. });
            assert!(is_typed && error.to_string().contains(name), "{name}: {error}");
            let after = double.census();
            assert_eq!(
                (after.misuses, after.objects),
                (before.misuses, before.objects),
                "call {index}, {name}, before {:?}",
                &calls[index + 1..][..3]
            );
        }
        set_hook(None);
    });
}
