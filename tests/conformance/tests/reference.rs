//! The suite on the reference. Comparing it with itself shows little, but the guards, the stated
//! results, the f64 bounds and the invariance cases hold it to more than that.

use moeity_conformance::Target;

moeity_conformance::tests!([Target::new(|_| Ok(moeity_core::reference::backend()))]);
