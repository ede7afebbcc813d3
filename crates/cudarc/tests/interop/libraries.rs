//! cuBLAS and NCCL in steps and in device loops.

use std::cell::OnceCell;

use cuda_replay::sys::CUstream;
use cuda_replay::{Foreign, Replayer, bf16};
use cuda_replay_cudarc::address;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, result as blas, sys as blas_sys};
use cudarc::driver::CudaSlice;
use cudarc::nccl::{Comm, ReduceOp, result as nccl, sys as nccl_sys};

use crate::loops::on_state;
use crate::rig::*;
use blas_sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use blas_sys::cudaDataType_t::{self, CUDA_R_16BF, CUDA_R_32F};

/// Long enough for cuBLAS to split the sum, for which it wants a workspace.
const DEPTH: usize = 16_384;
const SIDE: i32 = LEN.isqrt() as i32;

/// Adds the product of two `SIDE` by `DEPTH` matrices, both at `a`, to the one at `y`.
fn add_product(handle: &CudaBlas, kind: cudaDataType_t, a: u64, y: u64) -> Outcome {
    let (one, depth) = (std::ptr::from_ref(&1f32).cast(), DEPTH as i32);
    let compute = blas_sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
    let algorithm = blas_sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT;
    #[rustfmt::skip]
    let queued = unsafe {
        blas::gemm_ex(
            *handle.handle(), CUBLAS_OP_T, CUBLAS_OP_N, SIDE, SIDE, depth,
            one, a as _, kind, depth, a as _, kind, depth,
            one, y as _, CUDA_R_32F, SIDE, compute, algorithm,
        )
    };
    Ok(queued?)
}

/// Sorted first, so that it makes the process's first cuBLAS call.
#[test]
#[ignore = "needs a GPU and cuBLAS"]
fn a_first_cublas_call_inside_a_recording_runs_once() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, ..) = rig.native()?;
    let singles = stream.upload(&vec![1f32; SIDE as usize * DEPTH])?;
    let halves = stream.upload(&vec![bf16::ONE; SIDE as usize * DEPTH])?;
    let workspace = stream.alloc::<u8>(32 << 20)?;
    let handle = OnceCell::new();
    for (kind, a) in [
        (CUDA_R_32F, singles.address()),
        (CUDA_R_16BF, halves.address()),
    ] {
        for has_workspace in [false, true] {
            let product = |stream: CUstream, y| {
                let blas = handle.get_or_init(|| CudaBlas::new(rig.wrap(stream)).unwrap());
                let raw = *blas.handle();
                unsafe { blas::set_stream(raw, stream.cast()) }?;
                if has_workspace {
                    let (start, size) = (workspace.address() as _, workspace.len());
                    unsafe { blas_sys::cublasSetWorkspace_v2(raw, start, size) }.result()?;
                }
                add_product(blas, kind, a, y)
            };
            let result = assert_same_every_way(&mut stream, |q, y| on_state(q, y, product))?;
            assert_eq!(result, [12.0 * DEPTH as f32; LEN]);

            let (mut state, mut replayer) = (State::new(&mut stream)?, Replayer::new());
            for _ in 0..4 {
                replayer.check(&mut stream, |q| on_state(q, &mut state.y, product))?;
            }
            assert_eq!(stream.read(&state.y)?, [4.0 * DEPTH as f32; LEN]);
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU and cuBLAS"]
fn cudarcs_cublas_and_one_rank_of_nccl_run_in_the_adapters_steps() -> Outcome {
    let rig = Rig::new()?;
    let stream = rig.replay_stream()?;
    let blas = CudaBlas::new((*stream).clone())?;
    let comm = one_rank(&stream)?;
    let ones = stream.clone_htod(&[1f32; LEN])?;
    let [mut partial, mut total]: [CudaSlice<f32>; 2] =
        [stream.alloc_zeros(LEN)?, stream.alloc_zeros(LEN)?];
    let config = GemmConfig {
        transa: CUBLAS_OP_N,
        transb: CUBLAS_OP_N,
        m: SIDE,
        n: SIDE,
        k: SIDE,
        alpha: 1.0,
        lda: SIDE,
        ldb: SIDE,
        beta: 1.0,
        ldc: SIDE,
    };
    for _ in 0..8 {
        stream.step(|| unsafe {
            let product = Foreign::new("gemm").key(address(&partial));
            stream.foreign(product, || blas.gemm(config, &ones, &ones, &mut partial))?;
            let reduce = Foreign::new("all-reduce").key((address(&partial), address(&total)));
            stream.foreign(reduce, || {
                let reduced = comm.all_reduce(&partial, &mut total, &ReduceOp::Sum);
                reduced.map(drop).map_err(|error| format!("{error:?}"))
            })
        })?;
    }
    assert_eq!(stream.clone_dtoh(&total)?, [8.0 * SIDE as f32; LEN]);
    assert!(stream.stats().hits >= 4, "{:?}", stream.stats());
    Ok(())
}

fn one_rank(stream: &std::sync::Arc<cudarc::driver::CudaStream>) -> Outcome<Comm> {
    let ranks = Comm::from_devices(vec![stream.clone()]).map_err(|error| format!("{error:?}"))?;
    Ok(ranks.into_iter().next().ok_or("no rank")?)
}

/// With one rank NCCL makes a copy, and exchanges nothing.
#[test]
#[ignore = "needs a GPU and NCCL"]
fn one_rank_of_nccl_runs_in_steps_and_in_a_device_loop() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, x, _) = rig.native()?;
    let reduced = stream.alloc::<f32>(LEN)?;
    let mut comm = std::ptr::null_mut();
    let failed = |error| format!("{error:?}");
    unsafe { nccl::comm_init_all(&mut comm, 1, &0) }.map_err(failed)?;
    let reduce = |stream: CUstream, y: u64| {
        let (float, sum) = (
            nccl_sys::ncclDataType_t::ncclFloat32,
            nccl_sys::ncclRedOp_t::ncclSum,
        );
        let to = reduced.address();
        unsafe { nccl::all_reduce(y as _, to as _, LEN, float, sum, comm, stream.cast()) }
            .map_err(failed)?;
        rig.launch_blend(stream, to, y, 0.5)?;
        Ok(rig.launch_blend(stream, x.address(), y, 1.0)?)
    };
    let result = assert_same_every_way(&mut stream, |q, y| on_state(q, y, reduce))?;
    assert_eq!(result, blended([1.0; 12]));
    unsafe { nccl::comm_destroy(comm) }.map_err(failed)?;
    Ok(())
}
