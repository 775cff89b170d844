//! The work that is timed: passes that each take other tokens and another layer's weights.

use moeity::DType::{BF16, F32, I32, U8, U32};
use moeity::{
    Buffer, ExpertBatch, Experts, Forward, GatedMlp, Gather, Layer, Layout, Moe, Projection,
    Result, RouteInput, RowIndex, Shape, Sort, Spec, Stream, View, ViewMut,
};

/// A batch's tokens, with what the sort makes of them.
struct Pass<'a> {
    input: View<'a>,
    sorted: Buffer,
}

pub struct Passes<'a> {
    stream: &'a Stream,
    spec: Spec,
    gate: Projection<'a>,
    layer: Layer,
    passes: Vec<Pass<'a>>,
    /// The counts, the offsets and the indices.
    sorted_shapes: [Shape; 3],
}

impl<'a> Passes<'a> {
    /// Routes and sorts each run of `tokens` rows of `pool`.
    pub fn new(
        stream: &'a Stream,
        spec: Spec,
        gate: View<'a>,
        pool: View<'a>,
        tokens: usize,
    ) -> Result<Self> {
        let layer = Layer::local(stream, &spec, Layout::sorted(), (BF16, tokens, pool.cols()))?;
        let moe = Moe::plan(stream.backend(), &spec)?;
        let gate = Projection::new(stream.backend(), gate)?;
        let (experts, slots) = (spec.experts, spec.ids_per_token());
        let sorted_shapes = [experts, experts + 1, layer.max_rows()?].map(|len| (U32, 1, len));
        let route_shapes = [
            (F32, tokens, experts),
            (I32, tokens, slots),
            (F32, tokens, slots),
            (U8, 1, moe.sort_scratch_bytes(tokens)),
        ];
        let mut routes = Buffer::new(stream, Buffer::bytes_for(&route_shapes))?;
        let pass = |number| {
            let input = moeity_workloads::batch(pool, number, tokens)?;
            let mut sorted = Buffer::new(stream, Buffer::bytes_for(&sorted_shapes))?;
            let [counts, offsets, indices] = sorted.split(sorted_shapes)?;
            let [mut logits, ids, weights, scratch] = routes.split(route_shapes)?;
            gate.run(stream, input, logits.reborrow())?;
            let sort = Sort::new(Layout::sorted()).counts(counts).offsets(offsets);
            let sort = sort.indices(indices).scratch(scratch);
            moe.route_and_sort(stream, &RouteInput::new(logits.into_view()), ids, weights, sort)?;
            Ok(Pass { input, sorted })
        };
        let passes = (0..pool.rows() / tokens).map(pass).collect::<Result<_>>()?;
        Ok(Self { stream, spec, gate, layer, passes, sorted_shapes })
    }

    /// The experts that have a row, on average.
    pub fn experts_hit(&mut self) -> Result<f64> {
        let mut hit = 0;
        for pass in &mut self.passes {
            let [counts, ..] = pass.sorted.split(self.sorted_shapes)?;
            hit += self.stream.read::<u32>(counts.as_view())?.iter().filter(|&&it| it > 0).count();
        }
        Ok(hit as f64 / self.passes.len() as f64)
    }

    /// The input of the last pass, and the token of each of its rows.
    pub fn last(&mut self) -> Result<(View<'a>, Vec<usize>)> {
        let last = self.passes.last_mut().expect("a pool has a batch");
        let [.., indices] = last.sorted.split(self.sorted_shapes)?;
        let token = |index| index as usize / self.spec.ids_per_token();
        let indices = self.stream.read::<u32>(indices.as_view())?;
        Ok((last.input, indices.into_iter().map(token).collect()))
    }

    /// Queues every pass through the experts alone, which gather their rows.
    pub fn experts(&mut self, layers: &mut [GatedMlp<'_>], mut rows: ViewMut<'_>) -> Result<()> {
        for (number, pass) in self.passes.iter_mut().enumerate() {
            let [counts, offsets, indices] =
                pass.sorted.split(self.sorted_shapes)?.map(ViewMut::into_view);
            let index = RowIndex::new(Layout::sorted(), counts, offsets);
            let gather = Gather::new(indices, self.spec.ids_per_token());
            let batch = ExpertBatch::gathered(pass.input, gather, rows.reborrow(), index);
            layers[number % layers.len()].run(self.stream, batch)?;
        }
        Ok(())
    }

    /// Queues every pass through a whole layer, from the gate to the combined output.
    pub fn layers(&mut self, layers: &mut [GatedMlp<'_>], mut output: ViewMut<'_>) -> Result<()> {
        for (number, pass) in self.passes.iter().enumerate() {
            let forward = Forward::new(pass.input, &self.gate, output.reborrow());
            self.layer.forward(self.stream, forward, &mut layers[number % layers.len()])?;
        }
        Ok(())
    }
}
