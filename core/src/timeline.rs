//! Marks on a stream, timed by the device. For the profiler; it may change in any release.
