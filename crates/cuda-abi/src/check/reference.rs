//! The headers, indexed by the names that Rust code gives their declarations.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use cuda_replay_build::abi::{Abi, Type, is_unnamed, read_header, split_version};
use cuda_replay_build::{Toolkit, Version};

use super::spelling::{looks_like_cuda, squashed, stems, words};
use crate::headers;

pub(super) struct Reference {
    /// Everything that the libraries export, with the renames that a C program sees.
    pub abi: Abi,
    /// Enumerators and `#define`d numbers.
    pub values: BTreeMap<String, i128>,
    /// The undefined struct that each handle points to, by the name of either.
    pub handles: HashMap<String, Arc<str>>,
    device_functions: HashSet<String>,
    /// Symbols and values, by squashed name.
    spellings: HashMap<String, Vec<String>>,
    /// The versions of each function, oldest first.
    families: HashMap<String, Vec<String>>,
    /// Structs, unions and enums by the stem of each of their names, with that name squashed.
    types: HashMap<String, Vec<(String, String)>>,
}

/// How closely a Rust type's name follows a header's, the closest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Likeness {
    Exact,
    /// In another case, or with the other API's prefix.
    Respelled,
    Unprefixed,
}

/// A symbol's name without its version and its mark for the per-thread stream.
pub(super) fn family(symbol: &str) -> &str {
    split_version(symbol.trim_end_matches("_ptsz").trim_end_matches("_ptds")).0
}

impl Reference {
    pub fn read(toolkit: &Toolkit) -> Result<Self> {
        let (public, mut abi) = headers::read_public_and_exported(toolkit)?;
        abi.functions.extend(public.functions);
        abi.renames = public.renames;
        let mut values = abi.constants.clone();
        values.extend(abi.enums.values().flatten().cloned());
        let text = |name| read_header(&toolkit.include_dirs()[0].join(name));
        for header in ["cuda.h", "driver_types.h"] {
            for line in text(header)?.lines() {
                values.extend(cast_constant(line, &abi));
            }
        }
        let device_text = text("cuda_device_runtime_api.h")?;
        let prototypes = device_text
            .lines()
            .filter(|line| line.contains("__device__"));
        let device_functions =
            prototypes.filter_map(|line| line.split_once('(')?.0.rsplit(' ').next());

        let mut reference = Self {
            device_functions: device_functions
                .filter(|name| looks_like_cuda(name))
                .map(str::to_owned)
                .collect(),
            handles: HashMap::new(),
            spellings: HashMap::new(),
            families: HashMap::new(),
            types: HashMap::new(),
            values,
            abi,
        };
        reference.index();
        Ok(reference)
    }

    fn index(&mut self) {
        let abi = &self.abi;
        for name in abi.functions.keys().chain(self.values.keys()) {
            self.spellings
                .entry(squashed(name))
                .or_default()
                .push(name.clone());
        }
        for symbol in abi
            .functions
            .keys()
            .filter(|symbol| family(symbol) == split_version(symbol).0)
        {
            self.families
                .entry(family(symbol).to_owned())
                .or_default()
                .push(symbol.clone());
        }
        for name in abi
            .aliases
            .keys()
            .chain(abi.records.keys())
            .chain(abi.enums.keys())
        {
            match abi.resolve(&Type::Named(name.clone())) {
                Type::Named(defined) if !is_unnamed(defined) => {
                    let (whole, stem) = stems(name);
                    let alike = self.types.entry(stem.unwrap_or(whole.clone())).or_default();
                    alike.push((defined.clone(), name.clone()));
                }
                Type::Pointer { to, .. } => {
                    if let Type::Named(tag) = abi.resolve(to)
                        && abi.layout(to).is_none()
                    {
                        self.handles
                            .extend([name, tag].map(|name| (name.clone(), tag.as_str().into())));
                    }
                }
                _ => {}
            }
        }
    }

    /// Whether only kernels can call it.
    pub fn is_device_function(&self, name: &str) -> bool {
        self.device_functions.contains(name) && !self.abi.functions.contains_key(name)
    }

    /// Whether this names a function of CUDA, in any version.
    pub fn is_function(&self, name: &str) -> bool {
        looks_like_cuda(name)
            && (self.families.contains_key(family(name)) || self.is_device_function(name))
    }

    /// The symbols of every version of this function, oldest first.
    pub fn versions(&self, symbol: &str) -> &[String] {
        self.families.get(family(symbol)).map_or(&[], Vec::as_slice)
    }

    /// The symbol that `cuGetProcAddress` gives for a name and a release.
    pub fn symbol_at(&self, name: &str, release: Version) -> Option<&String> {
        let is_out = |symbol: &&String| {
            self.abi.functions[*symbol]
                .since
                .is_some_and(|since| since <= release)
        };
        self.versions(name).iter().rfind(is_out)
    }

    /// The symbol that a function pointer's type or field is named after: `PFN_cuInit`, `CuInitFn`.
    pub fn symbol_spelled(&self, name: &str) -> Option<&String> {
        let words = words(name);
        let is_mark =
            |word: &String| ["pfn", "fn", "func", "t", "type", "ptr"].contains(&word.as_str());
        let start = words.iter().take_while(|word| is_mark(word)).count();
        let marks = words[start..]
            .iter()
            .rev()
            .take_while(|word| is_mark(word))
            .count();
        let mut spellings = (0..=marks).filter_map(|cut| {
            self.spellings
                .get(&words[start..words.len() - cut].concat())
        });
        spellings.find_map(|names| {
            names
                .iter()
                .find(|name| self.abi.functions.contains_key(*name))
        })
    }

    /// The values that a constant of this name may stand for. bindgen puts the enum's name in front.
    pub fn values_spelled(&self, name: &str) -> Vec<(&String, i128)> {
        let tails = name
            .match_indices('_')
            .filter(|(at, _)| self.abi.enums.contains_key(&name[..*at]));
        let mut exact = [name]
            .into_iter()
            .chain(tails.map(|(at, _)| &name[at + 1..]));
        let names = match exact.find_map(|name| self.values.get_key_value(name)) {
            Some((name, _)) => std::slice::from_ref(name),
            None => self
                .spellings
                .get(&squashed(name))
                .map_or(&[][..], Vec::as_slice),
        };
        names
            .iter()
            .filter_map(|name| Some((name, *self.values.get(name)?)))
            .collect()
    }

    /// The structs, unions and enums whose names are the closest to this one.
    pub fn types_spelled(&self, name: &str) -> (Likeness, Vec<&str>) {
        let (whole, stem) = stems(name);
        let alike = self
            .types
            .get(stem.as_ref().unwrap_or(&whole))
            .map_or(&[][..], Vec::as_slice);
        if let Some((defined, _)) = alike.iter().find(|(_, spelling)| spelling == name) {
            return (Likeness::Exact, vec![defined]);
        }
        // A typedef names the current version of a struct whose tag has the same stem.
        let is_superseded = |tag: &String| {
            alike
                .iter()
                .any(|(other, spelling)| other != tag && format!("{spelling}_st") == *tag)
        };
        let mut defined = Vec::from_iter(
            alike
                .iter()
                .map(|(defined, _)| defined)
                .filter(|tag| !is_superseded(tag))
                .map(String::as_str),
        );
        defined.sort_unstable();
        defined.dedup();
        (
            if stem.is_some() {
                Likeness::Respelled
            } else {
                Likeness::Unprefixed
            },
            defined,
        )
    }
}

/// Reads `#define NAME ((Type)0x1)`, which bindgen does not evaluate.
fn cast_constant(line: &str, abi: &Abi) -> Option<(String, i128)> {
    let (name, value) = line
        .strip_prefix("#define ")?
        .trim_start()
        .split_once(' ')?;
    let (_, rest) = value.trim_start().strip_prefix("((")?.split_once(')')?;
    let (number, _) = rest.split_once(')')?;
    let value = match number.strip_prefix("0x") {
        Some(digits) => i128::from_str_radix(digits, 16).ok(),
        None => abi.constants.get(number).copied().or(number.parse().ok()),
    };
    Some((name.to_owned(), value?))
}
