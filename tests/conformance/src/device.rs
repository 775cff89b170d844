//! Running a job on one backend, between guard bytes.

use fastrand::Rng;
use moeity_core::{Backend, Buffer, DType, Moe, Result, Status, Stream, View, ViewMut};

use crate::context::{Checked, ensure, expect};
use crate::job::{Job, Operand, Outcome, Placement, Role};
use crate::tensor::Tensor;
use crate::values::{Values, pick};

const GUARD_BYTES: usize = 256;
/// Around an input: NaN, which spreads if it is used.
const INPUT_GUARD: u8 = 0xff;
const OUTPUT_GUARD: u8 = 0xc3;

/// A stream, and how work is put on it.
pub struct Device {
    pub stream: Stream,
    pub graphs: bool,
}

impl Device {
    pub fn new(backend: &Backend, graphs: bool) -> Result<Self> {
        Ok(Self { stream: backend.stream()?, graphs })
    }

    pub fn backend(&self) -> &Backend {
        self.stream.backend()
    }

    /// Fails if the job writes outside its outputs, or takes more launches than it may.
    pub fn run(&self, job: &Job) -> Checked<Outcome> {
        // SAFETY: nothing is relocated.
        unsafe { self.run_relocated(job, None) }
    }

    /// Like [`Self::run`], with one operand elsewhere. Its staged copy stays as it is.
    ///
    /// # Safety
    ///
    /// The operand's rows there are memory that the backend reaches and nothing else uses.
    pub unsafe fn run_relocated(
        &self,
        job: &Job,
        relocation: Option<Relocation<'_>>,
    ) -> Checked<Outcome> {
        let moe = Moe::plan(self.backend(), &job.spec)?;
        let scratch = job.call.sorted_tokens(job).map(|tokens| {
            let shape = (DType::U8, 1, moe.sort_scratch_bytes(tokens));
            let tensor = Values::Bits.tensor(&mut Rng::with_seed(tokens as u64), shape);
            Operand { name: "scratch", tensor, role: Role::Unspecified, strided: false }
        });
        let mut staged =
            Staged::new(&self.stream, job.operands.iter().chain(&scratch), job.placement)?;
        let mut status = Status::new(&self.stream)?;
        let mut queue = Queue { device: self, images: staged.images(), launches: None };
        let reported = job.with_status.then_some(&status);
        let mut views = staged.views()?;
        if let Some(Relocation { name, address, stride }) = relocation {
            let (dtype, rows, cols) = job.get(name).shape();
            // SAFETY: the caller's promise, and the queue waits for the work.
            views.replace(name, unsafe { ViewMut::from_raw(address, dtype, rows, cols, stride) }?);
        }
        job.call.run(&moe, &mut views, reported, &mut queue)?;
        if let (Some(launches), Some(allowed)) = (queue.launches, job.call.launches(job)) {
            ensure!(allowed.contains(&launches), "{launches} launches, expected {allowed:?}");
        }
        Ok(Outcome { outputs: staged.outputs()?, faults: status.take()? })
    }

    /// Runs `work` and waits, through a graph if the device uses them.
    pub fn submit(&self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        self.submit_around(work, || Ok(()))
    }

    /// `between` runs after the capture and before the replay.
    fn submit_around(
        &self,
        work: impl FnOnce(&Stream) -> Result<()>,
        between: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if self.graphs {
            // SAFETY: whatever `work` borrows outlives this call, which drops the graph and so
            // waits for its one replay. The cases only queue stages in it.
            let mut graph = unsafe { self.stream.capture(|| work(&self.stream)) }?;
            between()?;
            graph.replay()?;
        } else {
            work(&self.stream)?;
        }
        self.stream.synchronize()
    }
}

/// Another place for an operand.
pub struct Relocation<'a> {
    pub name: &'a str,
    pub address: u64,
    pub stride: usize,
}

/// Takes the one piece of work of a job, once its plans are made.
pub struct Queue<'a> {
    device: &'a Device,
    images: Images,
    launches: Option<u64>,
}

impl Queue<'_> {
    pub fn stream(&self) -> &Stream {
        &self.device.stream
    }

    pub fn submit(&mut self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        let Self { device, images, .. } = self;
        if device.graphs {
            images.write(&device.stream, |byte| !byte)?;
        }
        let before = device.backend().launches();
        device.submit_around(work, || images.write(&device.stream, |byte| byte))?;
        let counts = device.backend().launches().zip(before).filter(|_| !device.graphs);
        self.launches = counts.map(|(after, before)| after - before);
        Ok(())
    }
}

/// The addresses and first contents of staged operands, to rewrite them under their views.
pub struct Images(Vec<(u64, std::sync::Arc<[u8]>)>);

impl Images {
    fn write(&self, stream: &Stream, change: impl Fn(u8) -> u8) -> Result<()> {
        for (address, image) in &self.0 {
            let bytes: Vec<u8> = image.iter().map(|&byte| change(byte)).collect();
            // SAFETY: the job's buffers outlive its queue, no work is running on them, and the
            // views of device memory are only addresses.
            let view =
                unsafe { ViewMut::from_raw(*address, DType::U8, 1, bytes.len(), bytes.len()) };
            stream.write(view?, &bytes)?;
        }
        Ok(())
    }
}

/// Operands in a backend's memory, each in an allocation of its own.
pub struct Staged<'a>(Vec<Placed<'a>>);

struct Placed<'a> {
    operand: &'a Operand,
    /// Bytes before the first row.
    lead: usize,
    /// Bytes from one row to the next.
    pitch: usize,
    image: std::sync::Arc<[u8]>,
    buffer: Buffer,
}

impl<'a> Staged<'a> {
    pub fn new(
        stream: &Stream,
        operands: impl IntoIterator<Item = &'a Operand>,
        placement: Placement,
    ) -> Result<Self> {
        let seed = if let Placement::Mixed(seed) = placement { seed } else { 0 };
        let mut rng = Rng::with_seed(seed.into());
        let place = |operand: &'a Operand| {
            let Operand { tensor, role, strided, .. } = operand;
            let (offset, gap) = offset_and_gap(placement, tensor, &mut rng);
            let lead = GUARD_BYTES + offset * tensor.dtype.size();
            let pitch = tensor.row_bytes() + if *strided { gap * tensor.dtype.size() } else { 0 };
            // An input ends with its allocation, so that a sanitizer sees a read past it.
            let (guard, tail) =
                if *role == Role::Input { (INPUT_GUARD, 0) } else { (OUTPUT_GUARD, GUARD_BYTES) };
            let mut image = vec![guard; lead + tensor.rows * pitch + tail];
            for row in 0..tensor.rows {
                image[lead + row * pitch..][..tensor.row_bytes()].copy_from_slice(tensor.row(row));
            }
            let buffer = Buffer::from_slice(stream, &image)?;
            Ok(Placed { operand, lead, pitch, image: image.into(), buffer })
        };
        operands.into_iter().map(place).collect::<Result<_>>().map(Self)
    }

    fn images(&self) -> Images {
        let address =
            |placed: &Placed<'_>| placed.buffer.view(DType::U8, 0, 0).map(|v| v.address());
        let images = self.0.iter().flat_map(|p| address(p).map(|at| (at, p.image.clone())));
        Images(images.collect())
    }

    pub fn views(&mut self) -> Result<Views<'_>> {
        let mut views = Views { inputs: Vec::new(), outputs: Vec::new() };
        for Placed { operand, lead, pitch, buffer, .. } in &mut self.0 {
            let (dtype, rows, cols) = operand.tensor.shape();
            let end = *lead + rows * *pitch;
            let bytes = buffer.view_mut(DType::U8, 1, end)?.slice_cols(*lead..end)?;
            let view = bytes.reshape(dtype, rows, *pitch / dtype.size())?.slice_cols(0..cols)?;
            match operand.role {
                Role::Input => views.inputs.push((operand.name, view.into_view())),
                _ => views.outputs.push((operand.name, view)),
            }
        }
        Ok(views)
    }

    /// Waits, checks that nothing else has changed, and returns the outputs.
    pub fn outputs(&self) -> Checked<Vec<Operand>> {
        let mut outputs = Vec::new();
        for &Placed { operand, lead, pitch, ref image, ref buffer } in &self.0 {
            let mut bytes = buffer.to_vec::<u8>()?;
            if operand.role != Role::Input {
                let mut output = operand.clone();
                let row_bytes = output.tensor.row_bytes();
                for (row, data) in output.tensor.bytes.chunks_mut(row_bytes.max(1)).enumerate() {
                    let span = lead + row * pitch..lead + row * pitch + row_bytes;
                    data.copy_from_slice(&bytes[span.clone()]);
                    bytes[span.clone()].copy_from_slice(&image[span]);
                }
                outputs.push(output);
            }
            if bytes[..] != image[..] {
                let changed = bytes.iter().zip(image.iter()).position(|(now, was)| now != was);
                let offset = changed.map(|at| at as isize - lead as isize);
                let (name, shape) = (operand.name, operand.tensor.shape());
                let what = format!(
                    "first stray byte from the start of `{name}` ({shape:?}, rows {pitch} bytes apart)"
                );
                expect(&what, offset, None)?;
            }
        }
        Ok(outputs)
    }
}

/// Elements before a matrix, and after each of its rows.
fn offset_and_gap(placement: Placement, tensor: &Tensor, rng: &mut Rng) -> (usize, usize) {
    let vector = 16 / tensor.dtype.size();
    let padding = vector - tensor.cols % vector;
    match placement {
        Placement::Dense => (0, 0),
        Placement::Padded => (0, padding),
        Placement::Odd => (1, 3),
        Placement::Mixed(_) => {
            (pick(rng, &[0, 0, 0, 1, 2, 4, 7, vector]), pick(rng, &[0, 0, padding, 1, 2, 5]))
        }
    }
}

/// The operands of a job, by name.
pub struct Views<'a> {
    inputs: Vec<(&'static str, View<'a>)>,
    outputs: Vec<(&'static str, ViewMut<'a>)>,
}

impl<'a> Views<'a> {
    fn replace(&mut self, name: &str, view: ViewMut<'a>) {
        if let Some(input) = self.inputs.iter_mut().find(|input| input.0 == name) {
            input.1 = view.into_view();
        } else if let Some(output) = self.outputs.iter_mut().find(|output| output.0 == name) {
            output.1 = view;
        }
    }

    pub fn input_if(&self, name: &str) -> Option<View<'a>> {
        self.inputs.iter().find(|input| input.0 == name).map(|input| input.1)
    }

    pub fn input(&self, name: &str) -> View<'a> {
        self.input_if(name).unwrap_or_else(|| panic!("the job has no input `{name}`"))
    }

    pub fn output_if(&mut self, name: &str) -> Option<ViewMut<'a>> {
        let index = self.outputs.iter().position(|output| output.0 == name)?;
        Some(self.outputs.swap_remove(index).1)
    }

    pub fn output(&mut self, name: &str) -> ViewMut<'a> {
        self.output_if(name).unwrap_or_else(|| panic!("the job has no output `{name}`"))
    }
}
