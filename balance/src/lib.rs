//! Load statistics and the placement planner of moeity.
