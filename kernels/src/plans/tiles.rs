//! From a matrix product's size to its kernel and grid.

use super::Grid;
use crate::constants::{STAGE_WEIGHTS, TEAM, TILE_ROWS};
use crate::{Family, Kernel, Target, Vendor};

/// The rows of weights and of tokens in a tile, for each variant of the tiled families.
const TILES: [[usize; 2]; 3] = [[32, 16], [64, 64], [128, 128]];
const THREADS: usize = 256;
/// About what is resident. More would only repeat the walk over the experts.
const SCALAR_BLOCKS_PER_PROCESSOR: usize = 4;
/// Many times what is resident, so that the hardware evens out the load. Blocks beyond the last tile do little.
const TILED_BLOCKS_PER_PROCESSOR: usize = 32;

/// How weights are multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// In f32.
    Scalars,
    /// On matrix cores, as they are.
    Floats,
    /// On matrix cores, after decoding.
    Decoded,
}

impl Method {
    /// Those that the target has: none, if they need matrix cores that it lacks.
    pub fn kernels_on(self, target: Target) -> Vec<Kernel> {
        let variants = if self == Self::Scalars { 1 } else { TILES.len() };
        let kernels = (0..variants).map(|variant| self.family().variant(variant));
        kernels.filter(|kernel| kernel.exists_on(target)).collect()
    }

    fn family(self) -> Family {
        match self {
            Self::Scalars => Family::Multiply,
            Self::Floats => Family::Gemm,
            Self::Decoded => Family::DecodingGemm,
        }
    }
}

/// What the host knows of a grouped product. Each expert's count is on the device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Problem {
    pub method: Method,
    pub experts: usize,
    /// Of one expert, the gate's included.
    pub weight_rows: usize,
    /// Of all experts, padding included.
    pub rows: usize,
    /// The tokens that the rows are copies of, which one expert seldom has more than.
    pub tokens: usize,
}

/// How a [`Problem`] is launched. It has no bearing on the result's bits.
#[derive(Clone, Copy, Debug)]
pub(super) struct Configuration {
    pub kernel: Kernel,
    pub grid: Grid,
    pub weight_tiles: usize,
    pub most_token_tiles: usize,
}

impl Problem {
    pub fn configure(&self, target: Target, processors: usize) -> Configuration {
        let variant = match self.method {
            Method::Scalars => 0,
            Method::Floats if self.tokens <= TILES[0][1] => 0,
            // Small tiles leave most waves of a decoding block waiting, which is worth it only to have more blocks.
            _ if self.tokens <= TILES[0][1] && self.tiles(TILES[1]) < 4 * processors => 0,
            // Large tiles multiply faster, but only if there are enough of them for all processors.
            _ if self.rows <= self.experts * TILES[1][1] || self.tiles(TILES[2]) < processors => 1,
            _ => 2,
        };
        let kernel = self.method.family().variant(variant);
        let tile = if self.method == Method::Scalars { [2, TILE_ROWS] } else { TILES[variant] };
        let grid = if self.method == Method::Scalars {
            let blocks = self
                .tiles(tile)
                .div_ceil(THREADS / TEAM)
                .min(processors * SCALAR_BLOCKS_PER_PROCESSOR);
            Grid { blocks, threads: THREADS, shared_bytes: 0 }
        } else {
            // As in `gemm/tile.h`.
            let (stages, threads) = match (target.vendor(), self.method) {
                (Vendor::Amd, _) => (1, THREADS),
                (_, Method::Floats) => (3, THREADS / 2),
                _ => (2, THREADS),
            };
            let shared_bytes =
                stages * (tile[0] + tile[1]) * (STAGE_WEIGHTS / tile[0]) * size_of::<u16>();
            Grid {
                blocks: self.tiles(tile).min(processors * TILED_BLOCKS_PER_PROCESSOR),
                threads,
                shared_bytes,
            }
        };
        Configuration {
            kernel,
            grid,
            weight_tiles: self.weight_rows.div_ceil(tile[0]),
            most_token_tiles: self.most_token_tiles(tile[1]),
        }
    }

    /// Each expert may end with a tile of one row.
    fn most_token_tiles(&self, tile_rows: usize) -> usize {
        self.rows.min((self.rows + self.experts * (tile_rows - 1)) / tile_rows)
    }

    fn tiles(&self, [weights, tokens]: [usize; 2]) -> usize {
        self.weight_rows.div_ceil(weights) * self.most_token_tiles(tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_follow_the_batch_and_take_the_shared_memory_of_the_catalog() {
        for target in ["sm_90", "gfx942", "gfx1201"].map(|name| name.parse().unwrap()) {
            for method in [Method::Floats, Method::Decoded] {
                for (tokens, variant) in
                    [(1, 0), (2, 0), (17, 1), (1024, 1), (1025, 2), (32_768, 2)]
                {
                    let problem = Problem {
                        method,
                        experts: 128,
                        weight_rows: 1536,
                        rows: 8 * tokens,
                        tokens,
                    };
                    let Configuration { kernel, grid, .. } = problem.configure(target, 132);
                    assert_eq!(kernel, method.family().variant(variant), "{problem:?}");
                    assert_eq!(
                        grid.shared_bytes,
                        kernel.shared_bytes_on(target) as usize,
                        "{problem:?}"
                    );
                }
            }
        }
    }
}
