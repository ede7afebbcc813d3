//! Rust source as rustc would see it, without building it: files, modules, names, types, constants.

mod cfg;
mod eval;
mod index;
mod parse;
mod resolve;
mod sources;
mod types;

pub(super) use cfg::{Cfg, has_open_abi, open_condition};
pub(super) use index::{Body, Def, DefId, DefKind, Program, Site};
pub use parse::{MAX_BRACKET_DEPTH, MAX_EXPRESSION_TOKENS};
pub(super) use sources::Sources;
pub(super) use types::{Field, Fit, Misfit, Ty, has_repr};

/// The string in `#[name = "string"]`.
pub(super) fn string_attribute(
    attributes: &[syn::Attribute],
    name: &str,
) -> Option<syn::Result<String>> {
    let attribute = attributes
        .iter()
        .find(|attribute| attribute.path().is_ident(name))?;
    Some(attribute.meta.require_name_value().and_then(|pair| {
        let value = &pair.value;
        Ok(syn::parse2::<syn::LitStr>(quote::quote!(#value))?.value())
    }))
}
