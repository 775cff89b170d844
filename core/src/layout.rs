use crate::limits::{MAX_PACKED_TOKENS, MAX_ROWS, at_most, positive};
use crate::{Error, Result, Spec};

/// Where each expert's rows go. `docs/layouts.md` works an example of each preset.
///
/// A layout fixes only the arrangement; [`Sort`](crate::Sort) takes any mix of outputs with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[must_use]
pub struct Layout {
    /// For backends: where each expert starts.
    #[doc(hidden)]
    pub arrangement: Arrangement,
    /// For backends: whether a token's kth index is `(k << 24) | token` instead of `token · K + k`.
    #[doc(hidden)]
    pub packed_indices: bool,
    /// For backends: whether experts that the map puts elsewhere keep their rows, under the id −1.
    #[doc(hidden)]
    pub keeps_remote: bool,
    length: Length,
}

/// Where each expert's rows start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arrangement {
    /// After the expert before it, on the next multiple of this many rows.
    Blocks(usize),
    /// At its index times this many rows, which is also the most that it can take.
    Masked(usize),
}

/// Engines allocate the arrays themselves, each by its own bound on the padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

    /// The multiple of rows that each expert starts on; `None` in a masked layout.
    pub const fn block_size(&self) -> Option<usize> {
        match self.arrangement {
            Arrangement::Blocks(block) => Some(block),
            Arrangement::Masked(_) => None,
        }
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
        let assignments = tokens.saturating_mul(spec.ids_per_token());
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
                rows.saturating_sub(spec.ids_per_token()).max(least)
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
        self.block_size().map_or(0, |block| rows.div_ceil(block))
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
