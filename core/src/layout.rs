use crate::limits::{MAX_PACKED_TOKENS, MAX_ROWS, at_most, positive};
use crate::{Error, Result, Spec};

/// Where each expert's rows go. `docs/layouts.md` works an example of each preset.
///
/// A layout fixes only the arrangement; [`Sort`](crate::Sort) takes any mix of outputs with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// Where each expert starts.
    pub arrangement: Arrangement,
    /// Whether sorted indices are `(slot << 24) | token` instead of `token · slots + slot`.
    pub packed_indices: bool,
    /// Whether experts that the expert map puts elsewhere keep their rows, under the id −1.
    pub keeps_remote: bool,
    length: Length,
}

/// Where each expert's rows start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrangement {
    /// After the expert before it, on the next multiple of this many rows.
    Blocks(usize),
    /// At its index times this many rows, which is also the most that it can take.
    Masked(usize),
}

/// Engines allocate the arrays themselves, each by its own bound on the padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Length {
    WholeBlocks,
    Vllm,
    Aiter,
}

impl Layout {
    const fn new(arrangement: Arrangement, length: Length) -> Self {
        Self { arrangement, packed_indices: false, keeps_remote: false, length }
    }

    /// Rows grouped by expert with no padding, as candle and vLLM's permute have them.
    pub const fn sorted() -> Self {
        Self::contiguous(1)
    }

    /// As vLLM's and SGLang's `moe_align_block_size` have them.
    pub const fn aligned(block: usize) -> Self {
        Self::new(Arrangement::Blocks(block), Length::Vllm)
    }

    /// As aiter's `moe_sorting` has them.
    pub const fn aiter(block: usize) -> Self {
        Self { packed_indices: true, ..Self::new(Arrangement::Blocks(block), Length::Aiter) }
    }

    /// Each expert starts on a multiple of `block`, as DeepGEMM's contiguous GEMM needs.
    pub const fn contiguous(block: usize) -> Self {
        Self::new(Arrangement::Blocks(block), Length::WholeBlocks)
    }

    /// `max_rows` rows for each expert, as DeepGEMM's masked GEMM needs.
    pub const fn masked(max_rows: usize) -> Self {
        Self::new(Arrangement::Masked(max_rows), Length::WholeBlocks)
    }

    /// Keeps the rows of other devices' experts, as vLLM does by default. Counts and offsets are
    /// then by global id.
    pub const fn keep_remote(self) -> Self {
        Self { keeps_remote: true, ..self }
    }

    /// Entries in the counts; the offsets have one more.
    pub fn experts(&self, spec: &Spec) -> usize {
        match spec.local_experts {
            Some(local) if !self.keeps_remote => local,
            _ => spec.computed_experts(),
        }
    }

    /// Rows that `tokens` tokens can need, padding included: the length of every per-row output.
    pub fn rows(&self, spec: &Spec, tokens: usize) -> Result<usize> {
        let assignments = tokens.saturating_mul(spec.slots());
        at_most("the number of assignments (tokens × top_k)", assignments, MAX_ROWS)?;
        if self.packed_indices {
            at_most("the number of tokens with packed indices", tokens, MAX_PACKED_TOKENS)?;
        }
        let (experts, all) = (self.experts(spec), spec.computed_experts());
        let least = self.rows_for(assignments, experts)?;
        let rows = match (self.arrangement, self.length) {
            (Arrangement::Blocks(block), Length::Vllm) => padded(assignments, all, block),
            (Arrangement::Blocks(block), Length::Aiter) => {
                let rows = assignments.saturating_add(all.saturating_mul(block));
                rows.saturating_sub(spec.slots()).max(least)
            }
            _ => least,
        };
        at_most(PADDED_ROWS, rows, MAX_ROWS)?;
        Ok(rows)
    }

    /// Entries in the block ids; a masked layout has none.
    pub fn blocks(&self, spec: &Spec, tokens: usize) -> Result<usize> {
        Ok(self.blocks_in(self.rows(spec, tokens)?))
    }

    /// For backends: the blocks that `rows` rows make.
    #[doc(hidden)]
    pub fn blocks_in(&self, rows: usize) -> usize {
        match self.arrangement {
            Arrangement::Blocks(block) => rows.div_ceil(block),
            Arrangement::Masked(_) => 0,
        }
    }

    /// The fewest rows that hold any spread of `assignments` over `experts`.
    pub(crate) fn rows_for(&self, assignments: usize, experts: usize) -> Result<usize> {
        let rows = match self.arrangement {
            Arrangement::Blocks(block) => {
                positive("block", block)?;
                at_most("the block size", block, MAX_ROWS)?;
                padded(assignments, experts, block) / block * block
            }
            Arrangement::Masked(_) if self.keeps_remote => {
                return Err(Error::invalid("layout", "is masked, so it cannot keep remote rows"));
            }
            Arrangement::Masked(max_rows) => {
                positive("max_rows", max_rows)?;
                at_most("max_rows", max_rows, MAX_ROWS)?;
                experts.saturating_mul(max_rows)
            }
        };
        at_most(PADDED_ROWS, rows, MAX_ROWS)?;
        Ok(rows)
    }
}

const PADDED_ROWS: &str = "the number of rows with their padding";

/// Only an expert that has a row is padded.
fn padded(assignments: usize, experts: usize, block: usize) -> usize {
    assignments.saturating_add(experts.min(assignments).saturating_mul(block - 1))
}
