//! Checks a prototype against the symbol that it will really call.

use cuda_replay_build::abi::{Signature, Type};
use proc_macro2::Span;
use syn::spanned::Spanned;
use syn::{FnArg, Pat, ReturnType};

use super::compare::Uses;
use super::outcome::{Faults, Kind, Place, Verdict};
use super::reference::family;
use super::rust::{
    DefId, DefKind, Misfit, Site, Ty, has_open_abi, open_condition, string_attribute,
};
use super::spelling::{abbreviates, is_runtime, looks_like_cuda};
use super::{Checker, Level};

/// How a prototype came by its symbol.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Binding {
    Linked,
    Loaded,
    /// By `cuGetProcAddress`, for a release.
    Versioned,
    /// By its name, with no sight of which version of that name is loaded.
    Guessed,
}

pub(super) struct Prototype<'a> {
    place: Place<'a>,
    parameters: Vec<Parameter>,
    result: (Ty, Span),
    /// Why it cannot be compared at all.
    misfit: Option<Misfit>,
}

struct Parameter {
    name: String,
    span: Span,
    ty: Ty,
}

impl<'a> Checker<'a> {
    /// Checks a function of an `extern` block.
    pub fn linked_function(&mut self, id: DefId) {
        let def = &self.program.defs[id];
        let DefKind::Function(signature) = def.kind else {
            return;
        };
        let symbol = match string_attribute(def.attributes, "link_name") {
            // bindgen marks a name that must not be decorated.
            Some(Ok(name)) => name.trim_start_matches('\u{1}').to_owned(),
            _ => def.name.clone(),
        };
        if !looks_like_cuda(&symbol) {
            return;
        }
        let mut prototype = self.prototype(Place::of(def), signature);
        if has_open_abi(def.attributes)
            || matches!(string_attribute(def.attributes, "link_name"), Some(Err(_)))
        {
            prototype.misfit = Some(Misfit::Unknown(
                "its `link_name` depends on a `cfg` or a macro".to_owned(),
            ));
        }
        self.function(&prototype, &symbol, Binding::Linked);
    }

    pub fn prototype(&self, place: Place<'a>, signature: &syn::Signature) -> Prototype<'a> {
        let inputs = signature.inputs.iter().filter_map(|input| match input {
            FnArg::Typed(input) => Some(input),
            FnArg::Receiver(_) => None,
        });
        let inputs = inputs.map(|input| {
            let name = match &*input.pat {
                Pat::Ident(name) => Some(&name.ident),
                _ => None,
            };
            (name, &*input.ty, &input.attrs[..])
        });
        self.lower_prototype(
            place,
            inputs,
            &signature.output,
            signature.variadic.is_some(),
        )
    }

    pub fn pointer_prototype(&self, site: Site<'a>, function: &syn::TypeBareFn) -> Prototype<'a> {
        let place = Place {
            site,
            name: function.fn_token.span,
            end: function.span(),
        };
        let inputs = function.inputs.iter().map(|input| {
            (
                input.name.as_ref().map(|(name, _)| name),
                &input.ty,
                &input.attrs[..],
            )
        });
        let mut prototype =
            self.lower_prototype(place, inputs, &function.output, function.variadic.is_some());
        if function.abi.is_none() {
            prototype.misfit = Some(Misfit::Wrong(
                "without `extern \"C\"`, this has Rust's calling convention".to_owned(),
            ));
        }
        prototype
    }

    fn lower_prototype<'s>(
        &self,
        place: Place<'a>,
        inputs: impl Iterator<Item = (Option<&'s syn::Ident>, &'s syn::Type, &'s [syn::Attribute])>,
        output: &ReturnType,
        variadic: bool,
    ) -> Prototype<'a> {
        let mut misfit = variadic.then(|| Misfit::Wrong("no CUDA function is variadic".to_owned()));
        let parameters = Vec::from_iter(inputs.map(|(name, ty, attributes)| {
            if let Some(condition) = open_condition(attributes) {
                misfit = Some(Misfit::Unknown(format!(
                    "an argument depends on `{condition}`"
                )));
            }
            Parameter {
                name: name.map(ToString::to_string).unwrap_or_default(),
                span: ty.span(),
                ty: self.program.lower(&place.site, ty),
            }
        }));
        let span = match output {
            ReturnType::Default => place.name,
            ReturnType::Type(_, ty) => ty.span(),
        };
        let result = (self.program.result(&place.site, output), span);
        Prototype {
            place,
            parameters,
            result,
            misfit,
        }
    }

    pub fn function(&mut self, prototype: &Prototype<'a>, symbol: &str, binding: Binding) {
        self.apis_in_use
            .insert((prototype.place.site.file, is_runtime(symbol)));
        let verdict = match &prototype.misfit {
            Some(Misfit::Unknown(reason)) => Verdict::Unresolved(reason.clone()),
            _ if self.headers.abi.functions.contains_key(symbol) => {
                self.exported(prototype, symbol, binding)
            }
            _ => self.not_exported(symbol, binding),
        };
        self.outcomes
            .push(prototype.place.outcome(Kind::Function, symbol, verdict));
    }

    fn not_exported(&self, symbol: &str, binding: Binding) -> Verdict {
        let (headers, release) = (self.headers, self.headers.abi.version);
        let versions = headers.versions(symbol);
        let (message, fix) = if headers.is_device_function(symbol) {
            (
                format!("`{symbol}` is a device function, and no host library exports it"),
                "remove the declaration, and call it from a kernel".to_owned(),
            )
        } else if binding == Binding::Linked && !versions.is_empty() {
            (
                format!("CUDA {release} exports no `{symbol}`"),
                format!("link one of its versions: `{}`", versions.join("`, `")),
            )
        } else {
            return Verdict::Unresolved(format!(
                "the driver and runtime headers of CUDA {release} do not declare it"
            ));
        };
        let header = match versions.last() {
            Some(newest) => self.signature(newest).in_c(newest),
            None => format!("__device__ {symbol}(...)"),
        };
        Verdict::Finding {
            level: Level::Error,
            message,
            labels: Vec::new(),
            header,
            fix,
        }
    }

    fn exported(&mut self, prototype: &Prototype<'a>, symbol: &str, binding: Binding) -> Verdict {
        let headers = self.headers;
        let release = headers.abi.version;
        // The version that C source means by this name, where the plain symbol is a retired one.
        let meant = headers.abi.renames.get(symbol).map(String::as_str);
        let mut others = meant
            .into_iter()
            .chain(headers.versions(symbol).iter().rev().map(String::as_str));
        let (faults, uses) = self.differences(prototype, symbol);
        let fitting = match self.fits_throughout(prototype, symbol) {
            true => None,
            false => others.find(|other| self.fits_throughout(prototype, other)),
        };
        let rebind = |symbol: &str| match binding {
            Binding::Linked => format!("add `#[link_name = \"{symbol}\"]`"),
            Binding::Versioned => {
                let since = headers.abi.functions[symbol].since.unwrap_or(release);
                format!("ask for version {}", since.0)
            }
            _ => format!("load `{symbol}`"),
        };
        if let Some(other) = fitting {
            self.uses.extend(self.differences(prototype, other).1);
            if binding == Binding::Guessed {
                return Verdict::Unresolved(format!(
                    "it fits `{other}` and not `{symbol}`, and which is loaded cannot be seen"
                ));
            }
            return Verdict::Finding {
                level: Level::Error,
                message: format!(
                    "this is the prototype of `{other}`, but the symbol `{symbol}` is another function"
                ),
                labels: faults.labels,
                header: self.signature(symbol).in_c(symbol),
                fix: rebind(other),
            };
        }
        if let Some(meant) = meant
            && faults.is_empty()
            && matches!(binding, Binding::Linked | Binding::Loaded)
        {
            self.uses.extend(uses);
            return Verdict::Finding {
                level: Level::Warning,
                message: format!(
                    "the symbol `{symbol}` is retired: in CUDA {release} the name means `{meant}`"
                ),
                labels: Vec::new(),
                header: self.signature(meant).in_c(meant),
                fix: format!(
                    "{}, declared as `fn {symbol}{}`",
                    rebind(meant),
                    self.signature(meant)
                ),
            };
        }
        // A prototype that fits no version is best mended to the current one.
        let target = meant
            .filter(|_| !faults.labels.is_empty())
            .unwrap_or(symbol);
        let (faults, uses) = self.differences(prototype, target);
        self.uses.extend(uses);
        faults.verdict(|| {
            let declare = format!(
                "declare it as `fn {}{}`",
                family(symbol),
                self.signature(target)
            );
            let fix = if target == symbol {
                declare
            } else {
                format!("{}, and {declare}", rebind(target))
            };
            (
                format!("`{symbol}` does not match CUDA {release}"),
                self.signature(target).in_c(target),
                fix,
            )
        })
    }

    fn signature(&self, symbol: &str) -> &'a Signature {
        &self.headers.abi.functions[symbol].signature
    }

    /// Whether nothing is wrong in the prototype, nor in the structs that it passes.
    fn fits_throughout(&self, prototype: &Prototype<'a>, symbol: &str) -> bool {
        let (faults, uses) = self.differences(prototype, symbol);
        let mut records = uses
            .into_iter()
            .filter(|(_, name)| self.headers.abi.records.contains_key(*name));
        faults.labels.is_empty()
            && records.all(|(id, name)| {
                self.record_faults(id, name, &mut Uses::new())
                    .labels
                    .is_empty()
            })
    }

    fn differences(&self, prototype: &Prototype<'a>, symbol: &str) -> (Faults, Uses<'a>) {
        let signature = self.signature(symbol);
        let (ours, theirs) = (&prototype.parameters, &signature.parameters);
        let (mut faults, mut uses) = (Faults::default(), Uses::new());
        faults.note(
            prototype.place.name,
            prototype.misfit.clone().map_or(Ok(()), Err),
        );
        if ours.len() != theirs.len() {
            faults.wrong(
                prototype.place.name,
                format!(
                    "{} arguments, where the header has {}",
                    ours.len(),
                    theirs.len()
                ),
            );
        }
        for (index, (parameter, expected)) in ours.iter().zip(theirs).enumerate() {
            // Past a missing argument, every one differs.
            if ours.len() != theirs.len() && faults.labels.len() > 1 {
                break;
            }
            let mut others = 0..ours.len().min(theirs.len());
            let partner = others.find(|&other| self.are_swapped(ours, signature, index, other));
            if let Some(other) = partner {
                faults.wrong(
                    parameter.span,
                    format!(
                        "swapped with argument {}: the header has `{}` here",
                        other + 1,
                        expected.name
                    ),
                );
            } else {
                faults.note(
                    parameter.span,
                    self.compare(&parameter.ty, &expected.ty, &mut uses),
                );
            }
        }
        faults.note(
            prototype.result.1,
            self.compare(&prototype.result.0, &signature.returns, &mut uses),
        );
        (faults, uses)
    }

    /// Whether each of two arguments is what the header has in the other's place, and not in its
    /// own: by name, by kind of handle, or by being a pointer or a number.
    fn are_swapped(&self, ours: &[Parameter], theirs: &'a Signature, a: usize, b: usize) -> bool {
        let abi = &self.headers.abi;
        let theirs = &theirs.parameters;
        let by_name = |i: usize, j: usize| abbreviates(&ours[i].name, &theirs[j].name);
        let by_type = |i: usize, j: usize| match (&ours[i].ty, abi.resolve(&theirs[j].ty)) {
            (Ty::Handle(tag), Type::Pointer { to, .. }) => {
                matches!(abi.resolve(to), Type::Named(name) if **tag == **name)
            }
            (Ty::Pointer(_), ty @ Type::Pointer { .. }) => {
                self.compare(&ours[i].ty, ty, &mut Uses::new()).is_ok()
            }
            // With an argument missing, numbers and pointers are merely shifted.
            (Ty::Integer(size), Type::Scalar(scalar)) => {
                *size == scalar.size && ours.len() == theirs.len()
            }
            _ => false,
        };
        let crossed =
            |is: &dyn Fn(usize, usize) -> bool| is(a, b) && is(b, a) && !is(a, a) && !is(b, b);
        crossed(&by_name) || crossed(&by_type) && !(by_name(a, a) && by_name(b, b))
    }
}
