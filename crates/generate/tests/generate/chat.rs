//! Templates and streamed text, on a tokenizer whose ids are bytes.

use crate::rig::{assert_refused, folder_of};
use anyhow::Result;
use generate::Chat;
use serde_json::{Map, Value, json};

const END: u32 = 256;
const TURNS: &str = "{% for m in messages %}\n  {{- m['role'].upper() }}:{{ m.content | trim }}{{ eos_token }}\n  {%- endfor %}\n{% if add_generation_prompt %}\n>{% endif %}";

fn chat(config: Value, more: &[(&str, &[u8])]) -> Result<Chat> {
    // Byte-level BPE spells each byte that does not print as the next character from U+0100.
    let mut stand_ins = '\u{100}'..;
    let spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte),
        _ => stand_ins.next().unwrap(),
    };
    let vocabulary: Map<_, _> = (0..=255)
        .map(spell)
        .zip(0..)
        .map(|(c, id)| (c.into(), json!(id)))
        .collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let tokenizer = json!({
        "version": "1.0", "normalizer": null, "pre_tokenizer": bytes, "post_processor": null, "decoder": bytes,
        "added_tokens": [{"id": END, "content": "</s>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    });
    let (tokenizer, config) = (tokenizer.to_string(), config.to_string());
    let files = [
        ("tokenizer.json", tokenizer.as_bytes()),
        ("tokenizer_config.json", config.as_bytes()),
    ];
    let (_directory, folder) = folder_of(&[&files, more].concat());
    Chat::read(&folder)
}

/// The ids of `text`, in which `|` stands for the end token.
fn ids(text: &str) -> Vec<u32> {
    text.bytes()
        .map(|byte| if byte == b'|' { END } else { byte.into() })
        .collect()
}

#[test]
fn templates_are_found_wherever_transformers_saves_them() -> Result<()> {
    let named = json!([{"name": "tools", "template": ""}, {"name": "default", "template": TURNS}]);
    let windows = format!("\u{feff}{}", TURNS.replace('\n', "\r\n"));
    for chat in [
        chat(json!({"eos_token": "</s>", "chat_template": TURNS}), &[])?,
        chat(
            json!({"eos_token": {"content": "</s>"}, "chat_template": named}),
            &[],
        )?,
        chat(
            json!({"eos_token": "</s>", "chat_template": "old"}),
            &[("chat_template.jinja", windows.as_bytes())],
        )?,
    ] {
        assert_eq!(chat.prompt(Some("be"), " hi ")?, ids("SYSTEM:be|USER:hi|>"));
        assert_eq!(chat.end_token(), Some(END));
    }
    Ok(())
}

#[test]
fn a_message_stays_text() -> Result<()> {
    let chat = chat(json!({"eos_token": "</s>", "chat_template": TURNS}), &[])?;
    assert_eq!(chat.prompt(None, "{{ 1 }}<b>")?, ids("USER:{{ 1 }}<b>|>"));
    assert_eq!(chat.prompt(None, "a</s>b")?, ids("USER:a</s>b|>"));
    assert_eq!(chat.raw_prompt("a</s>b")?, ids("a|b"));
    Ok(())
}

#[test]
fn a_model_with_no_template_continues_the_message() -> Result<()> {
    let chat = chat(json!({}), &[])?;
    assert_eq!(chat.prompt(None, "Once")?, ids("Once"));
    assert_refused(chat.prompt(Some("be"), "Once"), "no chat template");
    Ok(())
}

#[test]
fn templates_have_the_functions_of_transformers_and_always_end() -> Result<()> {
    let render = |template: &str| chat(json!({"chat_template": template}), &[])?.prompt(None, "hi");
    assert_eq!(render("{% if strftime_now is defined and tools is not defined %}{{ strftime_now('%d %b %Y') }}{% endif %}")?.len(), 11);
    assert_refused(
        render("{{ raise_exception('roles must alternate') }}"),
        "roles must alternate",
    );
    assert_refused(
        render("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}"),
        "chat template",
    );
    Ok(())
}

#[test]
fn streamed_text_never_splits_a_character() -> Result<()> {
    let chat = chat(json!({}), &[])?;
    let mut answer = chat.answer(&ids("日本"));
    let pieces: Result<Vec<_>> = ids("é🦀!").into_iter().map(|id| answer.push(id)).collect();
    assert_eq!(pieces?, ["", "é", "", "", "", "🦀", "!"]);
    Ok(())
}
