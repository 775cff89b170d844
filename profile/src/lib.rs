//! Spans, traces and their analysis for moeity.
