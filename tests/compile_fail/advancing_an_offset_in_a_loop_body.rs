use cuda_replay::{Condition, Queue, Result};

fn step(q: &mut Queue, go: &mut Condition) -> Result<()> {
    let mut offset = 0;
    q.repeat_while(8, go, |go| go, |q, go| {
        offset += 4;
        go.set(q, offset)
    })
}

fn main() {}
