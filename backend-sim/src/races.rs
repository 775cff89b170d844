//! Tells ThreadSanitizer what is concurrent on a GPU. In other builds it does nothing.

#[cfg(sanitizer = "thread")]
mod watched;

#[cfg(not(sanitizer = "thread"))]
pub use unwatched::*;
#[cfg(sanitizer = "thread")]
pub use watched::*;

#[cfg(not(sanitizer = "thread"))]
mod unwatched {
    pub fn ignore(_start: usize, _bytes: usize) {}

    #[derive(Default)]
    pub struct Races {}

    impl Races {
        pub fn begin_launch(&mut self, _blocks: u32, _threads: usize) {}
        pub fn begin_block(&mut self) {}
        #[inline]
        pub fn enter(&self, _thread: usize) {}
        #[inline]
        pub fn leave(&self) {}
        pub fn barrier(&self, _threads: std::ops::Range<usize>) {}
        pub fn end_launch(&mut self) {}
        pub fn synchronize(&self) {}
    }
}
