use cuda_replay::{Buffer, Graph, Result, Stream};

fn freeze(stream: &mut Stream, mut outside: Buffer<u32>) -> Result<Graph> {
    Graph::freeze(stream, &mut (), |q, ()| q.fill(&mut outside, 0))
}

fn main() {}
