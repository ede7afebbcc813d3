//! Turns bindgen's output into the model.

use std::collections::BTreeMap;

use quote::ToTokens;
use syn::{Expr, ForeignItem, ImplItem, Item, Lit, UnOp, UseTree};

use super::{Abi, AbiError, Field, Function, Parameter, Record, Scalar, Shape, Signature, Type};
use crate::Version;

/// Records whose layout waits for that of the records inside them.
type Unplaced = BTreeMap<String, (Shape, Vec<Field>)>;

/// The model, and the source of every item but the functions, which are bound at run time.
pub(super) fn read(source: &str, version: Version) -> Result<(Abi, String), AbiError> {
    let file = syn::parse_file(source).map_err(|error| AbiError::Parse(error.to_string()))?;
    let mut abi = Abi::empty(version);
    let (mut unplaced, mut types) = (Unplaced::new(), String::new());
    for item in &file.items {
        let text = || item.to_token_stream().to_string();
        read_item(item, &mut abi, &mut unplaced).ok_or_else(|| AbiError::Unsupported(text()))?;
        if !matches!(item, Item::ForeignMod(_)) {
            types += &(text() + "\n");
        }
    }
    while let Some(name) = unplaced.keys().next().cloned() {
        place(&name, &mut abi, &mut unplaced).ok_or(AbiError::Unsupported(name))?;
    }
    Ok((abi, types))
}

fn read_item(item: &Item, abi: &mut Abi, unplaced: &mut Unplaced) -> Option<()> {
    match item {
        Item::Const(item) => {
            let value = integer(&item.expr).map(|value| (item.ident.to_string(), value));
            abi.constants.extend(value);
        }
        Item::Type(item) => {
            // A typedef of something exotic matters only once a record or a function uses it.
            let alias = Type::from_syntax(&item.ty).map(|ty| (item.ident.to_string(), ty));
            abi.aliases.extend(alias);
        }
        Item::Use(item) => {
            if let UseTree::Path(path) = &item.tree
                && let UseTree::Rename(alias) = &*path.tree
            {
                let target = Type::Named(alias.ident.to_string());
                abi.aliases.insert(alias.rename.to_string(), target);
            }
        }
        Item::Struct(item) if item.generics.params.is_empty() => {
            // Tuple structs are enums, and `_unused` marks a type with no definition.
            if let syn::Fields::Named(fields) = &item.fields
                && fields.named.first()?.ident.as_ref()? != "_unused"
            {
                let shape = Shape::from_attributes(false, &item.attrs);
                unplaced.insert(item.ident.to_string(), (shape, read_fields(fields)?));
            }
        }
        Item::Union(item) => {
            let shape = Shape::from_attributes(true, &item.attrs);
            unplaced.insert(item.ident.to_string(), (shape, read_fields(&item.fields)?));
        }
        Item::Impl(block) => {
            for member in &block.items {
                if let ImplItem::Const(variant) = member
                    && let Expr::Call(call) = &variant.expr
                {
                    let value = (variant.ident.to_string(), integer(call.args.first()?)?);
                    let name = block.self_ty.to_token_stream().to_string();
                    abi.enums.entry(name).or_default().push(value);
                }
            }
        }
        Item::ForeignMod(block) => {
            for member in &block.items {
                if let ForeignItem::Fn(function) = member {
                    let signature = Signature::from_syntax(&function.sig)?;
                    let entry = Function {
                        signature,
                        since: None,
                    };
                    abi.functions.insert(function.sig.ident.to_string(), entry);
                }
            }
        }
        _ => {}
    }
    Some(())
}

fn read_fields(fields: &syn::FieldsNamed) -> Option<Vec<Field>> {
    let read = |field: &syn::Field| {
        Some(Field {
            name: field.ident.as_ref()?.to_string(),
            offset: 0,
            ty: Type::from_syntax(&field.ty)?,
        })
    };
    fields.named.iter().map(read).collect()
}

fn place(name: &str, abi: &mut Abi, unplaced: &mut Unplaced) -> Option<()> {
    let Some((shape, mut fields)) = unplaced.remove(name) else {
        return Some(());
    };
    let mut layouts = Vec::new();
    for field in &fields {
        let mut inner = abi.canonical(&field.ty);
        while let Type::Array(element, _) = inner {
            inner = *element;
        }
        if let Type::Named(inner) = inner {
            place(&inner, abi, unplaced)?;
        }
        layouts.push(abi.layout(&field.ty)?);
    }
    let (layout, offsets) = shape.place(&layouts)?;
    for (field, offset) in fields.iter_mut().zip(offsets) {
        field.offset = offset;
    }
    let union = shape.union;
    abi.records.insert(
        name.to_owned(),
        Record {
            union,
            layout,
            fields,
        },
    );
    Some(())
}

fn integer(expression: &Expr) -> Option<i128> {
    match expression {
        Expr::Lit(literal) => match &literal.lit {
            Lit::Int(value) => value.base10_parse().ok(),
            _ => None,
        },
        Expr::Unary(unary) if matches!(unary.op, UnOp::Neg(_)) => Some(-integer(&unary.expr)?),
        _ => None,
    }
}

impl Shape {
    /// The shape that `#[repr(align(N))]` and `#[repr(packed(N))]` give a struct or a union.
    pub fn from_attributes(union: bool, attributes: &[syn::Attribute]) -> Self {
        let mut shape = Self {
            union,
            ..Self::default()
        };
        for attribute in attributes.iter().filter(|a| a.path().is_ident("repr")) {
            // rustc refuses a malformed `repr`, so there is nothing to report.
            let _ = attribute.parse_nested_meta(|hint| {
                let argument = hint.input.parse::<Expr>().ok();
                let bytes = match &argument {
                    Some(Expr::Paren(inner)) => integer(&inner.expr),
                    _ => None,
                };
                let bytes = bytes.and_then(|bytes| u64::try_from(bytes).ok());
                if hint.path.is_ident("align") {
                    shape.align = bytes;
                } else if hint.path.is_ident("packed") {
                    shape.packed = bytes.or(Some(1));
                }
                Ok(())
            });
        }
        shape
    }
}

impl Type {
    /// Reads a type as bindgen writes it, or as it displays.
    pub fn from_syntax(ty: &syn::Type) -> Option<Self> {
        Some(match ty {
            syn::Type::Ptr(pointer) => Self::Pointer {
                mutable: pointer.mutability.is_some(),
                to: Box::new(Self::from_syntax(&pointer.elem)?),
            },
            syn::Type::Array(array) => Self::Array(
                Box::new(Self::from_syntax(&array.elem)?),
                integer(&array.len)?.try_into().ok()?,
            ),
            syn::Type::BareFn(function) => {
                let inputs = function.inputs.iter().map(|input| {
                    let name = input.name.as_ref().map(|(name, _)| name.to_string());
                    Some((name.unwrap_or_default(), &input.ty))
                });
                Self::Function(Box::new(signature(inputs, &function.output)?))
            }
            syn::Type::Path(path) => {
                let last = path.path.segments.last()?;
                let name = last.ident.to_string();
                if let syn::PathArguments::AngleBracketed(generics) = &last.arguments {
                    let syn::GenericArgument::Type(inner) = generics.args.first()? else {
                        return None;
                    };
                    let inner = Self::from_syntax(inner)?;
                    match name.as_str() {
                        "Option" | "ManuallyDrop" | "__BindgenBitfieldUnit" => inner,
                        "__IncompleteArrayField" => Self::Array(Box::new(inner), 0),
                        _ => return None,
                    }
                } else if name == "c_void" {
                    Self::Void
                } else {
                    Scalar::named(&name).map_or(Self::Named(name), Self::Scalar)
                }
            }
            _ => return None,
        })
    }
}

impl Signature {
    /// Reads a function as bindgen writes it.
    pub fn from_syntax(function: &syn::Signature) -> Option<Self> {
        let inputs = function.inputs.iter().map(|input| match input {
            syn::FnArg::Typed(input) => Some((input.pat.to_token_stream().to_string(), &*input.ty)),
            syn::FnArg::Receiver(_) => None,
        });
        signature(inputs, &function.output)
    }
}

fn signature<'a>(
    inputs: impl Iterator<Item = Option<(String, &'a syn::Type)>>,
    output: &syn::ReturnType,
) -> Option<Signature> {
    let parameters = inputs.map(|input| {
        let (name, ty) = input?;
        Type::from_syntax(ty).map(|ty| Parameter { name, ty })
    });
    Some(Signature {
        parameters: parameters.collect::<Option<_>>()?,
        returns: match output {
            syn::ReturnType::Default => Type::Void,
            syn::ReturnType::Type(_, ty) => Type::from_syntax(ty)?,
        },
    })
}
