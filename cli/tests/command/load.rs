//! `moeity load`.
