//! Ties function-pointer types to the symbols that are loaded into them at run time.
//!
//! A symbol's name flows from a string, through calls and local variables, until it meets a type:
//! in a turbofish, a cast, a `let`, a struct's field, a static or a function's result.

use std::collections::{HashMap, HashSet};
use std::mem;

use cuda_replay_build::Version;
use proc_macro2::Span;
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Expr, Lit, Member, Pat, ReturnType, Stmt, Token, Type};

use super::functions::Binding;
use super::outcome::{Kind, Place, Verdict};
use super::reference::family;
use super::rust::{Body, DefKind, Site, string_attribute};
use super::spelling::looks_like_cuda;
use super::{Checker, macros};

/// How many symbols one variable may hold: a name, and those that it falls back to.
const MAX_FALLBACKS: usize = 4;

/// A string that names a symbol.
#[derive(Clone)]
pub(super) struct Lookup {
    pub symbol: String,
    pub span: Span,
    pub binding: Binding,
    /// A C or byte string, which a message would not be.
    pub is_raw: bool,
    /// Whether the call that looks it up has been seen, so that `binding` is final.
    pub is_placed: bool,
}

impl Lookup {
    pub fn in_literal(literal: &Lit) -> Option<Self> {
        let (bytes, is_raw) = match literal {
            Lit::Str(text) => (text.value().into_bytes(), false),
            Lit::ByteStr(bytes) => (bytes.value(), true),
            Lit::CStr(text) => (text.value().into_bytes(), true),
            _ => return None,
        };
        let text = String::from_utf8(bytes).ok()?;
        let symbol = text.trim_end_matches('\0');
        looks_like_cuda(symbol).then(|| Self {
            symbol: symbol.to_owned(),
            span: literal.span(),
            binding: Binding::Loaded,
            is_raw: is_raw || symbol != text,
            is_placed: false,
        })
    }
}

/// The function pointers that have been checked, by file and byte offset, with their symbols.
pub(super) type Tied = HashMap<(usize, usize), HashSet<String>>;

impl<'a> Checker<'a> {
    pub fn loaded_functions(&mut self) {
        let program = self.program;
        let mut loose = Vec::new();
        for (file, source) in program.sources.files.iter().enumerate() {
            if ["cuGetProcAddress", "cudaGetDriverEntryPoint"]
                .iter()
                .any(|name| source.text.contains(name))
            {
                self.asks_by_release.insert(file);
            }
        }
        for (site, body) in program
            .bodies
            .iter()
            .filter(|(site, _)| program.sources.files[site.file].requested)
        {
            let mut flow = Flow {
                checker: self,
                site: site.clone(),
                free: Vec::new(),
                variables: HashMap::new(),
                loose: Vec::new(),
            };
            match *body {
                Body::Function(block, output) => {
                    flow.visit_block(block);
                    if let ReturnType::Type(_, ty) = output {
                        flow.settle(0, site, ty);
                    }
                }
                Body::Value(value, ty) => {
                    flow.visit_expr(value);
                    flow.settle(0, site, ty);
                }
                Body::Macro(call) => macros::item_macro(flow.checker, site, call),
            }
            flow.abandon(0);
            let Flow {
                loose: lookups,
                variables,
                ..
            } = flow;
            loose.extend(
                lookups
                    .into_iter()
                    .chain(variables.into_values().flatten())
                    .map(|lookup| (site, lookup)),
            );
        }
        self.tables();
        let declared: HashSet<_> = self
            .outcomes
            .iter()
            .map(|outcome| outcome.subject.clone())
            .collect();
        let families: HashSet<_> = declared.iter().map(|symbol| family(symbol)).collect();
        for (
            site,
            Lookup {
                symbol,
                span,
                is_raw,
                ..
            },
        ) in loose
        {
            let is_known = if is_raw {
                declared.contains(&symbol)
            } else {
                families.contains(family(&symbol))
            };
            if !is_known && self.headers.is_function(&symbol) {
                let verdict = Verdict::Unresolved(
                    "this string names it, and no function-pointer type is in sight".to_owned(),
                );
                let place = Place {
                    site: site.clone(),
                    name: span,
                    end: span,
                };
                self.outcomes
                    .push(place.outcome(Kind::Function, &symbol, verdict));
            }
        }
    }

    /// Checks a function pointer against a symbol, once.
    pub fn tie(
        &mut self,
        site: Site<'a>,
        function: &syn::TypeBareFn,
        symbol: &str,
        binding: Binding,
    ) {
        let symbols = self
            .tied
            .entry((site.file, function.fn_token.span.byte_range().start))
            .or_default();
        if symbols.insert(symbol.to_owned()) {
            let prototype = self.pointer_prototype(site, function);
            self.function(&prototype, symbol, binding);
        }
    }

    /// The fields and aliases that no string was seen to fill, by their own names.
    fn tables(&mut self) {
        let program = self.program;
        let tied: HashSet<_> = self.tied.keys().copied().collect();
        for def in &program.defs {
            let (named, is_dlopen) = match &def.kind {
                DefKind::Alias(ty) => (vec![(def.name.clone(), *ty)], false),
                DefKind::Record { fields, .. } => {
                    let named = fields.iter().filter_map(|field| {
                        let renamed = ["dlopen_name", "dlopen2_name"]
                            .iter()
                            .find_map(|name| string_attribute(&field.attrs, name)?.ok());
                        Some((
                            renamed.or(field.ident.as_ref().map(ToString::to_string))?,
                            &field.ty,
                        ))
                    });
                    let derives = def
                        .attributes
                        .iter()
                        .flat_map(|attribute| attribute.meta.require_list());
                    let is_dlopen = derives
                        .flat_map(|list| list.tokens.clone())
                        .any(|word| ["WrapperApi", "SymBorApi"].contains(&&*word.to_string()));
                    (named.collect(), is_dlopen)
                }
                _ => continue,
            };
            for (name, ty) in named {
                if let Some(symbol) = self
                    .headers
                    .symbol_spelled(&name)
                    .filter(|_| !self.headers.abi.aliases.contains_key(&name))
                    && let Some((site, function)) = program.function_in(&def.site, ty)
                    && function.abi.is_some()
                    && !tied.contains(&(site.file, function.fn_token.span.byte_range().start))
                {
                    self.tie(
                        site,
                        function,
                        symbol,
                        if is_dlopen {
                            Binding::Loaded
                        } else {
                            Binding::Guessed
                        },
                    );
                }
            }
        }
    }
}

struct Flow<'c, 'a> {
    checker: &'c mut Checker<'a>,
    site: Site<'a>,
    /// The look-ups in the expression being visited that have met no type yet.
    free: Vec<Lookup>,
    variables: HashMap<String, Vec<Lookup>>,
    /// Those that never met one.
    loose: Vec<Lookup>,
}

impl<'a> Flow<'_, 'a> {
    /// Ties the look-ups from `start` on to `ty`, if that holds a function pointer.
    fn settle(&mut self, start: usize, site: &Site<'a>, ty: &Type) {
        if self.free.len() > start
            && let Some((mut site, function)) = self.checker.program.function_in(site, ty)
        {
            site.condition = format!("{} {}", site.condition, self.site.condition)
                .trim()
                .into();
            // A plain string after the first is a message: `get(name).expect("cuInit")`.
            for (index, lookup) in self.free.split_off(start).into_iter().enumerate() {
                if lookup.is_raw || index == 0 && function.abi.is_some() {
                    self.checker
                        .tie(site.clone(), function, &lookup.symbol, lookup.binding);
                }
            }
        }
    }

    fn abandon(&mut self, start: usize) {
        self.loose.extend(self.free.drain(start..));
    }

    fn settle_generics(
        &mut self,
        start: usize,
        generics: Option<&syn::AngleBracketedGenericArguments>,
    ) {
        for argument in generics.into_iter().flat_map(|generics| &generics.args) {
            if let syn::GenericArgument::Type(ty) = argument {
                self.settle(start, &self.site.clone(), ty);
            }
        }
    }

    fn local(&mut self, local: &syn::Local) {
        let start = self.free.len();
        local
            .init
            .iter()
            .for_each(|init| self.visit_local_init(init));
        let mut pattern = &local.pat;
        if let Pat::Type(typed) = pattern {
            self.settle(start, &self.site.clone(), &typed.ty);
            pattern = &typed.pat;
        }
        if let Pat::TupleStruct(wrapper) = pattern {
            pattern = wrapper.elems.first().unwrap_or(pattern);
        }
        if let Pat::Ident(variable) = pattern {
            self.assign(variable.ident.to_string(), start);
        }
    }

    fn assign(&mut self, variable: String, start: usize) {
        let shadowed = self.variables.insert(variable, self.free.split_off(start));
        self.loose.extend(shadowed.into_iter().flatten());
    }

    /// Visits a call's arguments. `cuGetProcAddress` takes a name, a place and a release.
    fn arguments(&mut self, callee: &str, arguments: &Punctuated<Expr, Token![,]>) {
        let start = self.free.len();
        arguments
            .iter()
            .for_each(|argument| self.visit_expr(argument));
        let (checker, site) = (&self.checker, &self.site);
        let callee = callee.replace('_', "").to_lowercase();
        let by_release = callee.contains("driverentrypoint")
            || callee.contains("getproc") && arguments.len() >= 4;
        if by_release && let Some(lookup) = self.free.get_mut(start) {
            let release = arguments
                .get(2)
                .and_then(|release| checker.program.eval(site, release)?.try_into().ok());
            lookup.is_placed = true;
            match release
                .and_then(|release| checker.headers.symbol_at(&lookup.symbol, Version(release)))
            {
                Some(symbol) => {
                    (lookup.symbol, lookup.binding) = (symbol.clone(), Binding::Versioned)
                }
                None => lookup.binding = Binding::Guessed,
            }
            let mut place = Variable(None);
            arguments
                .get(1)
                .into_iter()
                .for_each(|argument| place.visit_expr(argument));
            place
                .0
                .into_iter()
                .for_each(|variable| self.assign(variable, start));
        } else if checker.asks_by_release.contains(&site.file) {
            // A helper here may ask `cuGetProcAddress`, which picks a version for a plain name.
            let is_exact = ["get", "dlsym", "getprocaddress"].contains(&callee.as_str());
            for lookup in self.free[start..]
                .iter_mut()
                .filter(|lookup| !lookup.is_placed)
            {
                lookup.is_placed = is_exact;
                lookup.binding = if is_exact {
                    Binding::Loaded
                } else {
                    Binding::Guessed
                };
            }
        }
    }
}

/// The last name in `module::name` or `(table.name)`.
fn callee_name(callee: &Expr) -> String {
    match callee {
        Expr::Paren(inner) => callee_name(&inner.expr),
        Expr::Path(path) => path
            .path
            .segments
            .last()
            .map(|last| last.ident.to_string())
            .unwrap_or_default(),
        Expr::Field(syn::ExprField {
            member: Member::Named(name),
            ..
        }) => name.to_string(),
        _ => String::new(),
    }
}

/// The first variable in an expression.
struct Variable(Option<String>);

impl Visit<'_> for Variable {
    fn visit_expr_path(&mut self, path: &syn::ExprPath) {
        self.0 = self
            .0
            .take()
            .or(path.path.get_ident().map(ToString::to_string));
    }
}

impl Visit<'_> for Flow<'_, '_> {
    fn visit_item(&mut self, _: &syn::Item) {}

    fn visit_attribute(&mut self, _: &syn::Attribute) {}

    fn visit_block(&mut self, block: &syn::Block) {
        let inner = self.checker.program.enter(&self.site, block);
        let outer = mem::replace(&mut self.site, inner.clone());
        for statement in &block.stmts {
            let start = self.free.len();
            self.site = inner.within(statement);
            match statement {
                Stmt::Local(local) => self.local(local),
                _ => self.visit_stmt(statement),
            }
            if !matches!(statement, Stmt::Expr(_, None)) {
                self.abandon(start);
            }
        }
        self.site = outer;
    }

    fn visit_expr(&mut self, expression: &Expr) {
        let (start, program) = (self.free.len(), self.checker.program);
        match expression {
            Expr::Lit(literal) => self.free.extend(Lookup::in_literal(&literal.lit)),
            Expr::Path(path) => match path
                .path
                .get_ident()
                .and_then(|name| self.variables.get(&name.to_string()))
            {
                Some(lookups) => self
                    .free
                    .extend(lookups.iter().take(MAX_FALLBACKS).cloned()),
                None => {
                    if let Some(Expr::Lit(literal)) = program.expression_of(&self.site, &path.path)
                    {
                        let lookup = Lookup::in_literal(&literal.lit);
                        self.free.extend(lookup.map(|lookup| Lookup {
                            span: syn::spanned::Spanned::span(path),
                            ..lookup
                        }));
                    }
                }
            },
            Expr::Call(call) => {
                let segments = match &*call.func {
                    Expr::Path(callee) => Some(&callee.path.segments),
                    _ => None,
                };
                // What is called is used up: its result is not the function that was loaded.
                self.visit_expr(&call.func);
                self.abandon(start);
                self.arguments(&callee_name(&call.func), &call.args);
                for segment in segments.into_iter().flatten() {
                    if let syn::PathArguments::AngleBracketed(generics) = &segment.arguments {
                        self.settle_generics(start, Some(generics));
                    }
                }
            }
            Expr::MethodCall(call) => {
                self.visit_expr(&call.receiver);
                self.arguments(&call.method.to_string(), &call.args);
                self.settle_generics(start, call.turbofish.as_ref());
            }
            Expr::Cast(cast) => {
                self.visit_expr(&cast.expr);
                self.settle(start, &self.site.clone(), &cast.ty);
            }
            Expr::Struct(literal) => {
                for field in &literal.fields {
                    self.visit_expr(&field.expr);
                    if let Member::Named(name) = &field.member
                        && let Some((site, ty)) =
                            program.field_type(&self.site, &literal.path, name)
                    {
                        self.settle(start, site, ty);
                    }
                    self.abandon(start);
                }
            }
            // A test of a pointer, or a list of several, says nothing about one type.
            Expr::Binary(_) | Expr::Tuple(_) | Expr::Array(_) | Expr::Field(_) => {
                visit::visit_expr(self, expression);
                self.abandon(start);
            }
            _ => visit::visit_expr(self, expression),
        }
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        let lookups = macros::scan(self.checker, &self.site, call);
        self.free.extend(lookups);
    }
}
