//! Logits against those of transformers, which must be installed for `python3`.

use crate::rig::{load, logits, real_model};
use anyhow::Result;
use cuda_replay::bytemuck::{Pod, pod_read_unaligned};
use generate::Folder;
use safetensors::SafeTensors;
use std::fs;
use std::process::Command;
use tempfile::TempDir;

fn values<T: Pod>(tensors: &SafeTensors, name: &str) -> Vec<T> {
    let bytes = tensors.tensor(name).unwrap().data();
    bytes
        .chunks(size_of::<T>())
        .map(pod_read_unaligned)
        .collect()
}

fn relative_error(values: &[f32], exact: &[f32]) -> f32 {
    let error: f32 = values.iter().zip(exact).map(|(a, b)| (a - b).powi(2)).sum();
    (error / exact.iter().map(|b| b * b).sum::<f32>()).sqrt()
}

#[test]
#[ignore = "needs a GPU"]
fn logits_are_as_near_to_float32_as_transformers_own_bfloat16() -> Result<()> {
    let out = TempDir::new()?;
    let mut python = Command::new("python3");
    python
        .args(["-c", include_str!("reference.py")])
        .arg(out.path())
        .arg(real_model());
    let output = python.output()?;
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );

    for name in ["real", "llama-1b", "llama-8b", "odd"] {
        let path = out.path().join(name);
        let source = if name == "real" {
            real_model()
        } else {
            path.display().to_string()
        };
        let (mut stream, model) = load(&Folder::open(&source)?)?;
        let file = fs::read(path.join("reference.safetensors"))?;
        let reference = SafeTensors::deserialize(&file)?;
        let (ids, lengths) = (
            values::<u32>(&reference, "ids"),
            values::<u32>(&reference, "lengths"),
        );
        let contexts: Vec<_> = lengths
            .iter()
            .map(|&length| &ids[..length as usize])
            .collect();

        let vocabulary = model.shape().vocabulary();
        let [exact, rounded] = ["logits", "rounded"].map(|name| values::<f32>(&reference, name));
        let worst = |logits: &[f32]| {
            let rows = logits.chunks(vocabulary).zip(exact.chunks(vocabulary));
            rows.map(|(row, exact)| relative_error(row, exact).abs())
                .max_by(f32::total_cmp)
                .unwrap()
        };
        // One row at a time, two tiles of the fused product, and enough rows for cuBLAS.
        for rows in [1, 11, 72] {
            let mut ours = Vec::new();
            for together in contexts.chunks(rows) {
                ours.extend(logits(&mut stream, &model, together, rows)?.concat());
            }
            let (error, theirs) = (worst(&ours), worst(&rounded));
            println!("{name}, {rows} rows: error {error:.4}; transformers in bfloat16 {theirs:.4}");
            assert!(
                error < 1.25 * theirs,
                "{name}, {rows} rows: {error} against {theirs}"
            );
        }
        assert!(model.cublas_problem().is_none());
    }
    Ok(())
}
