//! Checks constants, enums and type aliases.

use super::compare::Uses;
use super::outcome::{Faults, Kind, Place, Verdict};
use super::reference::Likeness;
use super::rust::{DefId, DefKind, Misfit, Ty};
use super::spelling::{looks_like_cuda, squashed, words};
use super::{Checker, Level};
use crate::members::{is_count, is_release, same_value};

impl<'a> Checker<'a> {
    pub fn constant(&mut self, id: DefId) {
        let (def, release) = (&self.program.defs[id], self.headers.abi.version);
        let candidates = self.headers.values_spelled(&def.name);
        let is_cudas = def.name.starts_with("CU_")
            || def.name.starts_with("CUDA_ERROR_")
            || looks_like_cuda(&def.name);
        let verdict = match (candidates.first(), self.program.constant(id)) {
            (None, _) if is_cudas => Verdict::Unresolved(format!(
                "the headers of CUDA {release} give no value for it"
            )),
            (None, _) => return,
            (_, None) => Verdict::Unresolved("its value cannot be evaluated".to_owned()),
            (_, Some(ours))
                if candidates
                    .iter()
                    .any(|&(_, theirs)| same_value(ours, theirs)) =>
            {
                Verdict::Passed
            }
            (Some(&(name, theirs)), Some(ours)) => Verdict::Finding {
                // These differ in every release, and are never passed to CUDA.
                level: if is_count(name) || is_release(name) {
                    Level::Warning
                } else {
                    Level::Error
                },
                message: format!("`{}` is {ours}, and CUDA {release} has {theirs}", def.name),
                labels: Vec::new(),
                header: format!("{name} = {theirs}"),
                fix: format!("give it the value {theirs}"),
            },
        };
        self.outcomes
            .push(Place::of(def).outcome(Kind::Constant, &def.name, verdict));
    }

    /// Checks an enum against the header's that it is passed as, or else is named after.
    pub fn enumeration(&mut self, id: DefId, passed_as: Option<&'a str>) {
        let (def, abi) = (&self.program.defs[id], &self.headers.abi);
        let DefKind::Enum(item) = def.kind else {
            return;
        };
        let (likeness, mut candidates) = match passed_as {
            Some(name) => (Likeness::Exact, vec![name]),
            None => self.headers.types_spelled(&def.name),
        };
        let ty = self.program.type_of(id);
        // Without a `repr`, or CUDA's prefix, it is more likely a safe layer's own.
        candidates.retain(|name| {
            abi.enums.contains_key(*name)
                && matches!(ty, Ty::Enum(..))
                && likeness != Likeness::Unprefixed
        });
        let variants = Vec::from_iter(self.program.variants(&def.site, item));
        let judge = |owner: Option<&'a str>| {
            let (mut faults, mut wrong, mut strangers) =
                (Faults::default(), Vec::new(), Vec::new());
            for (variant, value) in &variants {
                let (name, span) = (variant.ident.to_string(), variant.ident.span());
                let known = self
                    .enumerator(&name, owner)
                    .filter(|_| matches!(ty, Ty::Enum(..)) || variant.discriminant.is_some());
                match (known, value) {
                    (None, _) => strangers.push(name),
                    (_, None) => faults.note(
                        span,
                        Err(Misfit::Unknown(format!(
                            "the value of `{name}` cannot be evaluated"
                        ))),
                    ),
                    (Some((header, theirs)), Some(ours))
                        if !same_value(*ours, theirs) && !is_count(header) =>
                    {
                        faults.wrong(span, format!("{ours}, where `{header}` is {theirs}"));
                        wrong.push((name, header, theirs));
                    }
                    _ => {}
                }
            }
            (owner, faults, wrong, strangers)
        };
        // `CudaError` could be either API's, and its variants tell which.
        let best = candidates
            .into_iter()
            .map(|name| judge(Some(name)))
            .min_by_key(|(_, _, wrong, strangers)| wrong.len() + strangers.len());
        let (owner, mut faults, wrong, strangers) = best.unwrap_or_else(|| judge(None));
        if strangers.len() == variants.len() && (owner.is_none() || likeness != Likeness::Exact) {
            return;
        }
        if !strangers.is_empty() {
            let reason = format!(
                "CUDA {} has no value named like `{}`",
                abi.version,
                strangers.join("`, `")
            );
            faults.note(def.spans.0, Err(Misfit::Unknown(reason)));
        }
        let mut fixes = Vec::from_iter(
            wrong
                .iter()
                .map(|(name, _, value)| format!("`{name} = {value}`")),
        );
        if let Ty::Enum(_, size) = ty
            && size != 4
            && likeness == Likeness::Exact
        {
            faults.wrong(def.spans.0, format!("{size} bytes, where a C enum has 4"));
            fixes.push("`#[repr(u32)]`".to_owned());
        }
        let verdict = faults.verdict(|| {
            let values = Vec::from_iter(
                wrong
                    .iter()
                    .map(|(_, name, value)| format!("{name} = {value}, ")),
            );
            let header = format!(
                "enum {} {{ {}... }}",
                owner.unwrap_or_default(),
                values.concat()
            );
            (
                format!("`{}` does not match CUDA {}", def.name, abi.version),
                header,
                format!("write {}", fixes.join(", ")),
            )
        });
        self.outcomes
            .push(Place::of(def).outcome(Kind::Enum, owner.unwrap_or(&def.name), verdict));
    }

    /// The header's value of this name, or the one of `owner` that it is short for.
    fn enumerator(&self, variant: &str, owner: Option<&str>) -> Option<(&'a str, i128)> {
        if let Some((name, value)) = self.headers.values.get_key_value(variant) {
            return Some((name, *value));
        }
        let short = squashed(variant);
        // `NotReady` is short for `CUDA_ERROR_NOT_READY`, before `CUDA_ERROR_SYSTEM_NOT_READY`.
        let values = &self.headers.abi.enums[owner?];
        let spelled = Vec::from_iter(values.iter().map(|(name, _)| words(name)));
        let is_common = |prefix: &[String]| {
            2 * spelled
                .iter()
                .filter(|words| words.starts_with(prefix))
                .count()
                >= spelled.len()
        };
        let matches = |words: &[String]| {
            (0..words.len()).any(|cut| words[cut..].concat() == short && is_common(&words[..cut]))
        };
        let (name, value) = &values[spelled.iter().position(|words| matches(words))?];
        Some((name, *value))
    }

    /// Checks an alias or a newtype that has the name of a typedef. `uses` gets what it stands for.
    pub fn alias(&mut self, id: DefId, uses: &mut Uses<'a>) {
        let (def, abi) = (&self.program.defs[id], &self.headers.abi);
        let Some(theirs) = abi.aliases.get(&def.name) else {
            return;
        };
        let ours = self.program.type_of(id);
        // A name for what a pointer points to, or a struct that is checked as one.
        if self.is_opaque(&ours) || ours == Ty::Record(id) {
            return;
        }
        let mut faults = Faults::default();
        faults.note(def.spans.0, self.compare(&ours, theirs, uses));
        let verdict = faults.verdict(|| {
            let message = format!("`{}` does not match CUDA {}", def.name, abi.version);
            (
                message,
                format!("typedef {}", theirs.in_c(&def.name)),
                format!("make it `{}`", abi.canonical(theirs)),
            )
        });
        self.outcomes
            .push(Place::of(def).outcome(Kind::Alias, &def.name, verdict));
    }
}
