//! `moeity report`.
