//! Runs a Markov chain with cuBLAS inside a device loop: 200 products in one graph launch.

use cuda_replay::{Arg, Buffer, Condition, Device, Error, Foreign, Graph, Stream, carried};
use cudarc::cublas::{result as blas, sys};

const STATES: usize = 64;
const TRIPS: u32 = 200;

carried! {
    struct Chain {
        now: Buffer<f32>,
        next: Buffer<f32>,
        go: Condition,
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut stream = Stream::new(&Device::new(0)?)?;
    // Each state passes half of its mass to the next one, and half to state 0.
    let mut matrix = vec![0f32; STATES * STATES];
    for (from, column) in matrix.chunks_mut(STATES).enumerate() {
        column[0] += 0.5;
        column[(from + 1) % STATES] += 0.5;
    }
    let matrix = stream.upload(&matrix)?;
    let mut chain = Chain {
        now: stream.upload(&[1.0 / STATES as f32; STATES])?,
        next: stream.alloc(STATES)?,
        go: Condition::new(&mut stream, 1)?,
    };
    // Without a workspace, each call that wants one would get fixed memory of its own.
    let workspace = stream.alloc::<u8>(32 << 20)?;
    let handle = blas::create_handle()?;

    let product = |stream: cuda_replay::sys::CUstream, from: u64, to: u64| {
        let (plain, n, a) = (
            sys::cublasOperation_t::CUBLAS_OP_N,
            STATES as i32,
            matrix.address(),
        );
        // SAFETY: the matrix is `STATES` by `STATES`, and both vectors have `STATES` elements.
        unsafe {
            // Setting the stream resets the workspace, so it comes first.
            blas::set_stream(handle, stream.cast())?;
            sys::cublasSetWorkspace_v2(handle, workspace.address() as _, workspace.len())
                .result()?;
            blas::sgemv(
                handle, plain, n, n, &1.0, a as _, n, from as _, 1, &0.0, to as _, 1,
            )
        }
    };
    let mut graph = Graph::freeze(&mut stream, &mut chain, |q, chain| {
        q.repeat_while(
            TRIPS,
            chain,
            |chain| &mut chain.go,
            |q, chain| {
                let (from, to) = (chain.now.address(), chain.next.address());
                let accesses = [
                    Arg::reads(&matrix),
                    Arg::reads(&chain.now),
                    Arg::writes(&mut chain.next),
                    // Only foreign work uses it, and that keeps program order.
                    Arg::reads(&workspace),
                ];
                let call = Foreign::new("sgemv").touching(&accesses);
                // SAFETY: the call goes to the stream that it is given, and touches what it declares.
                unsafe {
                    q.foreign(call, |stream| {
                        product(stream, from, to).map_err(Error::other)
                    })
                }?;
                q.copy(&mut chain.now, &chain.next)?;
                chain.go.set(q, 1)
            },
        )
    })?;
    graph.launch(&mut stream, &mut chain)?;

    let settled = stream.read(&chain.now)?;
    println!("after {TRIPS} products: {:?} ...", &settled[..4]);
    let mut halves = settled.iter().zip(1..=4);
    assert!(halves.all(|(mass, power)| (mass - 0.5f32.powi(power)).abs() < 1e-5));
    // SAFETY: its work is done, and the graph is not launched again.
    Ok(unsafe { blas::destroy_handle(handle) }?)
}
