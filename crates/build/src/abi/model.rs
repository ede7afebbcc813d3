//! C declarations as plain data, and C's layout rules for the 64-bit targets that CUDA runs on.

use std::collections::BTreeMap;
use std::fmt;

use crate::Version;

/// What a set of headers declares.
#[derive(Clone, Debug, PartialEq)]
pub struct Abi {
    /// The release that the headers belong to.
    pub version: Version,
    /// Functions, by exported symbol.
    pub functions: BTreeMap<String, Function>,
    /// Names that the headers `#define` to another symbol.
    pub renames: BTreeMap<String, String>,
    /// Structs and unions that have a definition. Handles point to types that have none.
    pub records: BTreeMap<String, Record>,
    /// Each enum's names and values.
    pub enums: BTreeMap<String, Vec<(String, i128)>>,
    /// `#define`d integers.
    pub constants: BTreeMap<String, i128>,
    /// Typedefs.
    pub aliases: BTreeMap<String, Type>,
}

impl Abi {
    /// A release that declares nothing yet.
    pub fn empty(version: Version) -> Self {
        Self {
            version,
            functions: BTreeMap::new(),
            renames: BTreeMap::new(),
            records: BTreeMap::new(),
            enums: BTreeMap::new(),
            constants: BTreeMap::new(),
            aliases: BTreeMap::new(),
        }
    }

    /// Follows typedefs until `ty` is not one.
    pub fn resolve<'a>(&'a self, mut ty: &'a Type) -> &'a Type {
        while let Type::Named(name) = ty
            && let Some(target) = self.aliases.get(name)
        {
            ty = target;
        }
        ty
    }

    /// `ty` with every typedef replaced and no parameter names, so that equal types compare equal.
    pub fn canonical(&self, ty: &Type) -> Type {
        match self.resolve(ty) {
            Type::Pointer { mutable, to } => Type::Pointer {
                mutable: *mutable,
                to: Box::new(self.canonical(to)),
            },
            Type::Array(element, len) => Type::Array(Box::new(self.canonical(element)), *len),
            Type::Function(signature) => Type::Function(Box::new(Signature {
                parameters: Vec::from_iter(signature.parameters.iter().map(|p| Parameter {
                    name: String::new(),
                    ty: self.canonical(&p.ty),
                })),
                returns: self.canonical(&signature.returns),
            })),
            other => other.clone(),
        }
    }

    /// The size and alignment of `ty`, unless it is `void` or has no definition.
    pub fn layout(&self, ty: &Type) -> Option<Layout> {
        match self.resolve(ty) {
            Type::Void => None,
            Type::Scalar(scalar) => Some(Layout::scalar(scalar.size)),
            Type::Pointer { .. } | Type::Function(_) => Some(Layout::POINTER),
            Type::Array(element, len) => self.layout(element)?.repeat(*len),
            Type::Named(name) if self.enums.contains_key(name) => Some(Layout::ENUM),
            Type::Named(name) => Some(self.records.get(name)?.layout),
        }
    }
}

/// A function that a library exports.
#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    /// Its prototype.
    pub signature: Signature,
    /// The release that introduced this ABI, where `cudaTypedefs.h` says.
    pub since: Option<Version>,
}

/// Parameters and a result.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    /// The parameters in order.
    pub parameters: Vec<Parameter>,
    /// The result.
    pub returns: Type,
}

/// A function's parameter.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    /// Its name, which may be empty.
    pub name: String,
    /// Its type.
    pub ty: Type,
}

/// A struct or a union.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// Whether it is a union.
    pub union: bool,
    /// Its size and alignment.
    pub layout: Layout,
    /// Its fields in order.
    pub fields: Vec<Field>,
}

/// Whether bindgen made this record's name up, so that C reaches it only through its parent.
pub fn is_unnamed(name: &str) -> bool {
    name.contains("_bindgen_ty_")
}

/// A field of a [`Record`].
#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    /// Its name in the bindings.
    pub name: String,
    /// Its offset in bytes.
    pub offset: u64,
    /// Its type.
    pub ty: Type,
}

impl Field {
    /// Whether it is a struct or union with no name, whose members C reaches directly.
    pub fn is_anonymous(&self) -> bool {
        self.name.starts_with("__bindgen_anon_")
    }

    /// Its name in C. Anonymous members, padding and the storage of bit-fields have none.
    pub fn c_name(&self) -> Option<&str> {
        if self.name.starts_with("__bindgen_") || self.name.starts_with("_bitfield_") {
            return None;
        }
        // bindgen appends `_` to a name that Rust reserves.
        let reserved = |name: &&str| {
            syn::parse_str::<syn::Ident>(name).is_err()
                || Scalar::named(name).is_some()
                || ["gen", "str", "alignof", "offsetof", "proc", "pure"].contains(name)
        };
        let escaped = self.name.strip_suffix('_').filter(reserved);
        Some(escaped.unwrap_or(&self.name))
    }
}

/// A C type. It displays as Rust would write it.
#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    /// `void`.
    Void,
    /// A number.
    Scalar(Scalar),
    /// A typedef, a struct, a union or an enum.
    Named(String),
    /// A pointer to data.
    Pointer {
        /// Whether the data may be written.
        mutable: bool,
        /// The data's type.
        to: Box<Type>,
    },
    /// An element type and a length.
    Array(Box<Type>, u64),
    /// A pointer to a function.
    Function(Box<Signature>),
}

impl Type {
    /// The C declaration of `declarator` as this type; with an empty one, the type's name.
    pub fn in_c(&self, declarator: &str) -> String {
        self.qualified_in_c("", declarator).trim_end().to_owned()
    }

    fn qualified_in_c(&self, qualifier: &str, declarator: &str) -> String {
        match self {
            Self::Void => format!("{qualifier}void {declarator}"),
            Self::Scalar(scalar) => format!("{qualifier}{} {declarator}", scalar.c),
            Self::Named(name) => format!("{qualifier}{name} {declarator}"),
            Self::Pointer { mutable, to } => {
                let pointer = match **to {
                    Self::Array(..) => format!("(*{qualifier}{declarator})"),
                    _ => format!("*{qualifier}{declarator}"),
                };
                to.qualified_in_c(if *mutable { "" } else { "const " }, &pointer)
            }
            Self::Array(element, len) => {
                element.qualified_in_c(qualifier, &format!("{declarator}[{len}]"))
            }
            Self::Function(signature) => signature.in_c(&format!("(*{qualifier}{declarator})")),
        }
    }
}

impl Signature {
    /// The C prototype of a function called `name`.
    pub fn in_c(&self, name: &str) -> String {
        let parameters = Vec::from_iter(self.parameters.iter().map(|p| p.ty.in_c(&p.name)));
        self.returns.in_c(&match parameters.is_empty() {
            true => format!("{name}(void)"),
            false => format!("{name}({})", parameters.join(", ")),
        })
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Void => f.write_str("c_void"),
            Self::Scalar(scalar) => f.write_str(scalar.rust),
            Self::Named(name) => f.write_str(name),
            Self::Pointer { mutable: true, to } => write!(f, "*mut {to}"),
            Self::Pointer { mutable: false, to } => write!(f, "*const {to}"),
            Self::Array(element, len) => write!(f, "[{element}; {len}]"),
            Self::Function(signature) => write!(f, "Option<unsafe extern \"C\" fn{signature}>"),
        }
    }
}

/// As it follows the name of a Rust function.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parameters = self.parameters.iter().map(|p| match p.name.as_str() {
            "" => p.ty.to_string(),
            name => format!("{name}: {}", p.ty),
        });
        write!(f, "({})", Vec::from_iter(parameters).join(", "))?;
        match &self.returns {
            Type::Void => Ok(()),
            returns => write!(f, " -> {returns}"),
        }
    }
}

/// A number type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar {
    /// Its name in Rust.
    pub rust: &'static str,
    /// Its name in C.
    pub c: &'static str,
    /// Its size in bytes.
    pub size: u64,
    /// How it is passed.
    pub class: Class,
}

/// The kinds of number that calling conventions tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Signed or unsigned.
    Integer,
    /// Floating point.
    Float,
}

impl Scalar {
    /// The primitive or `std::ffi` type of this name.
    pub fn named(name: &str) -> Option<Self> {
        use Class::{Float, Integer};
        const ALL: [(&str, &str, u64, Class); 26] = [
            ("bool", "_Bool", 1, Integer),
            ("u8", "uint8_t", 1, Integer),
            ("i8", "int8_t", 1, Integer),
            ("u16", "uint16_t", 2, Integer),
            ("i16", "int16_t", 2, Integer),
            ("u32", "uint32_t", 4, Integer),
            ("i32", "int32_t", 4, Integer),
            ("u64", "uint64_t", 8, Integer),
            ("i64", "int64_t", 8, Integer),
            ("usize", "size_t", 8, Integer),
            ("isize", "ptrdiff_t", 8, Integer),
            ("f32", "float", 4, Float),
            ("f64", "double", 8, Float),
            ("c_char", "char", 1, Integer),
            ("c_schar", "signed char", 1, Integer),
            ("c_uchar", "unsigned char", 1, Integer),
            ("c_short", "short", 2, Integer),
            ("c_ushort", "unsigned short", 2, Integer),
            ("c_int", "int", 4, Integer),
            ("c_uint", "unsigned int", 4, Integer),
            // Half as wide on Windows, which is why the driver API has no use for them.
            ("c_long", "long", 8, Integer),
            ("c_ulong", "unsigned long", 8, Integer),
            ("c_longlong", "long long", 8, Integer),
            ("c_ulonglong", "unsigned long long", 8, Integer),
            ("c_float", "float", 4, Float),
            ("c_double", "double", 8, Float),
        ];
        let &(rust, c, size, class) = ALL.iter().find(|scalar| scalar.0 == name)?;
        Some(Self {
            rust,
            c,
            size,
            class,
        })
    }
}

/// A size and an alignment, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The size.
    pub size: u64,
    /// The alignment.
    pub align: u64,
}

impl Layout {
    /// That of any pointer.
    pub const POINTER: Self = Self::scalar(8);
    /// That of a C enum.
    pub const ENUM: Self = Self::scalar(4);

    /// That of a number of this size.
    pub const fn scalar(size: u64) -> Self {
        Self { size, align: size }
    }

    /// That of an array of `len` of these, unless its size overflows.
    pub fn repeat(self, len: u64) -> Option<Self> {
        let size = self.size.checked_mul(len)?;
        Some(Self { size, ..self })
    }
}

/// What decides a record's layout, besides its fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    /// Whether the fields overlap.
    pub union: bool,
    /// The least alignment of the whole.
    pub align: Option<u64>,
    /// The greatest alignment of a field.
    pub packed: Option<u64>,
}

impl Shape {
    /// The record's layout and each field's offset, unless a size overflows.
    pub fn place(self, fields: &[Layout]) -> Option<(Layout, Vec<u64>)> {
        let (mut end, mut align) = (0u64, self.align.unwrap_or(1));
        let mut offsets = Vec::new();
        for field in fields {
            let field_align = field.align.min(self.packed.unwrap_or(u64::MAX));
            let after = if self.union { 0 } else { end };
            let offset = after.checked_next_multiple_of(field_align)?;
            offsets.push(offset);
            end = end.max(offset.checked_add(field.size)?);
            align = align.max(field_align);
        }
        let size = end.checked_next_multiple_of(align)?;
        Some((Layout { size, align }, offsets))
    }
}
