//! Collects every definition, with the scope that it stands in.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::{mem, ptr};

use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ForeignItem, Ident, ImplItem, Item, Stmt, Type, UseTree};

use super::cfg::{attributes_of, open_condition};
use super::sources::{FileId, Sources};
use super::types::{Laid, Misfit, Ty};
use crate::check::reference::Reference;

pub(in crate::check) type DefId = usize;
pub(super) type ScopeId = usize;

/// Where a piece of syntax stands.
#[derive(Clone)]
pub(in crate::check) struct Site<'a> {
    pub file: FileId,
    pub(super) scope: ScopeId,
    /// The open `cfg`s round it, as text.
    pub condition: Rc<str>,
    /// What `Self` means.
    pub(super) this: Option<&'a syn::Path>,
}

impl Site<'_> {
    /// This site, inside something with these attributes.
    pub fn under(&self, attributes: &[Attribute]) -> Self {
        let mut site = self.clone();
        if let Some(condition) = open_condition(attributes) {
            site.condition = format!("{} {condition}", self.condition).trim().into();
        }
        site
    }

    /// This site, inside a statement.
    pub fn within(&self, statement: &Stmt) -> Self {
        let attributes = match statement {
            Stmt::Expr(expression, _) => attributes_of!(expression, Expr::{Block, Unsafe, If}),
            other => attributes_of!(other, Stmt::{Local, Macro}),
        };
        self.under(attributes.map_or(&[], Vec::as_slice))
    }
}

pub(in crate::check) struct Def<'a> {
    pub name: String,
    pub site: Site<'a>,
    pub attributes: &'a [Attribute],
    /// Its name and its last token.
    pub spans: (Span, Span),
    pub kind: DefKind<'a>,
}

pub(in crate::check) enum DefKind<'a> {
    Module(ScopeId),
    Import(Vec<String>),
    Alias(&'a Type),
    Record {
        union: bool,
        fields: Vec<&'a syn::Field>,
    },
    Enum(&'a syn::ItemEnum),
    ExternType,
    Const(&'a Expr),
    Function(&'a syn::Signature),
}

/// Code that may load a symbol at run time.
pub(in crate::check) enum Body<'a> {
    Function(&'a syn::Block, &'a syn::ReturnType),
    Value(&'a Expr, &'a Type),
    Macro(&'a syn::Macro),
}

/// A module, or a block that declares items.
#[derive(Default)]
pub(super) struct Scope {
    pub parent: Option<ScopeId>,
    pub is_block: bool,
    pub names: HashMap<String, Vec<DefId>>,
    pub glob_paths: Vec<Vec<String>>,
    pub globs: Vec<ScopeId>,
}

/// Everything that the sources define, and what has been worked out about it so far.
pub(in crate::check) struct Program<'a> {
    pub sources: &'a Sources,
    pub defs: Vec<Def<'a>>,
    pub bodies: Vec<(Site<'a>, Body<'a>)>,
    pub(super) scopes: Vec<Scope>,
    pub(super) crates: HashMap<&'a str, ScopeId>,
    /// Associated constants, by the names of their type and their own.
    pub(super) associated: HashMap<(String, String), DefId>,
    pub(super) headers: &'a Reference,
    /// CUDA's types that the sources use and do not define, each with a use.
    pub assumed: RefCell<HashMap<String, (Site<'a>, Span)>>,
    blocks: HashMap<*const syn::Block, ScopeId>,
    pub(super) types: RefCell<HashMap<DefId, Ty>>,
    pub(super) layouts: RefCell<HashMap<DefId, Result<Rc<Laid>, Misfit>>>,
    pub(super) values: RefCell<HashMap<DefId, Option<i128>>>,
    /// How many definitions are being worked out, each for the one before.
    pub(super) depth: Cell<usize>,
}

impl<'a> Program<'a> {
    pub fn new(sources: &'a Sources, headers: &'a Reference) -> Self {
        let mut program = Self {
            sources,
            headers,
            assumed: RefCell::default(),
            defs: Vec::new(),
            bodies: Vec::new(),
            scopes: Vec::new(),
            crates: HashMap::new(),
            associated: HashMap::new(),
            blocks: HashMap::new(),
            types: RefCell::default(),
            layouts: RefCell::default(),
            values: RefCell::default(),
            depth: Cell::new(0),
        };
        for &(file, ref name) in &sources.roots {
            let scope = program.add_scope(None, false);
            program
                .crates
                .extend(name.as_deref().map(|name| (name, scope)));
            let site = Site {
                file,
                scope,
                condition: "".into(),
                this: None,
            };
            Indexer {
                program: &mut program,
                site,
            }
            .file(file);
        }
        program.link_globs();
        program
    }

    /// `site`, inside a block.
    pub fn enter(&self, site: &Site<'a>, block: &syn::Block) -> Site<'a> {
        let scope = self.blocks.get(&ptr::from_ref(block)).copied();
        Site {
            scope: scope.unwrap_or(site.scope),
            ..site.clone()
        }
    }

    fn add_scope(&mut self, parent: Option<ScopeId>, is_block: bool) -> ScopeId {
        self.scopes.push(Scope {
            parent,
            is_block,
            ..Scope::default()
        });
        self.scopes.len() - 1
    }
}

struct Indexer<'p, 'a> {
    program: &'p mut Program<'a>,
    site: Site<'a>,
}

impl<'a> Indexer<'_, 'a> {
    fn at(&mut self, site: Site<'a>, visit: impl FnOnce(&mut Self)) {
        let outer = mem::replace(&mut self.site, site);
        visit(self);
        self.site = outer;
    }

    fn file(&mut self, file: FileId) {
        if let Ok(syntax) = &self.program.sources.files[file].syntax {
            let site = Site {
                file,
                ..self.site.under(&syntax.attrs)
            };
            self.at(site, |indexer| indexer.visit_file(syntax));
        }
    }

    fn add(
        &mut self,
        name: &Ident,
        attributes: &'a [Attribute],
        end: Span,
        kind: DefKind<'a>,
    ) -> DefId {
        let (name, spans, site) = (
            name.unraw().to_string(),
            (name.span(), end),
            self.site.clone(),
        );
        self.program.defs.push(Def {
            name,
            site,
            attributes,
            spans,
            kind,
        });
        self.program.defs.len() - 1
    }

    fn define(&mut self, name: &Ident, attributes: &'a [Attribute], end: Span, kind: DefKind<'a>) {
        let id = self.add(name, attributes, end, kind);
        let name = self.program.defs[id].name.clone();
        self.program.scopes[self.site.scope]
            .names
            .entry(name)
            .or_default()
            .push(id);
    }

    fn body(&mut self, body: Body<'a>) {
        self.program.bodies.push((self.site.clone(), body));
    }

    fn import(&mut self, mut path: Vec<String>, parent: Option<&Ident>, tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.unraw().to_string());
                return self.import(path, Some(&step.ident), &step.tree);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.import(path.clone(), parent, tree));
            }
            UseTree::Glob(_) => return self.program.scopes[self.site.scope].glob_paths.push(path),
            UseTree::Name(leaf) if leaf.ident == "self" => {
                (&leaf.ident, parent.unwrap_or(&leaf.ident))
            }
            UseTree::Name(leaf) => (&leaf.ident, &leaf.ident),
            UseTree::Rename(leaf) => (&leaf.ident, &leaf.rename),
        };
        path.extend((name != "self").then(|| name.unraw().to_string()));
        self.define(alias, &[], alias.span(), DefKind::Import(path));
    }

    fn item(&mut self, item: &'a Item) {
        let child = |span| self.program.sources.child(self.site.file, span);
        match item {
            Item::Mod(module) => {
                let file = child(module.ident.span());
                let scope = self.program.add_scope(Some(self.site.scope), false);
                self.define(
                    &module.ident,
                    &[],
                    module.ident.span(),
                    DefKind::Module(scope),
                );
                self.site.scope = scope;
                file.into_iter().for_each(|file| self.file(file));
            }
            Item::Macro(call) => match child(call.mac.bang_token.span) {
                Some(file) => self.file(file),
                None => self.body(Body::Macro(&call.mac)),
            },
            Item::Use(item) => self.import(Vec::new(), None, &item.tree),
            Item::Type(item) => self.define(
                &item.ident,
                &item.attrs,
                item.semi_token.span,
                DefKind::Alias(&item.ty),
            ),
            Item::Struct(item) => {
                let kind = DefKind::Record {
                    union: false,
                    fields: item.fields.iter().collect(),
                };
                let end = item
                    .semi_token
                    .map_or_else(|| item.fields.span(), |semicolon| semicolon.span);
                self.define(&item.ident, &item.attrs, end, kind);
            }
            Item::Union(item) => {
                let kind = DefKind::Record {
                    union: true,
                    fields: item.fields.named.iter().collect(),
                };
                self.define(
                    &item.ident,
                    &item.attrs,
                    item.fields.brace_token.span.close(),
                    kind,
                );
            }
            Item::Enum(item) => self.define(
                &item.ident,
                &item.attrs,
                item.brace_token.span.close(),
                DefKind::Enum(item),
            ),
            Item::Const(item) => {
                self.define(
                    &item.ident,
                    &item.attrs,
                    item.semi_token.span,
                    DefKind::Const(&item.expr),
                );
                self.body(Body::Value(&item.expr, &item.ty));
            }
            Item::Static(item) => self.body(Body::Value(&item.expr, &item.ty)),
            Item::Fn(item) => self.body(Body::Function(&item.block, &item.sig.output)),
            Item::Impl(block) => {
                self.site.this = match &*block.self_ty {
                    Type::Path(ty) => Some(&ty.path),
                    _ => None,
                };
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }
}

impl<'a> Visit<'a> for Indexer<'_, 'a> {
    fn visit_item(&mut self, item: &'a Item) {
        let attributes = attributes_of!(item, Item::{Const, Enum, Fn, ForeignMod, Impl, Macro, Mod, Static, Struct, Type, Union});
        let site = self.site.under(attributes.map_or(&[], Vec::as_slice));
        self.at(site, |indexer| indexer.item(item));
    }

    fn visit_foreign_item(&mut self, item: &'a ForeignItem) {
        match item {
            ForeignItem::Fn(item) => self.at(self.site.under(&item.attrs), |indexer| {
                indexer.add(
                    &item.sig.ident,
                    &item.attrs,
                    item.semi_token.span,
                    DefKind::Function(&item.sig),
                );
            }),
            ForeignItem::Type(item) => {
                self.define(&item.ident, &[], item.semi_token.span, DefKind::ExternType)
            }
            ForeignItem::Macro(call) => self.body(Body::Macro(&call.mac)),
            _ => {}
        }
    }

    fn visit_impl_item(&mut self, item: &'a ImplItem) {
        let attributes = attributes_of!(item, ImplItem::{Const, Fn});
        self.at(
            self.site.under(attributes.map_or(&[], Vec::as_slice)),
            |indexer| {
                match item {
                    ImplItem::Const(item) => {
                        let id = indexer.add(
                            &item.ident,
                            &item.attrs,
                            item.semi_token.span,
                            DefKind::Const(&item.expr),
                        );
                        let owner = indexer.site.this.and_then(|path| path.segments.last());
                        let key =
                            owner.map(|owner| (owner.ident.to_string(), item.ident.to_string()));
                        indexer.program.associated.extend(key.map(|key| (key, id)));
                    }
                    ImplItem::Fn(item) => {
                        indexer.body(Body::Function(&item.block, &item.sig.output))
                    }
                    ImplItem::Macro(call) => indexer.body(Body::Macro(&call.mac)),
                    _ => {}
                }
                visit::visit_impl_item(indexer, item);
            },
        );
    }

    fn visit_trait_item_fn(&mut self, item: &'a syn::TraitItemFn) {
        if let Some(block) = &item.default {
            self.body(Body::Function(block, &item.sig.output));
            self.visit_block(block);
        }
    }

    fn visit_block(&mut self, block: &'a syn::Block) {
        let mut site = self.site.clone();
        if block
            .stmts
            .iter()
            .any(|statement| matches!(statement, Stmt::Item(_)))
        {
            site.scope = self.program.add_scope(Some(site.scope), true);
            self.program.blocks.insert(block, site.scope);
        }
        for statement in &block.stmts {
            self.at(site.within(statement), |indexer| {
                indexer.visit_stmt(statement)
            });
        }
    }
}
