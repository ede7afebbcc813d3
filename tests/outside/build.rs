fn main() {
    cuda_replay_build::Kernels::new()
        .folder("kernels")
        .compile();
}
