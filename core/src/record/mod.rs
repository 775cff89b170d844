//! Recording expert load. `docs/recording.md` is the manual.

mod recording;

pub use recording::{Counts, Pass, PassKind, Recording, TokenRoutes};
