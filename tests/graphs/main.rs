//! Graphs mean what eager launches mean. These tests need a GPU of compute capability 9.0 or later.
//!
//! A test named `control_*` makes a mistake on the raw driver and asserts that it shows, which
//! proves that the tests beside it could fail on this GPU.
//!
//! `CUDA_REPLAY_TEST_DIVISOR=100` makes the long tests 100 times shorter. Under compute-sanitizer,
//! set it, give the tool `--report-api-errors no`, and pass `--skip control_ --skip flat --skip
//! limits:: --skip scratch_memory --skip pipeline_stage`: the tool runs one kernel at a time, and
//! has memory of its own.

mod branches;
mod checking;
mod crowding;
mod driver;
mod explain;
mod frozen;
mod host_state;
mod indirect;
mod lifetimes;
mod limits;
mod loops;
mod misuse;
mod modules;
mod programmatic;
mod random;
mod replayer;
mod soak;
mod streams;
mod support;
mod temporaries;
mod uploads;
