//! From a user's words to a prompt's tokens, and from an answer's tokens back to text.

use crate::Folder;
use anyhow::{Context, Result, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, context};
use serde_json::Value;
use tokenizers::{DecodeOptions, DecodeStream, EncodeOptions, Tokenizer};

/// Instructions that a template may run, so that a damaged one ends.
const TEMPLATE_FUEL: u64 = 1_000_000;

/// A model's tokenizer and chat template.
pub struct Chat {
    tokenizer: Tokenizer,
    template: Option<String>,
    /// `tokenizer_config.json`.
    config: Value,
}

impl Chat {
    /// Reads `tokenizer.json`, and the template in `chat_template.jinja` or `tokenizer_config.json`.
    pub fn read(folder: &Folder) -> Result<Self> {
        let file = "tokenizer.json";
        let json = folder.text(file)?.with_context(|| folder.lacks(file))?;
        let tokenizer = tokenizers::from_str(&json)
            .map_err(anyhow::Error::from_boxed)
            .with_context(|| folder.damaged(file))?;
        let config: Value = folder.json("tokenizer_config.json")?.unwrap_or_default();
        let template = match folder.text("chat_template.jinja")? {
            // Python's Jinja reads every kind of line ending as a line feed.
            Some(template) => Some(template.replace("\r\n", "\n")),
            None => default_template(&config["chat_template"]),
        };
        Ok(Self {
            tokenizer,
            template,
            config,
        })
    }

    /// The token that ends a turn, if the tokenizer names one.
    pub fn end_token(&self) -> Option<u32> {
        self.tokenizer.token_to_id(self.special_token("eos_token")?)
    }

    /// The tokens of `text` for the model to continue, with no template.
    pub fn raw_prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, EncodeOptions::default())
    }

    /// The tokens that ask the model to answer `message`. A model with no template continues it.
    pub fn prompt(&self, system: Option<&str>, message: &str) -> Result<Vec<u32>> {
        let Some(template) = &self.template else {
            anyhow::ensure!(
                system.is_none(),
                "the model has no chat template to hold a system message"
            );
            return self.raw_prompt(message);
        };
        let render = |message| {
            self.render(template, system, message)
                .context("the chat template failed")
        };
        let markup = |text: &str| self.encode(text, EncodeOptions::no_specials());
        let words = self.encode(
            message,
            EncodeOptions::no_specials().with_encode_special_tokens(true),
        )?;
        if words == markup(message)? {
            return markup(&render(message)?);
        }
        // The message spells out a special token, which must not end its turn.
        let marker = "\u{e000}";
        let frame = render(marker)?;
        let (before, after) = frame
            .rsplit_once(marker)
            .context("the chat template drops the message")?;
        Ok([markup(before)?, words, markup(after)?].concat())
    }

    /// Starts turning the tokens that follow `prompt` into text.
    pub fn answer(&self, prompt: &[u32]) -> Answer {
        // Some tokenizers space a word by what came before it.
        let context = prompt[prompt.len().saturating_sub(4)..].to_vec();
        Answer(
            self.tokenizer
                .decode_stream(context, DecodeOptions::default()),
        )
    }

    fn encode(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let options = options.without_padding().without_truncation();
        let encodings = self.tokenizer.encode(text, &options).wait();
        let encodings =
            encodings.map_err(|error| anyhow!("cannot tokenize the prompt: {error}"))?;
        Ok(encodings
            .iter()
            .flat_map(|encoding| encoding.ids())
            .copied()
            .collect())
    }

    fn special_token(&self, name: &str) -> Option<&str> {
        let token = &self.config[name];
        token.as_str().or(token["content"].as_str())
    }

    /// Renders with the options and functions that transformers gives a template.
    fn render(&self, template: &str, system: Option<&str>, message: &str) -> Result<String> {
        let mut jinja = Environment::new();
        jinja.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()?,
        );
        jinja.set_fuel(Some(TEMPLATE_FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        let failure = |problem: String| minijinja::Error::new(ErrorKind::InvalidOperation, problem);
        jinja.add_function("raise_exception", move |problem: String| {
            Err::<(), _>(failure(problem))
        });
        jinja.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now())
                .map_err(|error| failure(error.to_string()))
        });
        for name in ["bos_token", "eos_token", "pad_token", "unk_token"] {
            jinja.add_global(
                name,
                self.special_token(name).unwrap_or_default().to_owned(),
            );
        }
        let turns = system
            .map(|system| ("system", system))
            .into_iter()
            .chain([("user", message)]);
        let messages: Vec<_> = turns
            .map(|(role, content)| context!(role, content))
            .collect();
        Ok(jinja.render_str(template, context!(messages, add_generation_prompt => true))?)
    }
}

/// The one template, or the one named `default` in a list.
fn default_template(templates: &Value) -> Option<String> {
    let template = match templates.as_array() {
        Some(list) => &list.iter().find(|entry| entry["name"] == "default")?["template"],
        None => templates,
    };
    template.as_str().map(str::to_owned)
}

/// An answer's text, as its tokens arrive.
pub struct Answer(DecodeStream);

impl Answer {
    /// The text that `token` completes. Part of a character is held back until the rest arrives.
    pub fn push(&mut self, token: u32) -> Result<String> {
        let text = self.0.step(&[token]).map_err(anyhow::Error::from_boxed)?;
        Ok(text.unwrap_or_default())
    }
}
