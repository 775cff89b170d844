//! `moeity plan`.
