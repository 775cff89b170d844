//! An expert's tensors, and what says how to read them.

use moeity_core::{MlpWeights, View, Weight, WeightFormat};

use crate::{Mlp, Tensor};

/// One expert as its checkpoint stores it. `T` holds a tensor: it is a [`Tensor`] at first, and
/// whatever [`Self::try_map`] has made of one, such as a copy on a device.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredExpert<T = Tensor> {
    pub(crate) gate: Gate<T>,
    /// It also holds the gate's rows, if those are not apart.
    pub(crate) up: Matrix<T>,
    pub(crate) down: Matrix<T>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Gate<T = Tensor> {
    Apart(Matrix<T>),
    FirstHalf,
    EvenRows,
    Absent,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Matrix<T = Tensor> {
    /// Outputs and inputs.
    pub shape: [usize; 2],
    pub encoding: Encoding,
    pub codes: T,
    pub scales: Option<T>,
    pub zero_points: Option<T>,
    pub bias: Option<T>,
}

/// Which constructor of [`Weight`] takes a matrix, and its arguments that are no tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Encoding {
    Float,
    Transposed,
    Fp8 { block: [usize; 2] },
    Mxfp4,
    Nvfp4 { factor: f32 },
    Nvfp4Divided { divisor: f32 },
    Int4,
    Gguf(WeightFormat),
}

impl<T> StoredExpert<T> {
    /// The expert's weights, for a [`GatedMlp`](moeity_core::GatedMlp). `view` makes a view of each
    /// tensor, with its [`rows`](Tensor::rows) and [`cols`](Tensor::cols). On a CPU, pass [`Tensor::view`].
    pub fn weights<'w>(
        &'w self,
        view: impl Fn(&'w T) -> moeity_core::Result<View<'w>>,
    ) -> moeity_core::Result<MlpWeights<'w>> {
        let (up, down) = (self.up.weight(&view)?, self.down.weight(&view)?);
        Ok(match &self.gate {
            Gate::Apart(gate) => MlpWeights::gated(gate.weight(&view)?, up, down),
            Gate::FirstHalf => MlpWeights::concatenated(up, down),
            Gate::EvenRows => MlpWeights::interleaved(up, down),
            Gate::Absent => MlpWeights::ungated(up, down),
        })
    }

    /// The same expert with each tensor converted, for instance copied to a GPU. `convert` is called
    /// in the order of [`Self::tensors`].
    pub fn try_map<U, E>(
        &self,
        mut convert: impl FnMut(&T) -> Result<U, E>,
    ) -> Result<StoredExpert<U>, E> {
        let gate = match &self.gate {
            Gate::Apart(gate) => Gate::Apart(gate.try_map(&mut convert)?),
            Gate::FirstHalf => Gate::FirstHalf,
            Gate::EvenRows => Gate::EvenRows,
            Gate::Absent => Gate::Absent,
        };
        let up = self.up.try_map(&mut convert)?;
        Ok(StoredExpert { gate, up, down: self.down.try_map(&mut convert)? })
    }

    /// Its codes, scales, zero points and biases. NVFP4's global scales are not among them: they
    /// stay on the host, in the `StoredExpert` itself.
    pub fn tensors(&self) -> impl Iterator<Item = &T> {
        self.matrices().flat_map(Matrix::tensors)
    }

    /// The number of outputs of the up projection, which is that of inputs of the down projection.
    pub fn intermediate_size(&self) -> usize {
        self.down.shape[1]
    }

    pub(crate) fn matrices(&self) -> impl Iterator<Item = &Matrix<T>> {
        let gate = if let Gate::Apart(gate) = &self.gate { Some(gate) } else { None };
        gate.into_iter().chain([&self.up, &self.down])
    }
}

impl StoredExpert {
    /// The formats of the gate's matrix if there is a gate, and of the up and the down matrix.
    pub fn formats(&self) -> Vec<WeightFormat> {
        let fused = matches!(self.gate, Gate::FirstHalf | Gate::EvenRows).then_some(&self.up);
        fused.into_iter().chain(self.matrices()).map(Matrix::format).collect()
    }

    /// The three float matrices, if that is all there is to it.
    pub(crate) fn plain(&self) -> Option<Mlp> {
        let plain = |matrix: &Matrix| {
            let is_plain = matrix.encoding == Encoding::Float && matrix.bias.is_none();
            is_plain.then(|| matrix.codes.clone())
        };
        let (up, down, width) = (plain(&self.up)?, plain(&self.down)?, self.intermediate_size());
        match &self.gate {
            Gate::Apart(gate) => Some(Mlp::new(plain(gate)?, up, down)),
            Gate::FirstHalf => {
                Some(Mlp::new(up.slice_rows(0..width), up.slice_rows(width..2 * width), down))
            }
            Gate::EvenRows | Gate::Absent => None,
        }
    }
}

impl From<Mlp> for StoredExpert {
    fn from(Mlp { gate, up, down }: Mlp) -> Self {
        let matrix = |it: Tensor| Matrix::new([it.rows(), it.cols()], Encoding::Float, it);
        Self { gate: Gate::Apart(matrix(gate)), up: matrix(up), down: matrix(down) }
    }
}

impl<T> Matrix<T> {
    pub fn new(shape: [usize; 2], encoding: Encoding, codes: T) -> Self {
        Self { shape, encoding, codes, scales: None, zero_points: None, bias: None }
    }

    pub fn tensors(&self) -> impl Iterator<Item = &T> {
        let rest = [&self.scales, &self.zero_points, &self.bias];
        [&self.codes].into_iter().chain(rest.into_iter().flatten())
    }

    pub fn try_map<U, E>(
        &self,
        convert: &mut impl FnMut(&T) -> Result<U, E>,
    ) -> Result<Matrix<U>, E> {
        Ok(Matrix {
            shape: self.shape,
            encoding: self.encoding,
            codes: convert(&self.codes)?,
            scales: self.scales.as_ref().map(&mut *convert).transpose()?,
            zero_points: self.zero_points.as_ref().map(&mut *convert).transpose()?,
            bias: self.bias.as_ref().map(convert).transpose()?,
        })
    }

    fn weight<'w>(
        &'w self,
        view: &impl Fn(&'w T) -> moeity_core::Result<View<'w>>,
    ) -> moeity_core::Result<Weight<'w>> {
        let optional = |tensor: &'w Option<T>| tensor.as_ref().map(view).transpose();
        let (codes, scales) = (view(&self.codes)?, optional(&self.scales)?);
        let scales = || scales.expect("the readers give this encoding scales");
        let weight = match self.encoding {
            Encoding::Float => Weight::float(codes),
            Encoding::Transposed => Weight::transposed(codes),
            Encoding::Fp8 { block } => Weight::fp8(codes, scales(), block),
            Encoding::Mxfp4 => Weight::mxfp4(codes, scales()),
            Encoding::Nvfp4 { factor } => Weight::nvfp4(codes, scales(), factor),
            Encoding::Nvfp4Divided { divisor } => Weight::nvfp4_divided(codes, scales(), divisor),
            Encoding::Int4 => Weight::int4(codes, scales(), optional(&self.zero_points)?),
            Encoding::Gguf(format) => Weight::gguf(format, codes),
        };
        Ok(optional(&self.bias)?.into_iter().fold(weight, Weight::bias))
    }
}

impl Matrix {
    pub fn format(&self) -> WeightFormat {
        self.weight(&Tensor::view).expect("a tensor is a whole matrix").format()
    }

    /// Each of `count` matrices whose rows are stacked in every tensor.
    pub fn unstack(&self, count: usize) -> Vec<Self> {
        let part = |index: usize| {
            let Ok(part) = self.try_map(&mut |tensor: &Tensor| {
                let rows = tensor.rows() / count;
                Ok::<_, std::convert::Infallible>(
                    tensor.slice_rows(index * rows..(index + 1) * rows),
                )
            });
            part
        };
        (0..count).map(part).collect()
    }
}

/// Joins each expert's matrices. Without `gates`, the gate is as `fused` says.
pub(crate) fn assemble(
    gates: Option<Vec<Matrix>>,
    fused: &Gate,
    ups: Vec<Matrix>,
    downs: Vec<Matrix>,
) -> Vec<StoredExpert> {
    let mut gates = gates.into_iter().flatten();
    let expert = |(up, down)| StoredExpert {
        gate: gates.next().map_or_else(|| fused.clone(), Gate::Apart),
        up,
        down,
    };
    ups.into_iter().zip(downs).map(expert).collect()
}

/// Why `experts` cannot share a [`GatedMlp`](moeity_core::GatedMlp), if they cannot.
pub(crate) fn mismatch(experts: &[StoredExpert]) -> Option<String> {
    let matrices = experts.iter().flat_map(StoredExpert::matrices);
    let mut floats = matrices.filter_map(|matrix| matrix.format().float_type());
    if let Some(first) = floats.next()
        && let Some(other) = floats.find(|&dtype| dtype != first)
    {
        return Some(format!("mixes the types {first} and {other}"));
    }
    let outline = |expert: &StoredExpert| {
        let tensors: Vec<_> = expert.tensors().collect();
        let formats: Vec<_> = expert.formats().iter().map(ToString::to_string).collect();
        format!("{} in {tensors:?}", formats.join(", "))
    };
    let first = outline(experts.first()?);
    let (id, other) = experts.iter().map(outline).enumerate().find(|(_, other)| *other != first)?;
    Some(format!("must all be stored alike, but number 0 is {first} and number {id} is {other}"))
}
