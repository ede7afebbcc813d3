//! The preprocessor's output as token trees, less the system's and the toolkit's headers.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// An identifier, a keyword or a number.
    Word(String),
    /// A string or character literal.
    Quoted(String),
    Punct(char),
    /// The opening bracket, and what it encloses.
    Group(char, Vec<Token>),
}

impl Token {
    pub fn word(&self) -> Option<&str> {
        match self {
            Token::Word(word) => Some(word),
            _ => None,
        }
    }

    pub fn is(&self, word: &str) -> bool {
        self.word() == Some(word)
    }

    pub fn group(&self, open: char) -> Option<&[Token]> {
        match self {
            Token::Group(bracket, inner) if *bracket == open => Some(inner),
            _ => None,
        }
    }
}

/// Shows tokens as C++, for messages.
pub struct Spelled<'a>(pub &'a [Token]);

impl fmt::Display for Spelled<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, token) in self.0.iter().enumerate() {
            let after_word = index > 0
                && matches!(
                    self.0[index - 1],
                    Token::Word(_) | Token::Punct('*' | '>' | ',' | '&')
                );
            match token {
                Token::Word(word) if after_word => write!(f, " {word}")?,
                Token::Word(text) | Token::Quoted(text) => f.write_str(text)?,
                Token::Punct(mark) => write!(f, "{mark}")?,
                Token::Group('(', inner) => write!(f, "({})", Spelled(inner))?,
                Token::Group('[', inner) => write!(f, "[{}]", Spelled(inner))?,
                Token::Group(_, inner) => write!(f, "{{{}}}", Spelled(inner))?,
            }
        }
        Ok(())
    }
}

/// One translation unit, split by where its lines came from.
#[derive(Default)]
pub struct Preprocessed {
    /// The lines of the user's own files.
    pub text: String,
    pub own_files: BTreeSet<PathBuf>,
    pub all_files: BTreeSet<PathBuf>,
}

impl Preprocessed {
    pub fn read(output: &str) -> Self {
        // nvcc includes cuda_runtime.h first, which shows where the toolkit's headers are.
        let toolkit = output
            .lines()
            .filter_map(line_marker)
            .find(|(file, _)| file.ends_with("cuda_runtime.h"))
            .and_then(|(file, _)| file.parent().map(Path::to_owned));
        let mut unit = Self::default();
        let mut own = true;
        for line in output.lines() {
            if let Some((file, system)) = line_marker(line) {
                if file.to_string_lossy().starts_with('<') {
                    own = false;
                    continue;
                }
                // The flag also marks a system macro's expansion in a file of the user's.
                let first_seen = unit.all_files.insert(file.clone());
                let in_toolkit = toolkit.as_ref().is_some_and(|dir| file.starts_with(dir));
                if first_seen && !system && !in_toolkit {
                    unit.own_files.insert(file.clone());
                }
                own = unit.own_files.contains(&file);
            } else if own && !line.trim_start().starts_with('#') {
                unit.text.push_str(line);
                unit.text.push('\n');
            }
        }
        unit
    }
}

/// Reads `# 12 "file" 1 3`: the file, and whether it is flagged as a system header.
fn line_marker(line: &str) -> Option<(PathBuf, bool)> {
    let rest = line.strip_prefix("# ").or(line.strip_prefix("#line "))?;
    let (file, flags) = rest.split_once('"')?.1.rsplit_once('"')?;
    let file = file.replace("\\\"", "\"").replace("\\\\", "\\");
    Some((file.into(), flags.contains('3')))
}

/// Splits comment-free C++ into tokens, nested by their brackets.
pub fn lex(text: &str) -> Vec<Token> {
    let mut enclosing: Vec<(char, Vec<Token>)> = Vec::new();
    let mut tokens = Vec::new();
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        let mut len = first.len_utf8();
        if let Some(raw) = raw_string_len(rest) {
            len = raw;
            tokens.push(Token::Quoted(rest[..len].into()));
        } else if first.is_alphanumeric() || first == '_' {
            let number = first.is_ascii_digit();
            let inside = |c: char| c.is_alphanumeric() || c == '_' || (number && ".'".contains(c));
            len = rest.find(|c| !inside(c)).unwrap_or(rest.len());
            tokens.push(Token::Word(rest[..len].into()));
        } else if first == '"' || first == '\'' {
            let mut escaped = false;
            let closes = |c: char| {
                let closes = c == first && !escaped;
                escaped = c == '\\' && !escaped;
                closes
            };
            len = rest[1..].find(closes).map_or(rest.len(), |end| end + 2);
            tokens.push(Token::Quoted(rest[..len].into()));
        } else if "([{".contains(first) {
            enclosing.push((first, std::mem::take(&mut tokens)));
        } else if ")]}".contains(first) {
            if let Some((bracket, outer)) = enclosing.pop() {
                let inner = std::mem::replace(&mut tokens, outer);
                tokens.push(Token::Group(bracket, inner));
            }
        } else {
            tokens.push(Token::Punct(first));
        }
        rest = rest[len..].trim_start();
    }
    tokens
}

fn raw_string_len(text: &str) -> Option<usize> {
    let (delimiter, _) = text.strip_prefix("R\"")?.split_once('(')?;
    let end = format!("){delimiter}\"");
    Some(text.find(&end)? + end.len())
}

/// Splits a list at the commas that are outside template arguments.
pub fn split_list(tokens: &[Token]) -> impl Iterator<Item = &[Token]> {
    let mut depth = 0;
    tokens
        .split(move |token| {
            depth += i32::from(*token == Token::Punct('<'));
            depth -= i32::from(*token == Token::Punct('>'));
            depth <= 0 && *token == Token::Punct(',')
        })
        .filter(|item| !item.is_empty())
}

/// Separates a declaration from its attributes, which are returned flattened.
pub fn strip_attributes(tokens: &[Token]) -> (Vec<Token>, Vec<Token>) {
    const WITH_ARGUMENTS: [&str; 7] = [
        "__attribute__",
        "__declspec",
        "alignas",
        "__align__",
        "__launch_bounds__",
        "__cluster_dims__",
        "__maxnreg__",
    ];
    let (mut plain, mut attributes) = (Vec::new(), Vec::new());
    let mut tokens = tokens.iter();
    while let Some(token) = tokens.next() {
        match token {
            Token::Word(word) if WITH_ARGUMENTS.contains(&word.as_str()) => {
                attributes.push(token.clone());
                if let Some(arguments) = tokens.next() {
                    flatten(arguments, &mut attributes);
                }
            }
            Token::Word(word) if word == "__global__" || word == "__grid_constant__" => {
                attributes.push(Token::Word(word.trim_matches('_').into()));
            }
            Token::Group('[', inner) if matches!(inner[..], [Token::Group('[', _)]) => {}
            _ => plain.push(token.clone()),
        }
    }
    (plain, attributes)
}

fn flatten(token: &Token, into: &mut Vec<Token>) {
    match token {
        Token::Group(_, inner) => inner.iter().for_each(|token| flatten(token, into)),
        _ => into.push(token.clone()),
    }
}
