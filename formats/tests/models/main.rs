//! Quantised checkpoints and GGUF files. Whole blocks are compared with transformers through the command.

mod decoders;
mod dialects;
mod fuzz;
mod gguf;
mod gguf_file;
mod refusals;
mod support;
