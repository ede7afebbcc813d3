//! What checking one declaration came to.

use proc_macro2::Span;

use super::Level;
use super::rust::{Def, Fit, Misfit, Site};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Function,
    Record,
    Enum,
    Constant,
    Alias,
    Macro,
}

/// A declaration in the sources, from its name to its last token.
pub(super) struct Place<'a> {
    pub site: Site<'a>,
    pub name: Span,
    pub end: Span,
}

pub(super) struct Outcome<'a> {
    pub place: Place<'a>,
    pub kind: Kind,
    /// The header's name for what was checked.
    pub subject: String,
    pub verdict: Verdict,
}

pub(super) enum Verdict {
    Passed,
    Unresolved(String),
    Finding {
        level: Level,
        message: String,
        labels: Vec<(Span, String)>,
        header: String,
        fix: String,
    },
}

impl<'a> Place<'a> {
    pub fn of(def: &Def<'a>) -> Self {
        Self {
            site: def.site.clone(),
            name: def.spans.0,
            end: def.spans.1,
        }
    }

    pub fn outcome(&self, kind: Kind, subject: &str, verdict: Verdict) -> Outcome<'a> {
        let place = Self {
            site: self.site.clone(),
            ..*self
        };
        Outcome {
            place,
            kind,
            subject: subject.to_owned(),
            verdict,
        }
    }
}

/// What is wrong in the parts of a declaration, and the first part that is unknown.
#[derive(Default)]
pub(super) struct Faults {
    pub labels: Vec<(Span, String)>,
    unknown: Option<String>,
}

impl Faults {
    pub fn wrong(&mut self, span: Span, label: String) {
        self.labels.push((span, label));
    }

    pub fn note(&mut self, span: Span, fit: Fit) {
        match fit {
            Ok(()) => {}
            Err(Misfit::Wrong(label)) => self.wrong(span, label),
            Err(Misfit::Unknown(reason)) => drop(self.unknown.get_or_insert(reason)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.labels.is_empty() && self.unknown.is_none()
    }

    /// `describe` gives an error's message, the header's declaration and the fix.
    pub fn verdict(self, describe: impl FnOnce() -> (String, String, String)) -> Verdict {
        if self.labels.is_empty() {
            return self.unknown.map_or(Verdict::Passed, Verdict::Unresolved);
        }
        let (message, header, fix) = describe();
        Verdict::Finding {
            level: Level::Error,
            message,
            labels: self.labels,
            header,
            fix,
        }
    }
}
