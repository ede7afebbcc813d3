//! Reduces Rust types to what the C ABI sees of them, and lays out records.

use std::rc::Rc;
use std::sync::Arc;

use cuda_replay_build::abi::{self as c, Class, Layout, Scalar, Shape};
use proc_macro2::Span;
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Attribute, GenericArgument, PathArguments, ReturnType, Type};

use super::index::{DefId, DefKind, Program, Site};
use super::resolve::segments;
use super::{has_open_abi, open_condition};

/// Why a declaration cannot be confirmed.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::check) enum Misfit {
    /// It is a fault.
    Wrong(String),
    /// The source does not say enough.
    Unknown(String),
}

pub(in crate::check) type Fit = Result<(), Misfit>;

/// A Rust type, with aliases and transparent newtypes seen through. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::check) enum Ty {
    /// Nothing, or something opaque.
    Void,
    Integer(u64),
    Float(u64),
    Pointer(Rc<Ty>),
    /// A pointer that is named as one of CUDA's handles, and the C struct behind that.
    Handle(Arc<str>),
    Array(Rc<Ty>, u64),
    /// A function pointer's parameters, and last its result.
    Function(Rc<[Ty]>),
    Record(DefId),
    Enum(DefId, u64),
    /// A struct of the headers that the sources take from another crate.
    Imported(Layout),
    Bad(Misfit),
}

impl Ty {
    fn number(scalar: Scalar) -> Self {
        match scalar.class {
            Class::Integer => Self::Integer(scalar.size),
            Class::Float => Self::Float(scalar.size),
        }
    }
}

pub(in crate::check) struct Laid {
    pub layout: Layout,
    /// The fields that take space.
    pub fields: Vec<Field>,
}

pub(in crate::check) struct Field {
    pub name: String,
    pub span: Span,
    pub offset: u64,
    pub size: u64,
    pub ty: Ty,
}

fn unknown(reason: String) -> Ty {
    Ty::Bad(Misfit::Unknown(reason))
}

fn not_c(what: &str) -> Ty {
    Ty::Bad(Misfit::Wrong(format!("{what} has no C layout")))
}

fn repr_hints(attributes: &[Attribute]) -> impl Iterator<Item = String> {
    let lists = attributes
        .iter()
        .filter(|a| a.path().is_ident("repr"))
        .flat_map(|a| a.meta.require_list());
    lists
        .flat_map(|list| list.tokens.clone())
        .map(|token| token.to_string())
}

pub(in crate::check) fn has_repr(attributes: &[Attribute], hint: &str) -> bool {
    repr_hints(attributes).any(|given| given == hint)
}

fn type_arguments(path: &syn::Path) -> impl Iterator<Item = &Type> {
    let arguments = match path.segments.last().map(|last| &last.arguments) {
        Some(PathArguments::AngleBracketed(generics)) => Some(&generics.args),
        _ => None,
    };
    arguments
        .into_iter()
        .flatten()
        .filter_map(|argument| match argument {
            GenericArgument::Type(ty) => Some(ty),
            _ => None,
        })
}

impl<'a> Program<'a> {
    pub fn lower(&self, site: &Site<'a>, ty: &Type) -> Ty {
        match ty {
            Type::Paren(inner) => self.lower(site, &inner.elem),
            Type::Ptr(syn::TypePtr { elem, .. })
            | Type::Reference(syn::TypeReference { elem, .. }) => self.pointer(site, elem),
            Type::Array(array) => match self
                .eval(site, &array.len)
                .and_then(|len| len.try_into().ok())
            {
                Some(len) => Ty::Array(self.lower(site, &array.elem).into(), len),
                None => unknown(format!(
                    "cannot evaluate the length `{}`",
                    array.len.to_token_stream()
                )),
            },
            Type::BareFn(function) if function.abi.is_none() => {
                not_c("a function pointer without `extern \"C\"`")
            }
            Type::BareFn(function) => {
                let parameters = function
                    .inputs
                    .iter()
                    .map(|input| self.lower(site, &input.ty));
                Ty::Function(
                    parameters
                        .chain([self.result(site, &function.output)])
                        .collect(),
                )
            }
            Type::Tuple(tuple) if tuple.elems.is_empty() => Ty::Void,
            Type::Never(_) => Ty::Void,
            Type::Tuple(_) => not_c("a tuple"),
            Type::Path(path) if path.qself.is_none() => {
                match self.resolve(site, &segments(&path.path)) {
                    // bindgen defines its helpers in each file.
                    Ok(defs)
                        if self.defs[defs[0]].name.starts_with("__")
                            && type_arguments(&path.path).count() > 0 =>
                    {
                        self.external(site, &self.defs[defs[0]].name, &path.path)
                    }
                    Ok(defs) => self.one_type(&defs),
                    Err(name) => self.external(site, &name, &path.path),
                }
            }
            _ => unknown(format!("cannot follow the type `{}`", ty.to_token_stream())),
        }
    }

    pub fn result(&self, site: &Site<'a>, output: &ReturnType) -> Ty {
        match output {
            ReturnType::Default => Ty::Void,
            ReturnType::Type(_, ty) => self.lower(site, ty),
        }
    }

    /// The type that a definition declares.
    pub fn type_of(&self, id: DefId) -> Ty {
        let def = &self.defs[id];
        let name = &def.name;
        let endless = unknown(format!(
            "`{name}` is defined through itself, or too long a chain"
        ));
        self.memoized(&self.types, id, endless, || {
            let ty = match &def.kind {
                _ if has_open_abi(def.attributes) => {
                    unknown(format!("the `repr` of `{name}` depends on a `cfg`"))
                }
                DefKind::Alias(ty) => self.lower(&def.site, ty),
                DefKind::Record { fields, .. } if has_repr(def.attributes, "transparent") => {
                    let mut types = fields.iter().map(|field| self.lower(&def.site, &field.ty));
                    types
                        .find(|ty| !matches!(ty, Ty::Void | Ty::Array(_, 0)))
                        .unwrap_or(Ty::Void)
                }
                DefKind::Record { .. } => Ty::Record(id),
                DefKind::Enum(item) if item.variants.is_empty() => Ty::Void,
                DefKind::Enum(item) => {
                    let integer = repr_hints(def.attributes).find_map(|hint| Scalar::named(&hint));
                    let size = integer
                        .map(|scalar| scalar.size)
                        .or(has_repr(def.attributes, "C").then_some(Layout::ENUM.size));
                    match size.filter(|_| {
                        item.variants
                            .iter()
                            .all(|variant| variant.fields.is_empty())
                    }) {
                        Some(size) => Ty::Enum(id, size),
                        None => not_c(&format!("the enum `{name}`")),
                    }
                }
                DefKind::ExternType => Ty::Void,
                _ => unknown(format!("`{name}` is not a type")),
            };
            match (&ty, self.headers.handles.get(name)) {
                (Ty::Pointer(to), Some(tag)) if **to == Ty::Void => Ty::Handle(tag.clone()),
                _ => ty,
            }
        })
    }

    /// The size and alignment of a type.
    pub fn layout(&self, ty: &Ty) -> Result<Layout, Misfit> {
        match ty {
            Ty::Void => Ok(Layout { size: 0, align: 1 }),
            Ty::Integer(size) | Ty::Float(size) | Ty::Enum(_, size) => Ok(Layout::scalar(*size)),
            Ty::Pointer(_) | Ty::Handle(_) | Ty::Function(_) => Ok(Layout::POINTER),
            Ty::Array(element, len) => self.layout(element)?.repeat(*len).ok_or_else(too_large),
            Ty::Record(id) => Ok(self.lay_out(*id)?.layout),
            Ty::Imported(layout) => Ok(*layout),
            Ty::Bad(misfit) => Err(misfit.clone()),
        }
    }

    /// Where rustc puts the fields of a struct or a union.
    pub fn lay_out(&self, id: DefId) -> Result<Rc<Laid>, Misfit> {
        let def = &self.defs[id];
        let endless = Misfit::Unknown(format!("`{}` contains itself, or nests too deep", def.name));
        let DefKind::Record { union, fields } = &def.kind else {
            return Err(endless);
        };
        self.memoized(&self.layouts, id, Err(endless), || {
            if let Some(condition) = fields.iter().find_map(|field| open_condition(&field.attrs)) {
                return Err(Misfit::Unknown(format!(
                    "a field of `{}` depends on `{condition}`",
                    def.name
                )));
            }
            let types = Vec::from_iter(fields.iter().map(|field| self.lower(&def.site, &field.ty)));
            let layouts: Result<Vec<_>, _> = types.iter().map(|ty| self.layout(ty)).collect();
            let is_empty = layouts
                .as_ref()
                .is_ok_and(|layouts| layouts.iter().all(|layout| layout.size == 0));
            if !has_repr(def.attributes, "C") && !is_empty {
                return Err(Misfit::Wrong(format!("`{}` has no `#[repr(C)]`", def.name)));
            }
            let layouts = layouts?;
            let shape = Shape::from_attributes(*union, def.attributes);
            let (layout, offsets) = shape.place(&layouts).ok_or_else(too_large)?;
            let laid = fields
                .iter()
                .zip(types)
                .enumerate()
                .map(|(index, (field, ty))| Field {
                    name: field
                        .ident
                        .as_ref()
                        .map_or(index.to_string(), |name| name.unraw().to_string()),
                    span: field
                        .ident
                        .as_ref()
                        .map_or_else(|| field.ty.span(), |name| name.span()),
                    offset: offsets[index],
                    size: layouts[index].size,
                    ty,
                });
            let fields = laid.filter(|field| field.size > 0).collect();
            Ok(Rc::new(Laid { layout, fields }))
        })
    }

    /// The function pointer in `ty`, through aliases and wrappers such as `Symbol<_>` or `Result<_>`.
    pub fn function_in<'t>(
        &self,
        site: &Site<'a>,
        ty: &'t Type,
    ) -> Option<(Site<'a>, &'t syn::TypeBareFn)>
    where
        'a: 't,
    {
        const MAX_TYPES: usize = 64;
        let mut pending = vec![(site.clone(), ty)];
        for _ in 0..MAX_TYPES {
            let (site, ty) = pending.pop()?;
            match ty {
                Type::BareFn(function) => return Some((site, function)),
                Type::Paren(syn::TypeParen { elem, .. })
                | Type::Ptr(syn::TypePtr { elem, .. })
                | Type::Reference(syn::TypeReference { elem, .. }) => pending.push((site, elem)),
                Type::Path(path) => {
                    pending.extend(type_arguments(&path.path).map(|ty| (site.clone(), ty)));
                    if let Ok(&[id]) = self.resolve(&site, &segments(&path.path)).as_deref()
                        && let DefKind::Alias(ty) = self.defs[id].kind
                    {
                        pending.push((self.defs[id].site.clone(), ty));
                    }
                }
                _ => {}
            }
        }
        None
    }

    /// The type of a field of the struct that `path` names, and where that is written.
    pub fn field_type(
        &self,
        site: &Site<'a>,
        path: &syn::Path,
        name: &syn::Ident,
    ) -> Option<(&Site<'a>, &'a Type)> {
        let def = &self.defs[*self.resolve(site, &segments(path)).ok()?.first()?];
        let DefKind::Record { fields, .. } = &def.kind else {
            return None;
        };
        let field = fields
            .iter()
            .find(|field| field.ident.as_ref() == Some(name))?;
        Some((&def.site, &field.ty))
    }

    /// The type that several definitions under open `cfg`s agree on.
    fn one_type(&self, defs: &[DefId]) -> Ty {
        let is_type =
            |id: &&DefId| !matches!(self.defs[**id].kind, DefKind::Const(_) | DefKind::Module(_));
        let mut types = defs.iter().filter(is_type).map(|&id| self.type_of(id));
        // Function pointers can nest too widely to be worth comparing.
        let agree = |a: &Ty, b: Ty| !matches!(a, Ty::Function(_)) && *a == b;
        let agreed = types
            .next()
            .filter(|first| types.all(|ty| agree(first, ty)));
        agreed.unwrap_or_else(|| {
            unknown(format!(
                "which `{}` is meant depends on a `cfg`",
                self.defs[defs[0]].name
            ))
        })
    }

    fn pointer(&self, site: &Site<'a>, to: &Type) -> Ty {
        let is_unsized = |path: &syn::Path| {
            path.segments
                .last()
                .is_some_and(|last| last.ident == "str" || last.ident == "CStr")
        };
        match to {
            Type::Slice(_) | Type::TraitObject(_) => not_c("a wide pointer"),
            Type::Path(path) if is_unsized(&path.path) => not_c("a wide pointer"),
            _ => match self.lower(site, to) {
                Ty::Record(id)
                    if self
                        .headers
                        .handles
                        .get(&self.defs[id].name)
                        .is_some_and(|tag| **tag == self.defs[id].name) =>
                {
                    Ty::Handle(self.headers.handles[&self.defs[id].name].clone())
                }
                ty => Ty::Pointer(ty.into()),
            },
        }
    }

    /// A type of the standard library, of `libc` or of bindgen.
    fn external(&self, site: &Site<'a>, name: &str, path: &syn::Path) -> Ty {
        let argument = type_arguments(path).next();
        let inner = || argument.map(|ty| self.lower(site, ty));
        let ty = match name {
            "c_void"
            | "PhantomData"
            | "PhantomPinned"
            | "__BindgenUnionField"
            | "__IncompleteArrayField" => Some(Ty::Void),
            "NonNull" | "Box" | "AtomicPtr" => argument.map(|ty| self.pointer(site, ty)),
            "MaybeUninit"
            | "ManuallyDrop"
            | "Cell"
            | "UnsafeCell"
            | "NonZero"
            | "Pin"
            | "__BindgenBitfieldUnit" => inner(),
            "Option" if matches!(argument, Some(Type::Ptr(_))) => {
                Some(not_c("an `Option` of a raw pointer"))
            }
            "Option" => {
                inner().filter(|ty| !matches!(ty, Ty::Record(_) | Ty::Float(_) | Ty::Enum(..)))
            }
            "String" | "CString" | "Vec" => Some(not_c(&format!("`{name}`"))),
            _ => number(name).or_else(|| self.assume(site, name, path)),
        };
        ty.unwrap_or_else(|| {
            unknown(format!(
                "`{}` is defined outside the sources given",
                segments(path).join("::")
            ))
        })
    }

    /// Takes a type from another crate, or from a macro, for the header's type of its name.
    fn assume(&self, site: &Site<'a>, name: &str, path: &syn::Path) -> Option<Ty> {
        let ty = c::Type::Named(name.to_owned());
        let ty = self.headers.abi.layout(&ty).map(|_| self.import(&ty))?;
        if self.sources.files[site.file].requested {
            self.assumed
                .borrow_mut()
                .entry(name.to_owned())
                .or_insert_with(|| (site.clone(), path.span()));
        }
        Some(ty)
    }

    fn import(&self, ty: &c::Type) -> Ty {
        let abi = &self.headers.abi;
        match abi.resolve(ty) {
            c::Type::Scalar(scalar) => Ty::number(*scalar),
            c::Type::Named(name) if abi.enums.contains_key(name) => Ty::Integer(Layout::ENUM.size),
            c::Type::Pointer { to, .. } => match abi.resolve(to) {
                c::Type::Named(tag) if abi.layout(to).is_none() => Ty::Handle(tag.as_str().into()),
                _ => Ty::Pointer(self.import(to).into()),
            },
            c::Type::Function(_) => Ty::Pointer(Ty::Void.into()),
            other => abi.layout(other).map_or(Ty::Void, Ty::Imported),
        }
    }
}

fn too_large() -> Misfit {
    Misfit::Wrong("its size overflows".to_owned())
}

fn number(name: &str) -> Option<Ty> {
    let wrapped = name.strip_prefix("Atomic").or(name.strip_prefix("NonZero"));
    let name = match name {
        "size_t" | "ssize_t" | "c_size_t" | "uintptr_t" | "intptr_t" | "ptrdiff_t" => {
            "usize".to_owned()
        }
        "c_long" | "c_ulong" => return Some(Ty::Integer(size_of::<std::ffi::c_long>() as u64)),
        "u128" | "i128" => return Some(Ty::Integer(16)),
        _ => match name
            .trim_start_matches('u')
            .strip_prefix("int")
            .and_then(|rest| rest.strip_suffix("_t"))
        {
            Some(bits) => format!("u{bits}"),
            None => wrapped.map_or(name.to_owned(), str::to_lowercase),
        },
    };
    Scalar::named(&name).map(Ty::number)
}
