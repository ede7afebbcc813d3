//! The lock file: an ABI as sorted text, a fact to a line, so that a review is a plain diff.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cuda_replay_build::Version;
use cuda_replay_build::abi::{Abi, Field, Function, Layout, Record, Type};

const MAGIC: &str = "cuda-abi-lock";
const FORMAT: &str = "1";
/// These bound recursion. CUDA's longest line is about 600 bytes, and its types nest 10 deep.
const MAX_LINE_BYTES: usize = 4096;
const MAX_DEPTH: usize = 64;

/// The text of the lock file for `abi`.
pub fn write(abi: &Abi) -> String {
    let mut lines = Vec::new();
    // The `PFN_` typedefs repeat the functions.
    for (name, ty) in abi
        .aliases
        .iter()
        .filter(|(name, _)| !name.starts_with("PFN_"))
    {
        lines.push(format!("alias {name} {ty}"));
    }
    for (name, value) in &abi.constants {
        lines.push(format!("constant {name} {value}"));
    }
    for (owner, values) in &abi.enums {
        lines.extend(
            values
                .iter()
                .map(|(name, value)| format!("enum {owner} {name} {value}")),
        );
    }
    for (symbol, Function { signature, since }) in &abi.functions {
        let since = since.map_or("-".to_owned(), |release| release.0.to_string());
        lines.push(format!("function {symbol} {since} fn{signature}"));
    }
    for (name, symbol) in &abi.renames {
        lines.push(format!("name {name} {symbol}"));
    }
    for (owner, record) in &abi.records {
        let kind = if record.union { "union" } else { "struct" };
        let Layout { size, align } = record.layout;
        lines.push(format!("record {owner} {kind} size {size} align {align}"));
        for Field { name, offset, ty } in &record.fields {
            lines.push(format!("record {owner} {offset:+05} {name} {ty}"));
        }
    }
    lines.sort();
    format!(
        "{MAGIC} {FORMAT}\nrelease {}\n{}\n",
        abi.version.0,
        lines.join("\n")
    )
}

/// Reads the lock file at `path`.
pub fn read(path: &Path) -> Result<Abi> {
    let abi = crate::read_text(path).and_then(|text| parse(&text));
    abi.with_context(|| format!("cannot read the lock file {}", path.display()))
}

/// Reads the text of a lock file.
pub fn parse(text: &str) -> Result<Abi> {
    let mut lines = (1..)
        .zip(text.lines())
        .filter(|(_, line)| !line.trim().is_empty());
    let mut heading = |word| lines.next()?.1.strip_prefix(word).map(str::trim);
    match heading(MAGIC) {
        Some(FORMAT) => {}
        Some(other) => bail!("its format is {other}, and this cuda-abi reads {FORMAT}"),
        None => bail!("it does not start with `{MAGIC}`"),
    }
    let release = heading("release").and_then(|number| number.parse().ok());
    let mut abi = Abi::empty(Version(
        release.context("its second line gives no release")?,
    ));
    for (number, line) in lines {
        ensure!(
            line.len() <= MAX_LINE_BYTES,
            "line {number} is over {MAX_LINE_BYTES} bytes"
        );
        let nesting = line
            .matches(['*', '&', '(', '[', '{', '<', '-', '!', '|'])
            .count();
        ensure!(
            nesting <= MAX_DEPTH,
            "line {number} is nested over {MAX_DEPTH} deep"
        );
        parse_line(line.trim(), &mut abi)
            .with_context(|| format!("line {number} is malformed: {line}"))?;
    }
    for (name, record) in &abi.records {
        ensure!(record.layout.align > 0, "no line gives the size of {name}");
    }
    let mut depths = BTreeMap::new();
    for name in abi.aliases.keys().chain(abi.records.keys()) {
        let nested = depth(&abi, &Type::Named(name.clone()), MAX_DEPTH, &mut depths);
        nested
            .with_context(|| format!("{name} contains itself, or nests over {MAX_DEPTH} deep"))?;
    }
    Ok(abi)
}

fn parse_line(line: &str, abi: &mut Abi) -> Option<()> {
    let parse_type = |text| Type::from_syntax(&syn::parse_str(text).ok()?);
    let (kind, rest) = line.split_once(' ')?;
    let (name, rest) = rest.split_once(' ')?;
    let name = name.to_owned();
    match (kind, rest.split_once(' ')) {
        ("alias", _) => drop(abi.aliases.insert(name, parse_type(rest)?)),
        ("constant", None) => drop(abi.constants.insert(name, rest.parse().ok()?)),
        ("name", None) => drop(abi.renames.insert(name, rest.to_owned())),
        ("enum", Some((member, value))) => {
            let member = (member.to_owned(), value.parse().ok()?);
            abi.enums.entry(name).or_default().push(member);
        }
        ("function", Some((since, prototype))) => {
            let Type::Function(signature) = parse_type(prototype)? else {
                return None;
            };
            let since = match since {
                "-" => None,
                number => Some(Version(number.parse().ok()?)),
            };
            abi.functions.insert(
                name,
                Function {
                    signature: *signature,
                    since,
                },
            );
        }
        ("record", Some((kind @ ("struct" | "union"), layout))) => {
            let (size, align) = layout.strip_prefix("size ")?.split_once(" align ")?;
            let record = record_in(abi, name);
            record.union = kind == "union";
            record.layout = Layout {
                size: size.parse().ok()?,
                align: align.parse().ok()?,
            };
        }
        ("record", Some((offset, field))) => {
            let (field, ty) = field.split_once(' ')?;
            record_in(abi, name).fields.push(Field {
                name: field.to_owned(),
                offset: offset.parse::<u32>().ok()?.into(),
                ty: parse_type(ty)?,
            });
        }
        _ => return None,
    }
    Some(())
}

fn record_in(abi: &mut Abi, name: String) -> &mut Record {
    abi.records.entry(name).or_insert(Record {
        union: false,
        layout: Layout::scalar(0),
        fields: Vec::new(),
    })
}

/// How many typedefs and records `ty` nests, unless that is over `limit`. A record may point to itself.
fn depth(abi: &Abi, ty: &Type, limit: usize, known: &mut BTreeMap<String, usize>) -> Option<usize> {
    let inner: Vec<&Type> = match ty {
        Type::Named(name) if known.contains_key(name) => {
            return known.get(name).copied().filter(|&d| d <= limit);
        }
        Type::Named(name) => {
            let fields = abi
                .records
                .get(name)
                .into_iter()
                .flat_map(|record| &record.fields);
            let held = fields
                .map(|field| &field.ty)
                .filter(|ty| !matches!(ty, Type::Pointer { .. }));
            held.chain(abi.aliases.get(name)).collect()
        }
        Type::Pointer { to: inner, .. } | Type::Array(inner, _) => vec![inner],
        Type::Function(signature) => signature
            .parameters
            .iter()
            .map(|p| &p.ty)
            .chain([&signature.returns])
            .collect(),
        Type::Void | Type::Scalar(_) => return Some(0),
    };
    let mut deepest = 0;
    for ty in inner {
        deepest = deepest.max(1 + depth(abi, ty, limit.checked_sub(1)?, known)?);
    }
    if let Type::Named(name) = ty {
        known.insert(name.clone(), deepest);
    }
    Some(deepest)
}
