//! Checks structs and unions, byte by byte, so that another way to spell the same layout passes.

use std::collections::HashSet;

use cuda_replay_build::abi::Type;

use super::compare::Uses;
use super::outcome::{Faults, Kind, Place, Verdict};
use super::reference::Likeness;
use super::rust::{DefId, DefKind, Field, Fit, Misfit, Ty, has_repr};
use super::spelling::{is_runtime, looks_like_cuda, squashed};
use super::{Checker, Level};
use crate::members::{Member, is_filler, members, record_of};

/// Whether a Rust field only holds space. A byte array that the header has no name for does too.
fn is_padding(field: &Field) -> bool {
    is_filler(&field.name) && !matches!(field.ty, Ty::Record(_))
        || matches!(&field.ty, Ty::Array(element, _) if **element == Ty::Integer(1))
}

impl<'a> Checker<'a> {
    /// The header's record that a struct is named after.
    pub fn namesake(&self, id: DefId) -> Option<&'a str> {
        let (def, abi) = (&self.program.defs[id], &self.headers.abi);
        let DefKind::Record { fields, .. } = &def.kind else {
            return None;
        };
        let (likeness, mut candidates) = self.headers.types_spelled(&def.name);
        let names = Vec::from_iter(
            fields
                .iter()
                .filter_map(|field| Some(squashed(&field.ident.as_ref()?.to_string()))),
        );
        candidates.retain(|name| {
            let Some(record) = abi.records.get(*name) else {
                return false;
            };
            let mut theirs = members(abi, record);
            theirs.retain(|member| !is_filler(&member.name));
            let shared = theirs
                .iter()
                .filter(|member| names.contains(&squashed(&member.name)))
                .count();
            let (is_c, shares_fields) = (has_repr(def.attributes, "C"), 2 * shared > theirs.len());
            match likeness {
                Likeness::Exact => is_c || shares_fields,
                // A name like `cuLaunch_params` is from another of NVIDIA's headers.
                Likeness::Respelled if !looks_like_cuda(&def.name) => is_c,
                Likeness::Respelled | Likeness::Unprefixed => is_c && shares_fields,
            }
        });
        // `CudaKernelNodeParams` could be either API's. It is the driver's unless the file, or
        // failing that the sources, declare the runtime's functions alone.
        let apis = |file: Option<usize>| {
            HashSet::<bool>::from_iter(
                self.apis_in_use
                    .iter()
                    .filter(|used| file.is_none_or(|file| file == used.0))
                    .map(|used| used.1),
            )
        };
        let used = Some(apis(Some(def.site.file)))
            .filter(|used| !used.is_empty())
            .unwrap_or_else(|| apis(None));
        let runtime = used == HashSet::from([true]);
        let chosen = candidates
            .into_iter()
            .min_by_key(|name| is_runtime(name) != runtime);
        chosen.filter(|_| {
            self.program.type_of(id) == Ty::Record(id) && !self.is_opaque(&Ty::Record(id))
        })
    }

    /// Whether a struct only holds a name, as CUPTI's headers have for the retired structs.
    pub fn is_stand_in(&self, id: DefId) -> bool {
        let laid = self.program.lay_out(id);
        laid.is_ok_and(|laid| matches!(&laid.fields[..], [only] if only.name == "dummy"))
    }

    pub fn record(&mut self, id: DefId, name: &'a str) {
        let (def, abi) = (&self.program.defs[id], &self.headers.abi);
        let (record, mut uses) = (&abi.records[name], Uses::new());
        let faults = self.record_faults(id, name, &mut uses);
        self.uses.extend(uses);
        let theirs = members(abi, record);
        let kind = if record.union { "union" } else { "struct" };
        let in_c = || {
            let fields = theirs
                .iter()
                .map(|m| format!("    {}; // at {}\n", m.ty.in_c(&m.name), m.offset));
            format!(
                "{kind} {name} {{\n{}}} // {} bytes, aligned to {}",
                String::from_iter(fields),
                record.layout.size,
                record.layout.align
            )
        };
        let excess = self
            .program
            .lay_out(id)
            .ok()
            .map(|laid| laid.layout.size)
            .filter(|&size| size > record.layout.size);
        let verdict = match excess {
            Some(size) if faults.is_empty() => Verdict::Finding {
                level: Level::Warning,
                message: format!(
                    "`{}` is padded to {size} bytes, which is safe only outside arrays and other structs",
                    def.name
                ),
                labels: Vec::new(),
                header: in_c(),
                fix: format!("shorten its padding by {} bytes", size - record.layout.size),
            },
            _ => faults.verdict(|| {
                let fields = Vec::from_iter(
                    record
                        .fields
                        .iter()
                        .map(|field| format!("{}: {}", field.name, field.ty)),
                );
                let fix = format!(
                    "declare it as `#[repr(C)] {kind} {} {{ {} }}`",
                    def.name,
                    fields.join(", ")
                );
                (
                    format!(
                        "`{}` does not match `{name}` of CUDA {}",
                        def.name, abi.version
                    ),
                    in_c(),
                    fix,
                )
            }),
        };
        self.outcomes
            .push(Place::of(def).outcome(Kind::Record, name, verdict));
    }

    pub fn record_faults(&self, id: DefId, name: &'a str, uses: &mut Uses<'a>) -> Faults {
        let abi = &self.headers.abi;
        let (record, whole) = (&abi.records[name], self.program.defs[id].spans.0);
        let mut faults = Faults::default();
        let laid = match self.program.lay_out(id) {
            Ok(laid) => laid,
            Err(misfit) => {
                faults.note(whole, Err(misfit));
                return faults;
            }
        };
        let theirs = members(abi, record);
        let namesake = |field: &Field| {
            theirs
                .iter()
                .find(|member| squashed(&member.name) == squashed(&field.name))
        };
        let (size, align) = (laid.layout.size, laid.layout.align);
        let ends_in_slack = laid
            .fields
            .last()
            .is_some_and(|last| is_padding(last) && namesake(last).is_none());
        if size < record.layout.size || size > record.layout.size && !ends_in_slack {
            faults.wrong(
                whole,
                format!("{size} bytes, where the header has {}", record.layout.size),
            );
        }
        if align < record.layout.align {
            faults.wrong(
                whole,
                format!(
                    "aligned to {align}, where the header has {}",
                    record.layout.align
                ),
            );
        }
        for field in &laid.fields {
            let fit = match namesake(field).filter(|member| !is_filler(&member.name)) {
                Some(member) => self.compare_field(field, member, uses),
                None if is_padding(field) => Ok(()),
                // Integers that stand for a whole member, such as a union.
                None if record.fields.iter().any(|member| {
                    member.offset == field.offset && self.is_blob_for(field, &member.ty)
                }) =>
                {
                    Ok(())
                }
                None => match theirs.iter().find(|member| {
                    member.offset == field.offset && self.is_same_record(field, member)
                }) {
                    Some(member) => self.compare(&field.ty, member.ty, uses),
                    None => self.find_place(
                        &field.ty,
                        field.offset,
                        &Type::Named(name.to_owned()),
                        &mut HashSet::new(),
                    ),
                },
            };
            faults.note(field.span, fit);
        }
        for member in theirs
            .iter()
            .filter(|member| !record.union && !is_filler(&member.name))
        {
            let covers =
                |field: &Field| (field.offset..field.offset + field.size).contains(&member.offset);
            let is_variant = record
                .fields
                .iter()
                .all(|field| field.c_name() != Some(&member.name));
            if !is_variant
                && !laid
                    .fields
                    .iter()
                    .any(|field| covers(field) || squashed(&field.name) == squashed(&member.name))
            {
                faults.wrong(
                    whole,
                    format!(
                        "lacks `{}: {}`, at byte {}",
                        member.name, member.ty, member.offset
                    ),
                );
            }
        }
        faults
    }

    fn compare_field(&self, field: &Field, member: &Member<'a>, uses: &mut Uses<'a>) -> Fit {
        if field.offset != member.offset {
            return Err(Misfit::Wrong(format!(
                "at byte {}, where the header has it at {}",
                field.offset, member.offset
            )));
        }
        let fit = self.compare(&field.ty, member.ty, uses);
        match record_of(&self.headers.abi, member.ty) {
            // One member of the union stands for it.
            Some((_, record)) if record.union && fit.is_err() => {
                self.find_place(&field.ty, 0, member.ty, &mut HashSet::new())
            }
            _ => fit,
        }
    }

    fn is_blob_for(&self, field: &Field, ty: &'a Type) -> bool {
        matches!(field.ty, Ty::Array(..) | Ty::Integer(_))
            && self.compare(&field.ty, ty, &mut Uses::new()).is_ok()
    }

    /// Whether a renamed field's struct is named after the member's.
    fn is_same_record(&self, field: &Field, member: &Member<'a>) -> bool {
        let (Ty::Record(id), Some((name, _))) =
            (&field.ty, record_of(&self.headers.abi, member.ty))
        else {
            return false;
        };
        self.headers
            .types_spelled(&self.program.defs[*id].name)
            .1
            .contains(&name)
    }

    /// Whether each number and pointer in `ours` has its like at the same place in `theirs`.
    fn find_place(
        &self,
        ours: &Ty,
        offset: u64,
        theirs: &Type,
        seen: &mut HashSet<(DefId, u64)>,
    ) -> Fit {
        let nowhere = || Misfit::Wrong(format!("the header has no such field at byte {offset}"));
        let size = self.program.layout(ours)?.size;
        let available = self
            .headers
            .abi
            .layout(theirs)
            .map_or(0, |layout| layout.size);
        match ours {
            _ if size == 0 => Ok(()),
            Ty::Record(id) if !seen.insert((*id, offset)) => Ok(()),
            Ty::Record(id) => {
                let laid = self.program.lay_out(*id)?;
                let mut fields = laid.fields.iter().filter(|field| !is_padding(field));
                fields.try_for_each(|field| {
                    self.find_place(&field.ty, offset.saturating_add(field.offset), theirs, seen)
                })
            }
            _ if offset.saturating_add(size) > available => Err(nowhere()),
            Ty::Array(element, len) => (0..*len).try_for_each(|index| {
                self.find_place(element, offset + index * (size / len), theirs, seen)
            }),
            _ if self.holds(theirs, offset, ours) => Ok(()),
            _ => Err(nowhere()),
        }
    }

    /// Whether `theirs` has reserved space, or something like `ours`, at `offset`.
    fn holds(&self, theirs: &Type, offset: u64, ours: &Ty) -> bool {
        let abi = &self.headers.abi;
        let size_of = |ty| abi.layout(ty).map_or(0, |layout| layout.size);
        let fits = |ty: &'a Type, offset| {
            offset == 0
                && !matches!(
                    self.compare(ours, ty, &mut Uses::new()),
                    Err(Misfit::Wrong(_))
                )
        };
        let Type::Named(name) = abi.resolve(theirs) else {
            return false;
        };
        let Some(record) = abi.records.get(name) else {
            return false;
        };
        members(abi, record).into_iter().any(|member| {
            let Some(mut inside) = offset
                .checked_sub(member.offset)
                .filter(|&inside| inside < size_of(member.ty))
            else {
                return false;
            };
            let mut ty = member.ty;
            let whole = fits(ty, inside);
            while let Type::Array(element, _) = abi.resolve(ty) {
                (ty, inside) = (element, inside % size_of(element));
            }
            // A union's padding covers all of it, and would excuse anything.
            let is_variant =
                record.union || record.fields.iter().all(|field| field.name != member.name);
            whole
                || is_filler(&member.name) && !is_variant
                || fits(ty, inside)
                || self.holds(ty, inside, ours)
        })
    }
}
