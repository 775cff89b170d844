//! The state of a recorder, and what a counting stage adds to it.
