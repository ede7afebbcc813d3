//! The part of an ABI that some Rust source relies on.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use cuda_replay_build::abi::{Abi, Signature, Type};

use super::Change;

/// The names that some source mentions, and the types that those are made of.
#[derive(Debug, Default)]
pub struct Usage(BTreeSet<String>);

impl Usage {
    /// What the Rust files at or under `paths` mention of `abi`. A comment is no mention.
    pub fn of(abi: &Abi, paths: &[impl AsRef<Path>]) -> Result<Self> {
        let mut usage = Self::default();
        for path in paths {
            for file in crate::rust_files(path.as_ref())? {
                let text = crate::read_text(&file)
                    .with_context(|| format!("cannot read {}", file.display()))?;
                let code = text
                    .lines()
                    .filter(|line| !line.trim_start().starts_with("//"));
                for word in
                    code.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_'))
                {
                    usage.add(abi, word);
                }
            }
        }
        Ok(usage)
    }

    /// Whether the source relies on the item that changed.
    pub fn includes(&self, change: &Change) -> bool {
        self.0.contains(&change.item)
    }

    fn add(&mut self, abi: &Abi, name: &str) {
        if !self.0.insert(name.to_owned()) {
            return;
        }
        if let Some(function) = abi.functions.get(name) {
            self.add_signature(abi, &function.signature);
        }
        let fields = abi
            .records
            .get(name)
            .into_iter()
            .flat_map(|record| &record.fields);
        for ty in fields.map(|field| &field.ty).chain(abi.aliases.get(name)) {
            self.add_type(abi, ty);
        }
    }

    fn add_signature(&mut self, abi: &Abi, signature: &Signature) {
        for ty in signature
            .parameters
            .iter()
            .map(|p| &p.ty)
            .chain([&signature.returns])
        {
            self.add_type(abi, ty);
        }
    }

    fn add_type(&mut self, abi: &Abi, ty: &Type) {
        match ty {
            Type::Named(name) => self.add(abi, name),
            Type::Pointer { to: inner, .. } | Type::Array(inner, _) => self.add_type(abi, inner),
            Type::Function(signature) => self.add_signature(abi, signature),
            Type::Void | Type::Scalar(_) => {}
        }
    }
}
