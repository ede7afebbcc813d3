//! Configurations and checkpoints as they come, and as they come damaged.

use crate::rig::{assert_refused, folder_of};
use anyhow::Result;
use generate::{Checkpoint, Defaults, Folder, Shape};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

fn config(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 100, "hidden_size": 256, "intermediate_size": 512,
        "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 16,
    });
    config
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    config
}

fn shape(changes: Value) -> Result<Shape> {
    Shape::from_config(&config(changes))
}

fn shard(name: &str, bytes: &[u8]) -> Vec<u8> {
    let tensor = TensorView::new(Dtype::F16, vec![bytes.len() / 2], bytes).unwrap();
    safetensors::serialize([(name, tensor)], None).unwrap()
}

#[test]
fn old_and_new_rope_spellings_agree() -> Result<()> {
    let scaling = |key: &str| json!({key: "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192});
    let mut parameters = scaling("rope_type");
    parameters["rope_theta"] = 500_000.into();
    let new = shape(json!({"rope_parameters": parameters}))?;
    for key in ["type", "rope_type"] {
        assert_eq!(
            shape(json!({"rope_theta": 5e5, "rope_scaling": scaling(key)}))?,
            new
        );
    }
    assert_ne!(
        shape(json!({"rope_theta": 5e5, "rope_scaling": null}))?,
        new
    );
    Ok(())
}

#[test]
fn unsupported_models_are_refused_by_field() {
    for (field, value) in [
        ("model_type", json!("gpt2")),
        ("hidden_act", json!("gelu")),
        ("attention_bias", json!(true)),
        ("quantization_config", json!({"bits": 4})),
        ("head_dim", json!(80)),
        ("num_key_value_heads", json!(3)),
        ("num_attention_heads", json!(0)),
        ("hidden_size", json!(u64::MAX)),
        ("intermediate_size", json!(100)),
        ("rope_theta", json!(0)),
    ] {
        assert_refused(shape(json!({field: value})), field);
    }
    assert_refused(
        shape(json!({"rope_scaling": {"rope_type": "yarn"}})),
        "yarn",
    );
    assert_refused(
        shape(json!({"rope_scaling": {"rope_type": "llama3"}})),
        "factor",
    );
}

#[test]
fn a_prompt_must_leave_room_for_an_answer() -> Result<()> {
    let shape = shape(json!({}))?;
    assert_eq!(shape.answer_limit(&[1; 10], 100)?, 6);
    assert_refused(shape.answer_limit(&[1; 16], 100), "16 tokens");
    assert_refused(shape.answer_limit(&[], 100), "empty");
    assert_refused(shape.answer_limit(&[100], 100), "token 100");
    Ok(())
}

#[test]
fn a_config_saved_on_windows_reads_the_same() -> Result<()> {
    let text = format!("\u{feff}{:#}", config(json!({}))).replace('\n', "\r\n");
    let (_directory, folder) = folder_of(&[("config.json", text.as_bytes())]);
    assert_eq!(Shape::read(&folder)?, shape(json!({}))?);
    Ok(())
}

#[test]
fn missing_and_damaged_files_are_named() {
    assert_refused(Folder::open("./no/such/folder"), "neither a folder");
    let (_directory, empty) = folder_of(&[]);
    assert_refused(Shape::read(&empty), "has no config.json");
    assert_refused(Checkpoint::open(&empty), "has no model.safetensors");
    let (_directory, cut) = folder_of(&[("config.json", b"{\"model_type\": ")]);
    assert_refused(Shape::read(&cut), "cannot read config.json");

    let whole = shard("a", &[0; 64]);
    let index = "model.safetensors.index.json";
    let cases: [(&str, &[u8], &str); 5] = [
        ("model.safetensors", &whole[..whole.len() - 1], "cut short"),
        ("model.safetensors", b"", "cut short"),
        (
            "model.safetensors",
            b"version https://git-lfs.github.com/spec/v1",
            "git lfs pull",
        ),
        (
            index,
            br#"{"weight_map": {"a": "2.safetensors"}}"#,
            "has no 2.safetensors",
        ),
        (index, br#"{"weight_map": {"a": "../a"}}"#, "outside"),
    ];
    for (name, contents, words) in cases {
        let (_directory, folder) = folder_of(&[(name, contents)]);
        assert_refused(Checkpoint::open(&folder), words);
    }
}

#[test]
fn tensors_are_found_across_shards() -> Result<()> {
    let index = json!({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).to_string();
    let (_directory, folder) = folder_of(&[
        ("model.safetensors.index.json", index.as_bytes()),
        ("1.safetensors", &shard("a", &[1, 2])),
        ("2.safetensors", &shard("b", &[3, 4, 5, 6])),
    ]);
    let checkpoint = Checkpoint::open(&folder)?;
    assert_eq!(checkpoint.tensor("a", &[1])?, (Dtype::F16, &[1, 2][..]));
    assert_eq!(
        checkpoint.tensor("b", &[2])?,
        (Dtype::F16, &[3, 4, 5, 6][..])
    );
    assert_refused(checkpoint.tensor("b", &[3]), "b has shape [2]");
    assert_refused(checkpoint.tensor("c", &[1]), "lack c");
    Ok(())
}

#[test]
fn the_generation_config_overrides_the_models() -> Result<()> {
    let model = ("config.json", &br#"{"eos_token_id": 2}"#[..]);
    let (_directory, bare) = folder_of(&[model]);
    let defaults = Defaults::read(&bare)?;
    assert_eq!((defaults.stop_tokens, defaults.do_sample), (vec![2], false));

    let generation = br#"{"eos_token_id": [7, 8], "do_sample": true, "top_p": 0.9}"#;
    let (_directory, folder) = folder_of(&[model, ("generation_config.json", generation)]);
    let defaults = Defaults::read(&folder)?;
    assert_eq!(
        (defaults.stop_tokens, defaults.do_sample),
        (vec![7, 8], true)
    );
    assert_eq!(
        (defaults.sampling.top_p, defaults.sampling.top_k),
        (0.9, 50)
    );
    Ok(())
}
