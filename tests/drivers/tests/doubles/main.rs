//! The real backend crates on the driver doubles, which `.ci/steps/doubles` puts in place.

mod borrowing;
mod collective;
mod injection;
mod memory;
mod strictness;

use std::sync::{Mutex, PoisonError};

use moeity::DType::F32;
use moeity::{
    Backend, Buffer, Forward, GatedMlp, Layer, MlpWeights, Projection, Result, Router, Spec,
    Stream, View, ViewMut,
};
use moeity_double_model::Census;
use moeity_gpu::SharedLibrary;

struct Double {
    is_cuda: bool,
    library: SharedLibrary,
}

/// Calls a function of a double directly, as an engine would, and returns its status.
#[macro_export]
macro_rules! raw {
    ($double:expr, $cuda:literal | $hip:literal ($($argument:expr),*)) => {{
        let name = if $double.is_cuda { $cuda } else { $hip };
        let (double, mut words) = (&$double, [$($argument as usize),*].into_iter());
        type Function = unsafe extern "C" fn($($crate::raw!(@word $argument)),*) -> i32;
        // SAFETY: each argument is a word or less, as the function of that name takes it.
        unsafe { double.function::<Function>(name)($($crate::raw!(@next words $argument)),*) }
    }};
    (@next $words:ident $argument:expr) => { $words.next().unwrap() };
    (@word $argument:expr) => { usize };
}

impl Double {
    /// # Safety
    ///
    /// `F` is the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the caller's promise.
        unsafe { self.library.function(name) }.unwrap()
    }

    fn census(&self) -> Census {
        // SAFETY: that is its type.
        unsafe { self.function::<extern "C" fn() -> Census>("moeity_double_census")() }
    }

    fn open(&self, ordinal: usize) -> Result<Backend> {
        if self.is_cuda { moeity::backend::cuda(ordinal) } else { moeity::backend::rocm(ordinal) }
    }

    /// Checks that `work` breaks no rule and leaks nothing.
    fn cleanly(&self, work: impl FnOnce()) {
        let before = self.census();
        work();
        let after = self.census();
        assert_eq!((after.misuses, after.objects), (before.misuses, before.objects));
    }
}

/// A double counts for the whole process, so the tests take turns.
fn on_each_double(test: impl Fn(&Double)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    for (is_cuda, variable) in [(true, "MOEITY_NCCL"), (false, "MOEITY_RCCL")] {
        let path = std::env::var_os(variable).expect("the doubles are in place");
        test(&Double { is_cuda, library: SharedLibrary::open(path.as_ref()).unwrap() });
    }
}

const TOKENS: usize = 3;
const HIDDEN: usize = 8;

fn spec() -> Spec {
    Spec::new(2, 2).router(Router::softmax())
}

/// Any values will do for the tokens and for every matrix.
fn values() -> Vec<f32> {
    (0..HIDDEN * HIDDEN).map(|index| (index * 7 % 11) as f32 / 8.0 - 0.5).collect()
}

/// The gate and `experts` experts, from a square of [`values`].
fn weights<'w>(
    stream: &Stream,
    square: View<'w>,
    experts: usize,
) -> Result<(Projection<'w>, GatedMlp<'w>)> {
    let experts = vec![MlpWeights::new(square, square, square); experts];
    Ok((
        Projection::new(stream.backend(), square.slice_rows(0..2)?)?,
        GatedMlp::new(stream, &experts, 64)?,
    ))
}

fn pass(
    stream: &Stream,
    layer: &mut Layer,
    square: View<'_>,
    (gate, experts): &mut (Projection<'_>, GatedMlp<'_>),
    output: ViewMut<'_>,
) -> Result<()> {
    layer.forward(stream, Forward::new(square.slice_rows(0..TOKENS)?, gate, output), experts)
}

/// One pass, on memory and a stream of our own.
fn output_of(stream: &Stream, layer: &mut Layer, experts: usize) -> Result<Vec<f32>> {
    let (square, mut output) =
        (Buffer::from_slice(stream, &values())?, Buffer::new(stream, 4 * TOKENS * HIDDEN)?);
    let square = square.view(F32, HIDDEN, HIDDEN)?;
    let mut weights = weights(stream, square, experts)?;
    pass(stream, layer, square, &mut weights, output.view_mut(F32, TOKENS, HIDDEN)?)?;
    layer.exchange().map_or(Ok(()), |exchange| exchange.synchronize(stream))?;
    output.to_vec()
}

fn local(stream: &Stream) -> Result<Layer> {
    Layer::local(stream, &spec(), moeity::Layout::sorted(), (F32, TOKENS, HIDDEN))
}

/// What every GPU must give: the simulator's bits.
fn expected() -> Vec<f32> {
    let stream = moeity::backend::Simulator::new(moeity::backend::Lanes::ThirtyTwo)
        .backend()
        .stream()
        .unwrap();
    output_of(&stream, &mut local(&stream).unwrap(), 2).unwrap()
}
