use cuda_replay::{Buffer, carried};

carried! {
    struct State {
        x: Buffer<f32>,
        position: u32,
    }
}

fn main() {}
