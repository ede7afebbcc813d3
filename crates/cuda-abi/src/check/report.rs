//! The result of a check, as data and in rustc's style.

use std::collections::HashMap;
use std::fmt::Write;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Renderer, Snippet};
use cuda_replay_build::Version;
use proc_macro2::Span;
use serde::Serialize;

use super::outcome::{Kind, Outcome, Place, Verdict};
use super::reference::family;
use super::rust::Sources;

/// What a check found.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The release of the headers, such as `13.0`.
    pub cuda: String,
    /// How many files were read.
    pub files: usize,
    /// How many declarations were compared in full, by kind.
    pub checked: Checked,
    /// How many items a `cfg` turns off.
    pub disabled: usize,
    /// The releases that the sources' features are named for, if the headers' is none of them.
    pub written_for: Vec<String>,
    /// Faults and warnings, in the order of the sources.
    pub findings: Vec<Finding>,
    /// Declarations that could be neither confirmed nor faulted.
    pub unresolved: Vec<Unresolved>,
    /// Files that could not be read or parsed.
    pub unreadable: Vec<Unreadable>,
}

/// Counts of declarations.
#[derive(Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Checked {
    /// `extern` functions and function pointers.
    pub functions: usize,
    /// Structs and unions.
    pub records: usize,
    /// Enums.
    pub enums: usize,
    /// Constants.
    pub constants: usize,
    /// Type aliases and newtypes.
    pub aliases: usize,
}

/// How serious a [`Finding`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// The declaration passes other bits than CUDA expects.
    Error,
    /// It is sound, and probably not what was meant.
    Warning,
}

/// A declaration in the sources.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Location {
    /// The file, as it was given.
    pub file: String,
    /// The line, from 1.
    pub line: usize,
    /// The column, from 1.
    pub column: usize,
    /// The header's name for what is declared there.
    pub item: String,
}

/// A declaration that differs from the header's.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// Whether it is a fault.
    pub level: Level,
    /// Where it is.
    #[serde(flatten)]
    pub location: Location,
    /// What is wrong, in a line.
    pub message: String,
    /// What is wrong with each part.
    pub labels: Vec<Label>,
    /// The Rust declaration.
    pub declared: String,
    /// The header's declaration.
    pub header: String,
    /// What to change.
    pub fix: String,
}

/// A remark on a part of a declaration.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Label {
    /// The part, as bytes of [`Finding::declared`].
    pub span: Range<usize>,
    /// The remark, which may be empty.
    pub text: String,
}

/// A declaration that could not be compared in full.
#[derive(Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Unresolved {
    /// Where it is.
    #[serde(flatten)]
    pub location: Location,
    /// What stood in the way.
    pub reason: String,
}

/// A file that was not checked.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Unreadable {
    /// The file, as it was given.
    pub file: String,
    /// Why.
    pub reason: String,
}

impl Report {
    pub(super) fn new(release: Version, sources: &Sources, mut outcomes: Vec<Outcome<'_>>) -> Self {
        excuse_alternatives(&mut outcomes);
        let mut report = Self {
            cuda: release.to_string(),
            disabled: sources.cfg.disabled,
            ..Self::default()
        };
        let releases = sources.cfg.releases.borrow();
        if !releases.contains(&release) {
            report
                .written_for
                .extend(releases.iter().map(Version::to_string));
        }
        for source in sources.files.iter().filter(|source| source.requested) {
            match &source.syntax {
                Ok(_) => report.files += 1,
                Err(error) => report.unreadable.push(Unreadable {
                    file: source.path.display().to_string(),
                    reason: format!("{error:#}"),
                }),
            }
        }
        for outcome in outcomes
            .into_iter()
            .filter(|outcome| sources.files[outcome.place.site.file].requested)
        {
            report.add(sources, outcome);
        }
        report.findings.sort_by(|a, b| a.location.cmp(&b.location));
        report
            .unresolved
            .sort_by(|a, b| a.location.cmp(&b.location));
        report.unresolved.dedup();
        report
    }

    /// How many findings are faults.
    pub fn errors(&self) -> usize {
        self.findings
            .iter()
            .filter(|finding| finding.level == Level::Error)
            .count()
    }

    /// The findings as rustc would print them, then what was not checked, then the counts.
    pub fn render(&self, colour: bool) -> String {
        let renderer = if colour {
            Renderer::styled()
        } else {
            Renderer::plain()
        };
        let mut text = String::from_iter(
            self.findings
                .iter()
                .map(|finding| finding.render(&renderer) + "\n\n"),
        );
        for Unresolved {
            location: at,
            reason,
        } in &self.unresolved
        {
            let _ = writeln!(
                text,
                "unresolved: {}:{}:{}: `{}`: {reason}",
                at.file, at.line, at.column, at.item
            );
        }
        for Unreadable { file, reason } in &self.unreadable {
            let _ = writeln!(text, "not checked: {file}: {reason}");
        }
        if !self.written_for.is_empty() {
            let releases = self.written_for.join(", ");
            let _ = writeln!(
                text,
                "note: the sources' features name CUDA {releases}; give --toolkit one of those to check their code"
            );
        }
        let Checked {
            functions,
            records,
            enums,
            constants,
            aliases,
        } = self.checked;
        let (errors, warnings) = (self.errors(), self.findings.len() - self.errors());
        text + &format!(
            "against CUDA {}: files {}, functions {functions}, structs and unions {records}, enums {enums}, \
             constants {constants}, aliases {aliases}, items turned off by cfg {}\n\
             errors {errors}, warnings {warnings}, unresolved {}, files not checked {}\n",
            self.cuda,
            self.files,
            self.disabled,
            self.unresolved.len(),
            self.unreadable.len()
        )
    }

    fn add(
        &mut self,
        sources: &Sources,
        Outcome {
            place,
            kind,
            subject,
            verdict,
        }: Outcome<'_>,
    ) {
        let source = &sources.files[place.site.file];
        let start = place.name.start();
        let location = Location {
            file: source.path.display().to_string(),
            line: start.line,
            column: start.column + 1,
            item: subject,
        };
        match verdict {
            Verdict::Passed => {}
            Verdict::Unresolved(reason) => {
                return self.unresolved.push(Unresolved { location, reason });
            }
            Verdict::Finding {
                level,
                message,
                labels,
                header,
                fix,
            } => {
                let (declared, labels) = excerpt(&source.text, &place, labels);
                self.findings.push(Finding {
                    level,
                    location,
                    message,
                    labels,
                    declared,
                    header,
                    fix,
                });
            }
        }
        *match kind {
            Kind::Function | Kind::Macro => &mut self.checked.functions,
            Kind::Record => &mut self.checked.records,
            Kind::Enum => &mut self.checked.enums,
            Kind::Constant => &mut self.checked.constants,
            Kind::Alias => &mut self.checked.aliases,
        } += 1;
    }
}

/// Where a declaration passes under one open `cfg`, its twin under another is for another release.
fn excuse_alternatives(outcomes: &mut [Outcome<'_>]) {
    let key = |outcome: &Outcome<'_>| (outcome.kind, family(&outcome.subject).to_owned());
    let conditional = |outcome: &Outcome<'_>| !outcome.place.site.condition.is_empty();
    let passed = outcomes
        .iter()
        .filter(|outcome| conditional(outcome) && matches!(outcome.verdict, Verdict::Passed));
    let passed: HashMap<_, _> = passed
        .map(|outcome| (key(outcome), outcome.place.site.condition.clone()))
        .collect();
    for outcome in outcomes.iter_mut().filter(|outcome| conditional(outcome)) {
        let own = &outcome.place.site.condition;
        if let Verdict::Finding { message, .. } = &outcome.verdict
            && let Some(other) = passed
                .get(&key(outcome))
                .filter(|other| !own.starts_with(&***other) && !other.starts_with(&**own))
        {
            outcome.verdict = Verdict::Unresolved(format!(
                "under `{own}`, {message}; its twin under `{other}` matches"
            ));
        }
    }
}

/// The declaration's text from the start of its line, and the labels as ranges of that.
fn excerpt(text: &str, place: &Place<'_>, mut labels: Vec<(Span, String)>) -> (String, Vec<Label>) {
    // Generated code may be one long line.
    const MAX_LEAD: usize = 200;
    let name = place.name.byte_range();
    let mut lead = text.as_bytes()[..name.start].iter().rev().take(MAX_LEAD);
    let start = match lead.position(|&byte| byte == b'\n') {
        Some(length) => name.start - length,
        None if name.start < MAX_LEAD => 0,
        None => name.start,
    };
    if labels.iter().all(|(span, _)| span.byte_range() != name) {
        labels.insert(0, (place.name, String::new()));
    }
    let labels = labels.into_iter().map(|(span, text)| {
        let span = span.byte_range();
        Label {
            span: span.start - start..span.end - start,
            text,
        }
    });
    (
        text[start..place.end.byte_range().end].to_owned(),
        labels.collect(),
    )
}

impl Finding {
    fn render(&self, renderer: &Renderer) -> String {
        use annotate_snippets::Level as Style;
        const MAX_UNFOLDED_LINES: usize = 20;
        let labels = self.labels.iter().map(|label| {
            let text = Some(&label.text).filter(|text| !text.is_empty());
            AnnotationKind::Primary
                .span(label.span.clone())
                .label(text.map(String::as_str))
        });
        let snippet = Snippet::source(&self.declared)
            .path(&self.location.file)
            .line_start(self.location.line)
            .fold(self.declared.lines().count() > MAX_UNFOLDED_LINES)
            .annotations(labels);
        let style = match self.level {
            Level::Error => Style::ERROR,
            Level::Warning => Style::WARNING,
        };
        let group = (style.primary_title(&self.message).element(snippet))
            .element(Style::NOTE.message(format!("the header has `{}`", self.header)))
            .element(Style::HELP.message(&self.fix));
        renderer.render(&[group])
    }
}
