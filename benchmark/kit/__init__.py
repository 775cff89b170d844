"""Checks and times moeity on a machine that has a card and PyTorch, but no Rust and no network."""
