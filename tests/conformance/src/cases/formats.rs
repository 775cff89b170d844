//! The bundled experts in every weight format, activation and precision.

use moeity_core::{Activation, Backend, DType, MlpSpec, Precision, Spec, WeightFormat};

use crate::calls::{Call, Mlp};
use crate::context::{Checked, Context, each, ensure};
use crate::device::Device;
use crate::experts::{Experts, all_products};
use crate::job::{Job, Role, same};
use crate::storage::{Content, Gating, Storage, UP};
use crate::tensor::Tensor;

pub fn random(context: &Context) -> Checked {
    context.random_share(2, Experts::any(), |experts| experts.check(context, Content::Random))
}

pub fn exact(context: &Context) -> Checked {
    context.random_share(2, Experts::any(), |experts| experts.check(context, Content::Exact))
}

/// One-hot inputs through a gate of 64, which SiLU keeps, and an identity show each weight, with the reference's bits.
pub fn every_code(context: &Context) -> Checked {
    const HIDDEN: usize = 256;
    const ROWS: usize = 11;
    // Where a GPU has no f32 for a format, its weights are the reference's, rounded once.
    let is_finest = |&(format, precision): &(_, _)| {
        precision
            == if context.multiplies(format, Precision::F32) {
                Precision::F32
            } else {
                Precision::BF16
            }
    };
    each(all_products(context).filter(is_finest), |&(format, precision)| {
        let rng = &mut context.rng();
        let up = Storage { bias: None, ..Storage::draw(rng, format, Content::Random, HIDDEN) };
        let float = if format.float_type().is_some() { format } else { WeightFormat::F32 };
        let dtype = float.float_type().unwrap_or(DType::F32);
        let float = Storage::draw(rng, float, Content::Exact, HIDDEN).plain();
        let spec = MlpSpec::new().precision(precision);
        let call = Call::Mlp(Mlp { spec, gating: Gating::Apart, storage: [float, up, float] });
        let identity = |shape| Tensor::from_floats(shape, |row, col| f32::from(row == col));
        let word = |value: usize| Tensor::from_integers((DType::I32, 1, 1), |_, _| value as i64);
        let job = up
            .add(Job::new(Spec::new(1, 1), call), rng, UP, 1, [ROWS, HIDDEN])
            .input_rows("gate", Tensor::from_floats((dtype, ROWS, HIDDEN), |_, _| 64.0))
            .input_rows("down", identity((dtype, HIDDEN, ROWS)))
            .input_rows("input", identity((DType::F32, HIDDEN, HIDDEN)))
            .input("offsets", word(0))
            .input("counts", word(HIDDEN))
            .output_rows("output", (DType::F32, HIDDEN, HIDDEN), Role::Computed);
        context.agree(&job).map(drop)
    })
}

/// gpt-oss's and Nemotron's rows, which end within a block of 128, in each product.
pub fn model_shapes(context: &Context) -> Checked {
    let cases = all_products(context).enumerate().map(|(index, (format, precision))| {
        let long = if format.block_values() > 32 { 2304 } else { [2880, 1856][index / 2 % 2] };
        let (counts, sizes) = [([0, 1, 2], [long, 9]), ([1, 0, 2], [9, long])][index % 2];
        Experts::new(format, precision, &counts, sizes, context.seed)
    });
    each(cases, |experts| experts.check(context, Content::Exact))
}

/// A row has the same bits alone, among a few, and among more than a tile or a panel takes.
pub fn any_batch(context: &Context) -> Checked {
    // The second has enough outputs for a CPU to take few rows another way.
    let cases = all_products(context).flat_map(|(format, precision)| {
        let new = |(rows, sizes)| Experts::new(format, precision, &[rows], sizes, context.seed);
        [(70, [250, 20]), (9, [1200, 8])].map(new)
    });
    each(cases, |experts| {
        let (job, rows) = (experts.job_for(context, Content::Random), experts.counts[0]);
        let all = context.device.run(&job)?;
        each([rows - 1..rows, 3..6, 1..rows / 4 + 1], |some| {
            let word =
                |value: usize| Tensor::from_integers((DType::I32, 1, 1), |_, _| value as i64);
            let job =
                job.clone().input("offsets", word(some.start)).input("counts", word(some.len()));
            let [found, expected] =
                [&context.device.run(&job)?, &all].map(|it| it.get("output").select(some.clone()));
            same("output", &found, &expected, "the whole batch")
        })
    })
}

/// An input that is not finite spoils its own row and no other. E4M3's NaN spoils all.
pub fn not_finite(context: &Context) -> Checked {
    each(all_products(context), |&(format, precision)| {
        let experts = Experts::new(format, precision, &[3], [40, 9], context.seed);
        let job =
            Experts { activation: Activation::Silu, ..experts }.job_for(context, Content::Random);
        let input = job.get("input");
        let spoilt = Tensor::from_floats(input.shape(), |row, col| match (row, col) {
            (0, 33) => f32::NAN,
            (2, 5) => f32::INFINITY,
            _ => input.float(row * input.cols + col),
        });
        let finite_rows = |job: &Job| {
            let outcome = context.device.run(job)?;
            let is_finite =
                |row| outcome.get("output").select([row]).floats().iter().all(|x| x.is_finite());
            Checked::Ok([0, 1, 2].map(is_finite))
        };
        let found = finite_rows(&job.clone().input_rows("input", spoilt))?;
        ensure!(found == [false, true, false], "the rows that are finite: {found:?}");
        if format == WeightFormat::Fp8 {
            let mut codes = job.get("up").clone();
            codes.bytes[37] = 0xff;
            let found = finite_rows(&job.input_rows("up", codes))?;
            ensure!(found == [false; 3], "with a NaN weight, the rows that are finite: {found:?}");
        }
        Ok(())
    })
}

/// A GPU refuses at set-up what it does not run, and says what it does.
pub fn refused_on_a_gpu(context: &Context) -> Checked {
    let refusals =
        [(Precision::F32, "q4_k weights only in bf16"), (Precision::Int8, "needs a CPU backend")];
    each(refusals, |&(precision, reason)| {
        let experts = Experts::new(WeightFormat::Q4K, precision, &[1], [32, 32], context.seed);
        let outcome = context.device.run(&experts.job(Content::Exact)).map(drop);
        let is_refused = format!("{outcome:?}").contains(reason);
        ensure!(if context.is_host() { outcome.is_ok() } else { is_refused }, "{outcome:?}");
        Ok(())
    })
}

/// The output's bytes for some experts in each format, to compare instruction sets by.
pub fn sample_outputs(backend: &Backend, precision: Precision) -> Vec<(WeightFormat, Vec<u8>)> {
    let device = Device::new(backend, false).expect("it has a stream");
    let output = |&format| {
        let job = Experts::new(format, precision, &[1, 9], [600, 300], 1).job(Content::Random);
        (format, device.run(&job).expect("it runs on a CPU").get("output").bytes.clone())
    };
    WeightFormat::ALL.iter().map(output).collect()
}
