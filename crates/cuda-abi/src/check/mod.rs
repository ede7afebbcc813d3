//! Compares the CUDA declarations in Rust source with the real headers, without building it.

mod compare;
mod functions;
mod loaders;
mod macros;
mod outcome;
mod records;
mod reference;
mod report;
mod rust;
mod spelling;
mod values;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;
use std::{panic, thread};

use anyhow::Result;
use cuda_replay_build::Toolkit;

use compare::Uses;
use outcome::{Kind, Outcome, Place, Verdict};
use reference::Reference;
pub use report::{Checked, Finding, Label, Level, Location, Report, Unreadable, Unresolved};
use rust::{Cfg, DefKind, Program, Sources};
pub use rust::{MAX_BRACKET_DEPTH, MAX_EXPRESSION_TOKENS};

/// Enough for the deepest syntax that the limits admit. Untouched pages cost nothing.
const STACK_BYTES: usize = 1 << 30;

/// A toolkit's driver and runtime headers, read once for any number of checks.
pub struct Headers(Reference);

impl Headers {
    /// Reads the headers.
    pub fn read(toolkit: &Toolkit) -> Result<Self> {
        Reference::read(toolkit).map(Self)
    }

    /// Checks the Rust files at or under `paths`.
    ///
    /// `features` are the cargo features that are on. With `None`, the code of every feature is
    /// checked. Either way, one named like `cuda-12080` is on if that is the headers' release.
    pub fn check(&self, paths: &[PathBuf], features: Option<&[String]>) -> Result<Report> {
        let headers = &self.0;
        let check = || {
            let sources = Sources::load(paths, Cfg::new(headers.abi.version, features))?;
            let program = Program::new(&sources, headers);
            Ok(Report::new(
                headers.abi.version,
                &sources,
                Checker::run(headers, &program),
            ))
        };
        thread::scope(|scope| {
            let worker = thread::Builder::new()
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, check)?;
            worker
                .join()
                .unwrap_or_else(|panic| panic::resume_unwind(panic))
        })
    }
}

struct Checker<'a> {
    headers: &'a Reference,
    program: &'a Program<'a>,
    outcomes: Vec<Outcome<'a>>,
    /// The structs and enums that are passed to CUDA, and have yet to be checked.
    uses: Uses<'a>,
    tied: loaders::Tied,
    /// Each file that declares a function, and whether that is the runtime's.
    apis_in_use: HashSet<(usize, bool)>,
    /// The files that mention `cuGetProcAddress` or its like.
    asks_by_release: HashSet<usize>,
}

impl<'a> Checker<'a> {
    fn run(headers: &'a Reference, program: &'a Program<'a>) -> Vec<Outcome<'a>> {
        let mut checker = Self {
            headers,
            program,
            outcomes: Vec::new(),
            uses: Uses::new(),
            tied: loaders::Tied::new(),
            apis_in_use: HashSet::new(),
            asks_by_release: HashSet::new(),
        };
        let mut named = Uses::new();
        for (id, def) in program.defs.iter().enumerate() {
            match def.kind {
                DefKind::Function(_) => checker.linked_function(id),
                DefKind::Const(_) => checker.constant(id),
                DefKind::Alias(_) | DefKind::Record { .. } => checker.alias(id, &mut named),
                _ => {}
            }
        }
        checker.loaded_functions();

        // How a type is used outranks what it is called.
        let mut used = BTreeMap::new();
        checker.used_records(&mut used);
        named.extend((0..program.defs.len()).filter_map(|id| Some((id, checker.namesake(id)?))));
        for (id, name) in named {
            if !used.contains_key(&id) && !checker.is_stand_in(id) {
                checker.uses.push((id, name));
                checker.used_records(&mut used);
            }
        }
        for id in 0..program.defs.len() {
            let owners = used
                .get(&id)
                .into_iter()
                .flatten()
                .filter(|name| headers.abi.enums.contains_key(**name));
            let mut owners = Vec::from_iter(owners.copied().map(Some));
            owners.extend(owners.is_empty().then_some(None));
            owners
                .into_iter()
                .for_each(|owner| checker.enumeration(id, owner));
        }
        for (name, (site, span)) in program.assumed.take() {
            let reason =
                "it is defined outside the sources given, and was taken to be the header's";
            let place = Place {
                site,
                name: span,
                end: span,
            };
            checker.outcomes.push(place.outcome(
                Kind::Alias,
                &name,
                Verdict::Unresolved(reason.to_owned()),
            ));
        }
        checker.outcomes
    }

    /// Checks each struct that is waiting, and those that it holds or points to.
    fn used_records(&mut self, used: &mut BTreeMap<usize, BTreeSet<&'a str>>) {
        while let Some((id, name)) = self.uses.pop() {
            if used.entry(id).or_default().insert(name)
                && self.headers.abi.records.contains_key(name)
            {
                self.record(id, name);
            }
        }
    }
}
