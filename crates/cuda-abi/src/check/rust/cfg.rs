//! Conditional compilation, where a condition is true, false, or open because nobody said.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::env::consts;
use std::mem;

use cuda_replay_build::Version;
use quote::ToTokens;
use syn::punctuated::Punctuated;
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Expr, ForeignItem, ImplItem, Item, Lit, Meta, Stmt, Token};

/// Decides conditions, and strips a file of what they turn off.
pub(in crate::check) struct Cfg {
    release: Version,
    /// With none given, every feature is open.
    features: Option<BTreeSet<String>>,
    /// How many items it has stripped.
    pub disabled: usize,
    /// The releases that conditions have named.
    pub releases: RefCell<BTreeSet<Version>>,
}

impl Cfg {
    pub fn new(release: Version, features: Option<&[String]>) -> Self {
        let features = features.map(|names| names.iter().cloned().collect());
        Self {
            release,
            features,
            disabled: 0,
            releases: RefCell::default(),
        }
    }

    /// Whether the attributes' owner may be compiled. Only open conditions stay among them.
    pub fn keep(&self, attributes: &mut Vec<Attribute>) -> bool {
        let mut pending = mem::take(attributes);
        pending.reverse();
        while let Some(attribute) = pending.pop() {
            let is_cfg = attribute.path().is_ident("cfg");
            let mut arguments = match is_cfg || attribute.path().is_ident("cfg_attr") {
                true => arguments(&attribute.meta).into_iter(),
                false => Vec::new().into_iter(),
            };
            match arguments
                .next()
                .and_then(|predicate| self.holds(&predicate))
            {
                Some(false) if is_cfg => return false,
                Some(false) => {}
                Some(true) => pending.extend(arguments.rev().map(|meta| Attribute {
                    meta,
                    ..attribute.clone()
                })),
                None => attributes.push(attribute),
            }
        }
        true
    }

    fn holds(&self, predicate: &Meta) -> Option<bool> {
        let name = predicate.path().get_ident()?.to_string();
        match predicate {
            Meta::List(_) => {
                let values = Vec::from_iter(arguments(predicate).iter().map(|p| self.holds(p)));
                let decided_by = |value| match values.contains(&Some(value)) {
                    true => Some(value),
                    false => (!values.contains(&None)).then_some(!value),
                };
                match name.as_str() {
                    "any" => decided_by(true),
                    "all" => decided_by(false),
                    "not" => values.first()?.map(|value| !value),
                    _ => None,
                }
            }
            Meta::Path(_) if name == "unix" || name == "windows" => Some(name == consts::FAMILY),
            Meta::Path(_) => self.names_release(&name),
            Meta::NameValue(pair) => {
                let Expr::Lit(syn::ExprLit {
                    lit: Lit::Str(value),
                    ..
                }) = &pair.value
                else {
                    return None;
                };
                let value = value.value();
                match name.as_str() {
                    "feature" => match &self.features {
                        Some(on) => {
                            Some(on.contains(&value) || self.names_release(&value) == Some(true))
                        }
                        None => self.names_release(&value),
                    },
                    "target_os" => Some(value == consts::OS),
                    "target_family" => Some(value == consts::FAMILY),
                    "target_arch" => Some(value == consts::ARCH),
                    "target_pointer_width" => Some(value == "64"),
                    _ => None,
                }
            }
        }
    }

    /// For a name like cudarc's `cuda-12080`, whether that is the headers' release.
    fn names_release(&self, name: &str) -> Option<bool> {
        let digits = name.strip_prefix("cuda")?.strip_prefix(['-', '_'])?;
        let release = Version(digits.parse().ok().filter(|_| digits.len() == 5)?);
        self.releases.borrow_mut().insert(release);
        Some(release == self.release)
    }

    fn retain_items<T>(
        &mut self,
        items: &mut Vec<T>,
        attributes: fn(&mut T) -> Option<&mut Vec<Attribute>>,
    ) {
        let before = items.len();
        items.retain_mut(|item| attributes(item).is_none_or(|attributes| self.keep(attributes)));
        self.disabled += before - items.len();
    }

    fn retain<T>(
        &self,
        list: &mut Punctuated<T, Token![,]>,
        attributes: fn(&mut T) -> &mut Vec<Attribute>,
    ) {
        let kept = |mut element| self.keep(attributes(&mut element)).then_some(element);
        *list = mem::take(list).into_iter().filter_map(kept).collect();
    }
}

fn arguments(meta: &Meta) -> Vec<Meta> {
    let list = meta
        .require_list()
        .and_then(|list| list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated));
    list.into_iter().flatten().collect()
}

/// The text of the open conditions that decide whether the attributes' owner exists.
pub(in crate::check) fn open_condition(attributes: &[Attribute]) -> Option<String> {
    let conditions = attributes
        .iter()
        .filter(|attribute| attribute.path().is_ident("cfg"));
    let texts = conditions.map(|attribute| attribute.meta.to_token_stream().to_string());
    texts.reduce(|all, next| format!("{all} {next}"))
}

/// Whether an open condition decides the owner's layout or symbol.
pub(in crate::check) fn has_open_abi(attributes: &[Attribute]) -> bool {
    let open = attributes
        .iter()
        .filter(|attribute| attribute.path().is_ident("cfg_attr"));
    let mut applied = open.flat_map(|attribute| arguments(&attribute.meta));
    applied.any(|meta| meta.path().is_ident("repr") || meta.path().is_ident("link_name"))
}

/// Matches the variants of a syntax enum that have attributes.
macro_rules! attributes_of {
    ($value:expr, $kind:ident::$variants:tt, mut) => {
        attributes_of!($value, $kind::$variants, node => &mut node.attrs)
    };
    ($value:expr, $kind:ident::$variants:tt) => {
        attributes_of!($value, $kind::$variants, node => &node.attrs)
    };
    ($value:expr, $kind:ident::{$($variant:ident),*}, $node:ident => $attributes:expr) => {
        match $value {
            $($kind::$variant($node) => Some($attributes),)*
            _ => None,
        }
    };
}
pub(super) use attributes_of;

fn of_item(item: &mut Item) -> Option<&mut Vec<Attribute>> {
    attributes_of!(item, Item::{Const, Enum, Fn, ForeignMod, Impl, Macro, Mod, Static, Struct, Trait, Type, Union, Use}, mut)
}

impl VisitMut for Cfg {
    fn visit_file_mut(&mut self, file: &mut syn::File) {
        if !self.keep(&mut file.attrs) {
            self.disabled += mem::take(&mut file.items).len();
        }
        self.retain_items(&mut file.items, of_item);
        visit_mut::visit_file_mut(self, file);
    }

    fn visit_item_mod_mut(&mut self, module: &mut syn::ItemMod) {
        if let Some((_, items)) = &mut module.content {
            self.retain_items(items, of_item);
        }
        visit_mut::visit_item_mod_mut(self, module);
    }

    fn visit_block_mut(&mut self, block: &mut syn::Block) {
        self.retain_items(&mut block.stmts, |statement| match statement {
            Stmt::Item(item) => of_item(item),
            Stmt::Expr(expression, _) => {
                attributes_of!(expression, Expr::{Block, Unsafe, If, Call, MethodCall, Return}, mut)
            }
            other => attributes_of!(other, Stmt::{Local, Macro}, mut),
        });
        visit_mut::visit_block_mut(self, block);
    }

    fn visit_item_foreign_mod_mut(&mut self, block: &mut syn::ItemForeignMod) {
        block
            .items
            .iter_mut()
            .for_each(super::parse::read_safe_function);
        self.retain_items(
            &mut block.items,
            |item| attributes_of!(item, ForeignItem::{Fn, Type, Macro}, mut),
        );
        visit_mut::visit_item_foreign_mod_mut(self, block);
    }

    fn visit_item_impl_mut(&mut self, block: &mut syn::ItemImpl) {
        self.retain_items(
            &mut block.items,
            |item| attributes_of!(item, ImplItem::{Const, Fn}, mut),
        );
        visit_mut::visit_item_impl_mut(self, block);
    }

    fn visit_item_enum_mut(&mut self, item: &mut syn::ItemEnum) {
        self.retain(&mut item.variants, |variant| &mut variant.attrs);
    }

    fn visit_fields_named_mut(&mut self, fields: &mut syn::FieldsNamed) {
        self.retain(&mut fields.named, |field| &mut field.attrs);
        visit_mut::visit_fields_named_mut(self, fields);
    }

    fn visit_fields_unnamed_mut(&mut self, fields: &mut syn::FieldsUnnamed) {
        self.retain(&mut fields.unnamed, |field| &mut field.attrs);
    }

    fn visit_expr_struct_mut(&mut self, literal: &mut syn::ExprStruct) {
        self.retain(&mut literal.fields, |field| &mut field.attrs);
        visit_mut::visit_expr_struct_mut(self, literal);
    }

    fn visit_signature_mut(&mut self, signature: &mut syn::Signature) {
        self.retain(&mut signature.inputs, |input| match input {
            syn::FnArg::Typed(input) => &mut input.attrs,
            syn::FnArg::Receiver(input) => &mut input.attrs,
        });
    }

    fn visit_type_bare_fn_mut(&mut self, function: &mut syn::TypeBareFn) {
        self.retain(&mut function.inputs, |input| &mut input.attrs);
    }
}
