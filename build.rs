//! Generates the driver bindings and compiles the kernels.

fn main() {}
