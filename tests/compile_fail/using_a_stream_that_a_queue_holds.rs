use cuda_replay::{Buffer, Replayer, Result, Stream};

fn beside_an_eager_queue(mut stream: Stream, x: &mut Buffer<u32>) -> Result<()> {
    let mut q = stream.queue();
    stream.write(&mut *x, &[1])?;
    q.fill(x, 2)
}

fn inside_a_step(mut stream: Stream, x: &mut Buffer<u32>) -> Result<Vec<u32>> {
    Replayer::new().run(&mut stream, |q| {
        q.fill(&mut *x, 1)?;
        stream.read(&*x)
    })
}

fn main() {}
