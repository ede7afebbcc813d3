//! What changed between two ABIs, and whether code written for the old one survives it.

mod types;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use cuda_replay_build::abi::{Abi, Signature, Type, is_unnamed};
use serde::Serialize;

use crate::members::{is_count, is_release, same_value};
use types::Pair;
pub use usage::Usage;

/// What a change does to code that was written for the old ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something new.
    Added,
    /// The same bytes still mean the same thing.
    Compatible,
    /// They do not, or the item is gone.
    Breaking,
}

/// The kind of thing that changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Which symbol a name in C source means.
    Name,
    /// An exported function.
    Function,
    /// A struct or a union.
    Record,
    /// A typedef.
    Alias,
    /// An enumerator or a `#define`d number.
    Value,
}

/// One difference between two ABIs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// What it does to existing code.
    pub severity: Severity,
    /// The kind of the item.
    pub kind: Kind,
    /// The item's name in the headers.
    pub item: String,
    /// What became of it.
    pub detail: String,
    /// Whether the new headers no longer declare it, which a compiler would notice.
    pub removed: bool,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = format!("{:?}", self.kind).to_lowercase();
        write!(
            f,
            "{:10}  {kind:8}  {}: {}",
            self.severity, self.item, self.detail
        )
    }
}

/// How an item that both ABIs have differs.
type Findings = Vec<(Severity, String)>;

/// Every change from `old` to `new`, the breaking ones last.
pub fn diff(old: &Abi, new: &Abi) -> Vec<Change> {
    let pair = Pair { old, new };
    let mut changes = Changes(Vec::new());
    changes.of(
        Kind::Function,
        (&old.functions, &new.functions),
        |f| f.signature.to_string(),
        |_, a, b| pair.signatures(&a.signature, &b.signature),
    );
    let named = |abi: &'_ Abi| {
        let mut records = abi.records.clone();
        records.retain(|name, _| !is_unnamed(name));
        records
    };
    changes.of(
        Kind::Record,
        (&named(old), &named(new)),
        |record| format!("{} bytes", record.layout.size),
        |name, a, b| pair.records(name, a, b),
    );
    let typedefs = |abi: &'_ Abi| {
        let mut aliases = abi.aliases.clone();
        aliases.retain(|name, _| !name.starts_with("PFN_"));
        aliases
    };
    changes.of(
        Kind::Alias,
        (&typedefs(old), &typedefs(new)),
        Type::to_string,
        |_, a, b| Vec::from_iter(pair.retyped("", a, b)),
    );
    changes.of(
        Kind::Value,
        (&values(old), &values(new)),
        i128::to_string,
        |name, &a, &b| {
            let severity = match is_count(name) {
                true => Severity::Compatible,
                false => Severity::Breaking,
            };
            Vec::from_iter((!same_value(a, b)).then(|| (severity, format!("was {a}, is {b}"))))
        },
    );
    changes.names(old, new);
    changes.0.sort();
    changes.0
}

struct Changes(Vec<Change>);

impl Changes {
    fn push(&mut self, severity: Severity, kind: Kind, item: &str, detail: String, removed: bool) {
        let item = item.to_owned();
        self.0.push(Change {
            severity,
            kind,
            item,
            detail,
            removed,
        });
    }

    fn of<T>(
        &mut self,
        kind: Kind,
        (old, new): (&BTreeMap<String, T>, &BTreeMap<String, T>),
        describe: impl Fn(&T) -> String,
        compare: impl Fn(&str, &T, &T) -> Findings,
    ) {
        for (name, after) in new {
            let findings = match old.get(name) {
                Some(before) => compare(name, before, after),
                None => vec![(Severity::Added, describe(after))],
            };
            for (severity, detail) in findings {
                self.push(severity, kind, name, detail, false);
            }
        }
        for name in old.keys().filter(|name| !new.contains_key(*name)) {
            self.push(
                Severity::Breaking,
                kind,
                name,
                "no longer declared".to_owned(),
                true,
            );
        }
    }

    /// The names that now mean another symbol. Each stands for its old symbol's removal too.
    fn names(&mut self, old: &Abi, new: &Abi) {
        let names = BTreeSet::from_iter(old.renames.keys().chain(new.renames.keys()));
        for name in names {
            if let (Some((before, was)), Some((after, is))) =
                (meaning(old, name), meaning(new, name))
                && before != after
            {
                self.0
                    .retain(|change| !(change.removed && change.item == *name));
                let (was, is) = (was.parameters.len(), is.parameters.len());
                let detail = format!("meant {before} ({was} arguments), means {after} ({is})");
                self.push(Severity::Breaking, Kind::Name, name, detail, false);
            }
        }
    }
}

fn meaning<'a>(abi: &'a Abi, name: &'a String) -> Option<(&'a String, &'a Signature)> {
    let symbol = abi.renames.get(name).unwrap_or(name);
    Some((symbol, &abi.functions.get(symbol)?.signature))
}

fn values(abi: &Abi) -> BTreeMap<String, i128> {
    let enumerators = abi.enums.values().flatten().cloned();
    let all = enumerators.chain(abi.constants.clone());
    all.filter(|(name, _)| !is_release(name)).collect()
}
