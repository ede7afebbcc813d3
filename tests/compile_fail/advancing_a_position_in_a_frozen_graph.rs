use cuda_replay::{Buffer, Graph, Result, Stream};

fn freeze(stream: &mut Stream, x: &mut Buffer<u32>) -> Result<Graph> {
    let mut position = 0;
    Graph::freeze(stream, x, |q, x| {
        position += 1;
        q.fill(x, position)
    })
}

fn main() {}
