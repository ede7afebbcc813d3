//! Compares types, signatures and layouts across two ABIs.

use std::collections::BTreeMap;

use cuda_replay_build::abi::{Abi, Class, Record, Signature, Type, is_unnamed};

use super::Findings;
use super::Severity::{self, Breaking, Compatible};
use crate::members::{is_filler, members, record_of};

#[derive(Clone, Copy)]
pub(super) struct Pair<'a> {
    pub old: &'a Abi,
    pub new: &'a Abi,
}

impl Pair<'_> {
    pub fn signatures(self, old: &Signature, new: &Signature) -> Findings {
        let (before, after) = (&old.parameters, &new.parameters);
        if before.len() != after.len() {
            return vec![(Breaking, format!("was {old}, is {new}"))];
        }
        let mut findings = Vec::from_iter(self.retyped("the result ", &old.returns, &new.returns));
        for (index, (a, b)) in before.iter().zip(after).enumerate() {
            let subject = format!("argument {} ", index + 1);
            findings.extend(self.retyped(&subject, &a.ty, &b.ty));
            if a.name != b.name {
                let moved = before.iter().any(|other| other.name == b.name);
                let severity = if moved { Breaking } else { Compatible };
                findings.push((
                    severity,
                    format!("{subject}was `{}`, is `{}`", a.name, b.name),
                ));
            }
        }
        findings
    }

    /// A typedef or a record that both spell alike is judged under its own name.
    pub fn retyped(self, subject: &str, old: &Type, new: &Type) -> Option<(Severity, String)> {
        let severity = if old == new {
            return None;
        } else if self.interchangeable(old, new, 0) {
            Compatible
        } else {
            Breaking
        };
        Some((severity, format!("{subject}was `{old}`, is `{new}`")))
    }

    pub fn records(self, name: &str, old: &Record, new: &Record) -> Findings {
        let mut findings = Findings::new();
        let (a, b) = (old.layout, new.layout);
        if a.size != b.size {
            let absorbed = b.size > a.size && self.lives_only_in_steady_unions(name);
            let severity = if absorbed { Compatible } else { Breaking };
            findings.push((severity, format!("was {} bytes, is {}", a.size, b.size)));
        }
        if a.align != b.align {
            let severity = if b.align < a.align {
                Compatible
            } else {
                Breaking
            };
            findings.push((
                severity,
                format!("was aligned to {}, is to {}", a.align, b.align),
            ));
        }
        let (before, after) = (leaves(self.old, old), leaves(self.new, new));
        let mut added: BTreeMap<_, _> = after
            .iter()
            .filter(|(path, _)| !before.contains_key(*path))
            .collect();
        for (path, &(offset, ty)) in &before {
            let subject = format!("`{path}` ");
            if let Some(&(now, new_ty)) = after.get(path) {
                if now != offset {
                    findings.push((
                        Breaking,
                        format!("{subject}was at byte {offset}, is at {now}"),
                    ));
                }
                findings.extend(self.retyped(&subject, ty, new_ty));
            } else if let Some((&heir, _)) = added
                .iter()
                .find(|(_, new)| new.0 == offset && self.interchangeable(ty, new.1, 0))
            {
                findings.push((Compatible, format!("{subject}is now called `{heir}`")));
                added.remove(heir);
            } else {
                findings.push((Breaking, format!("{subject}is gone")));
            }
        }
        for (path, (offset, _)) in added {
            findings.push((Compatible, format!("`{path}` is new, at byte {offset}")));
        }
        findings
    }

    fn interchangeable(self, old: &Type, new: &Type, depth: usize) -> bool {
        // Records of different names may point to themselves.
        const MAX_DEPTH: usize = 8;
        let same = |a, b| depth == MAX_DEPTH || self.interchangeable(a, b, depth + 1);
        match (self.old.resolve(old), self.new.resolve(new)) {
            (a, b) if a == b => true,
            (Type::Pointer { to: a, .. }, Type::Pointer { to: b, .. }) => same(a, b),
            (Type::Array(a, m), Type::Array(b, n)) => m == n && same(a, b),
            (Type::Function(a), Type::Function(b)) => {
                let mut parameters = a.parameters.iter().zip(&b.parameters);
                a.parameters.len() == b.parameters.len()
                    && parameters.all(|(a, b)| same(&a.ty, &b.ty))
                    && same(&a.returns, &b.returns)
            }
            (a, b) => match (record_of(self.old, a), record_of(self.new, b)) {
                (Some((_, a)), Some((_, b))) => {
                    let after = leaves(self.new, b);
                    a.layout == b.layout
                        && leaves(self.old, a).iter().all(|(path, (offset, ty))| {
                            after
                                .get(path)
                                .is_some_and(|new| new.0 == *offset && same(ty, new.1))
                        })
                }
                _ => number(self.old, a).is_some_and(|a| Some(a) == number(self.new, b)),
            },
        }
    }

    /// Whether C reaches this record only as a member of unions whose size has not changed.
    fn lives_only_in_steady_unions(self, name: &str) -> bool {
        let abi = self.new;
        let is_it = |ty| record_of(abi, ty).is_some_and(|(record, _)| record == name);
        let reaches = |mut ty| {
            while let Type::Pointer { to: inner, .. } | Type::Array(inner, _) = abi.resolve(ty) {
                ty = inner;
            }
            is_it(ty)
        };
        let mut parameters = abi.functions.values().flat_map(|f| &f.signature.parameters);
        let mut uses = (abi.records.iter())
            .flat_map(|(owner, record)| {
                record
                    .fields
                    .iter()
                    .map(move |field| (owner, record, &field.ty))
            })
            .filter(|(_, _, ty)| reaches(ty))
            .peekable();
        !parameters.any(|parameter| reaches(&parameter.ty))
            && uses.peek().is_some()
            && uses.all(|(owner, record, ty)| {
                let before = self.old.records.get(owner).map(|record| record.layout);
                record.union && is_it(ty) && before == Some(record.layout)
            })
    }
}

fn number(abi: &Abi, ty: &Type) -> Option<(Class, u64)> {
    match ty {
        Type::Scalar(scalar) => Some((scalar.class, scalar.size)),
        Type::Named(name) if abi.enums.contains_key(name) => {
            Some((Class::Integer, abi.layout(ty)?.size))
        }
        _ => None,
    }
}

/// The offset and type of each meaningful field, by its path through unnamed records.
fn leaves<'a>(abi: &'a Abi, record: &'a Record) -> BTreeMap<String, (u64, &'a Type)> {
    let mut all = BTreeMap::new();
    for member in members(abi, record)
        .into_iter()
        .filter(|member| !is_filler(&member.name))
    {
        match record_of(abi, member.ty) {
            Some((name, inner)) if is_unnamed(name) => {
                for (path, (offset, ty)) in leaves(abi, inner) {
                    all.insert(
                        format!("{}.{path}", member.name),
                        (member.offset + offset, ty),
                    );
                }
            }
            _ => drop(all.insert(member.name, (member.offset, member.ty))),
        }
    }
    all
}
