"""The parts of `moeity.transformers`."""
