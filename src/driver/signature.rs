//! Parameter types from a kernel's mangled name.

use std::any::TypeId;
use std::ffi::c_long;

use cpp_demangle::{DemangleOptions, Symbol};
use half::{bf16, f16};

use super::{Arg, Payload, Usage};

macro_rules! elements {
    ($($variant:ident $rust:ident: $($cpp:literal)|+;)*) => {
        /// The scalar types that Rust and C++ both name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) enum Element {
            /// Not known, so it matches every other.
            Any,
            /// A Rust struct or array.
            Compound,
            $($variant,)*
        }

        impl Element {
            #[inline]
            pub(super) fn of<T: 'static>() -> Self {
                $(if TypeId::of::<T>() == TypeId::of::<$rust>() {
                    return Self::$variant;
                })*
                Self::Compound
            }

            fn from_cpp(name: &str) -> Self {
                match name {
                    $($($cpp)|+ => Self::$variant,)*
                    "long" => Self::of::<c_long>(),
                    "unsigned long" => Self::of::<std::ffi::c_ulong>(),
                    _ => Self::Any,
                }
            }

            fn name(self) -> &'static str {
                match self {
                    Self::Any | Self::Compound => "a struct or array",
                    $(Self::$variant => stringify!($rust),)*
                }
            }
        }
    };
}

elements! {
    I8 i8: "signed char";
    U8 u8: "unsigned char" | "bool";
    I16 i16: "short";
    U16 u16: "unsigned short";
    I32 i32: "int";
    U32 u32: "unsigned int";
    I64 i64: "long long";
    U64 u64: "unsigned long long";
    F16 f16: "__half";
    Bf16 bf16: "__nv_bfloat16";
    F32 f32: "float";
    F64 f64: "double";
}

impl Element {
    fn matches(self, other: Self) -> bool {
        self == other || self == Self::Any || other == Self::Any
    }
}

#[derive(Debug, PartialEq)]
pub(super) struct Parameter {
    declaration: String,
    /// What a kernel may do through it, if it is a pointer or a view.
    usage: Option<Usage>,
    element: Element,
}

/// The plain name and the parameters, unless the name is not mangled.
pub(super) fn demangle(symbol: &str) -> Option<(String, Vec<Parameter>)> {
    let symbol = Symbol::new(symbol)
        .ok()
        .filter(|_| symbol.starts_with("_Z"))?;
    let options = DemangleOptions::new().no_return_type();
    let name = symbol.demangle(&options.no_params()).ok()?;
    let whole = symbol.demangle(&options).ok()?;
    let list = (whole.strip_prefix(&name)?.strip_prefix('('))?.strip_suffix(')')?;
    let mut depth = 0;
    let declarations = list.split(|character| {
        match character {
            '<' | '(' | '[' => depth += 1,
            '>' | ')' | ']' => depth -= 1,
            _ => {}
        }
        character == ',' && depth == 0
    });
    let declarations = declarations.map(str::trim).filter(|text| !text.is_empty());
    Some((name, declarations.map(Parameter::parse).collect()))
}

impl Parameter {
    fn parse(declaration: &str) -> Self {
        let view = |name| {
            let arguments = declaration
                .strip_prefix("cuda_replay::")?
                .strip_prefix(name)?;
            arguments.strip_prefix('<')?.strip_suffix('>')
        };
        let pointee = declaration.trim_end_matches(" restrict").strip_suffix('*');
        let (usage, element) = if let Some(element) = view("In") {
            (Some(Usage::Read), element)
        } else if let Some(element) = view("Const") {
            (Some(Usage::EarlyRead), element)
        } else if let Some(element) = view("Out") {
            (Some(Usage::Write), element)
        } else if let Some(pointee) = pointee.map(|text| text.trim_end_matches(" volatile")) {
            match pointee.strip_suffix(" const") {
                Some(element) => (Some(Usage::Read), element),
                None => (Some(Usage::Write), pointee),
            }
        } else {
            (None, declaration)
        };
        Self {
            declaration: declaration.into(),
            usage,
            element: Element::from_cpp(element.trim()),
        }
    }

    /// Why `arg` cannot be passed for this parameter.
    pub(super) fn refusal(&self, arg: &Arg<'_>) -> Option<String> {
        let given = match (arg.payload, self.usage) {
            (Payload::Memory { .. }, None) if self.element != Element::Any => "memory",
            (Payload::Bytes(_), Some(_)) if arg.element != Element::Any => "a value",
            (Payload::Memory { usage, .. }, Some(Usage::Write)) if usage != Usage::Write => {
                "memory that is only read"
            }
            (
                Payload::Memory {
                    usage: Usage::Read, ..
                },
                Some(Usage::EarlyRead),
            ) => "memory that is not `Arg::constant`",
            _ if arg.element.matches(self.element) => return None,
            _ => arg.element.name(),
        };
        Some(format!("is `{}`, and was given {given}", self.declaration))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{View, ViewMut};

    fn parameters(symbol: &str) -> Vec<(Option<Usage>, Element)> {
        let (_, parameters) = demangle(symbol).unwrap();
        parameters.iter().map(|p| (p.usage, p.element)).collect()
    }

    #[test]
    fn a_mangled_name_gives_types_and_directions() {
        use {Element::*, Usage::*};
        assert_eq!(
            parameters("_Z5scalePKfPfxj"),
            [
                (Some(Read), F32),
                (Some(Write), F32),
                (None, I64),
                (None, U32)
            ]
        );
        assert_eq!(
            parameters("_Z3addI13__nv_bfloat16Li4EEvPKT_PS1_4PairIifE"),
            [(Some(Read), Bf16), (Some(Write), Bf16), (None, Any)]
        );
        assert_eq!(
            parameters("_Z4normN11cuda_replay2InIfEENS_5ConstIiEENS_3OutIfEE"),
            [
                (Some(Read), F32),
                (Some(EarlyRead), I32),
                (Some(Write), F32)
            ]
        );
        assert_eq!(parameters("_Z4idlev"), []);
        assert_eq!(demangle("_ZN2ns5scaleEPf").unwrap().0, "ns::scale");
        assert_eq!(demangle("f"), None);
    }

    #[test]
    fn wrong_arguments_are_refused_with_both_types() {
        let refusal = |declaration, arg| Parameter::parse(declaration).refusal(&arg);
        assert_eq!(
            refusal("int*", Arg::writes(ViewMut::<i64>::empty())).unwrap(),
            "is `int*`, and was given i64"
        );
        assert!(refusal("int*", Arg::reads(View::<i32>::empty())).is_some());
        assert!(refusal("int*", Arg::value(&0u64)).is_some());
        assert!(refusal("long long", Arg::reads(View::<i64>::empty())).is_some());
        assert!(refusal("float", Arg::value(&0u32)).is_some());
        assert_eq!(
            refusal("int const*", Arg::reads(View::<i32>::empty())),
            None
        );
        assert_eq!(refusal("void*", Arg::writes(ViewMut::<f32>::empty())), None);
        assert_eq!(refusal("float", Arg::bytes(&[0; 4])), None);
    }
}
