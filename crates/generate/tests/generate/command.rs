//! The `generate` program, as a user runs it.

use crate::rig::real_model;
use std::io::Read;
use std::process::{Command, Output, Stdio};
use std::{env, fs};
use tempfile::TempDir;

fn generate(arguments: &[&str]) -> Command {
    // A GPU bundle keeps the program one folder above its tests, as cargo does.
    let mut command = Command::new(
        env::current_exe()
            .unwrap()
            .parent()
            .unwrap()
            .with_file_name("generate"),
    );
    command.args(arguments);
    command
}

fn with_model(arguments: &[&str]) -> Command {
    generate(&[&["--model", &real_model()], arguments].concat())
}

fn texts(output: Output) -> (Option<i32>, String, String) {
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code(), out, err)
}

#[test]
fn with_no_gpu_it_says_so_before_any_download() {
    let cache = TempDir::new().unwrap();
    let mut command = generate(&["Hello"]);
    command
        .env("CUDA_VISIBLE_DEVICES", "")
        .env("HF_HOME", cache.path());
    let (status, out, err) = texts(command.output().unwrap());
    assert_eq!((status, out.as_str()), (Some(1), ""));
    assert!(err.contains("needs an NVIDIA GPU"), "{err}");
    assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);
}

#[test]
fn bad_flags_are_named() {
    for flag in ["--batch", "--max-tokens", "--mode"] {
        let (status, _, err) = texts(generate(&[flag, "0", "Hello"]).output().unwrap());
        assert!(status == Some(2) && err.contains(flag), "{err}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn it_answers_several_prompts_in_order() {
    let prompts = [
        "--max-tokens",
        "7",
        "What is the capital of France?",
        "Write a Python function that reverses a string.",
    ];
    let (status, out, err) = texts(with_model(&prompts).output().unwrap());
    assert_eq!(status, Some(0), "{err}");
    assert_eq!(
        out,
        "--- 1 ---\nThe capital of France is Paris.\n--- 2 ---\nHere's a Python function that revers\n"
    );
    assert!(err.contains("tokens/s"), "{err}");
}

#[test]
#[ignore = "needs a GPU"]
fn ctrl_c_stops_it_cleanly() {
    let endless = "1, 2, 3, 4, 5, 6, 7, 8,";
    let mut command = with_model(&[
        "--raw",
        "--max-tokens",
        "8000",
        "--batch",
        "1",
        endless,
        endless,
    ]);
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut [0; 20])
        .unwrap();
    Command::new("sh")
        .args(["-c", &format!("kill -INT {}", child.id())])
        .status()
        .unwrap();
    let (status, out, err) = texts(child.wait_with_output().unwrap());
    assert_eq!(status, Some(130), "{err}");
    assert!(
        out.ends_with('\n') && !out.contains("--- 2 ---") && err.contains("tokens/s"),
        "{err}"
    );
}
