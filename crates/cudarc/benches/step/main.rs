//! The `step/` and `loop/` cases.

fn main() {}
