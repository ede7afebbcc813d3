//! C++ parameter types as Rust types.

use super::source::{Definition, Source, declarations};
use super::tokens::{Spelled, Token, split_list, strip_attributes};
use std::rc::Rc;

/// Why a type has no Rust form, as the end of a sentence.
pub type Refusal = String;

/// Plain data with the same layout in C++ and Rust.
#[derive(Clone, Debug)]
pub enum Type {
    Scalar {
        rust: &'static str,
        size: usize,
    },
    Bool,
    /// A device address held inside other data.
    Address,
    Array {
        element: Box<Type>,
        len: usize,
        align: usize,
    },
    Struct(Rc<Struct>),
}

#[derive(Debug)]
pub struct Struct {
    pub name: String,
    pub fields: Vec<(String, Type)>,
    align: usize,
}

impl Type {
    pub fn size(&self) -> usize {
        match self {
            Type::Scalar { size, .. } => *size,
            Type::Bool => 1,
            Type::Address => 8,
            Type::Array { element, len, .. } => element.size() * len,
            Type::Struct(definition) => definition.fields.iter().map(|(_, ty)| ty.size()).sum(),
        }
    }

    fn align(&self) -> usize {
        match self {
            Type::Array { align, .. } => *align,
            Type::Struct(definition) => definition.align,
            _ => self.size(),
        }
    }

    fn holds_address(&self) -> bool {
        match self {
            Type::Address => true,
            Type::Array { element, .. } => element.holds_address(),
            Type::Struct(definition) => definition.fields.iter().any(|(_, ty)| ty.holds_address()),
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Passing {
    Value,
    In,
    Out,
    Const,
    ConstPointer,
    MutPointer,
}

#[derive(Debug)]
pub struct Parameter {
    pub name: Option<String>,
    pub passing: Passing,
    /// The value's type, or the element type of the memory.
    pub ty: Type,
}

impl Parameter {
    pub fn size(&self) -> usize {
        match self.passing {
            Passing::Value => self.ty.size(),
            Passing::In | Passing::Out | Passing::Const => 16,
            Passing::ConstPointer | Passing::MutPointer => 8,
        }
    }

    /// Whether the kernel can reach memory through this parameter without having waited.
    pub fn is_raw(&self) -> bool {
        match self.passing {
            Passing::ConstPointer | Passing::MutPointer => true,
            Passing::Value | Passing::Const => self.ty.holds_address(),
            Passing::In | Passing::Out => false,
        }
    }
}

const QUALIFIERS: [&str; 10] = [
    "const",
    "volatile",
    "__restrict__",
    "__restrict",
    "struct",
    "enum",
    "constexpr",
    "static",
    "inline",
    "mutable",
];
const INTEGER_WORDS: [&str; 6] = ["unsigned", "signed", "char", "short", "int", "long"];
/// Bounds the expansion of aliases and structs that refer to themselves.
const MAX_DEPTH: u32 = 64;

impl Source {
    pub fn parameter(&self, declaration: &[Token]) -> Result<Parameter, Refusal> {
        let (tokens, _) = strip_attributes(without_initializer(declaration));
        let (ty, name) = split_name(&tokens);
        let ty = self.expand(ty);
        let (passing, ty) = match view_of(&ty) {
            Some((passing, element)) => (passing, self.element(element)?),
            None => match ty.iter().rposition(|token| *token == Token::Punct('*')) {
                Some(star) => {
                    let pointee = &ty[..star];
                    let mut outermost = pointee.rsplit(|token| *token == Token::Punct('*'));
                    let is_const = outermost
                        .next()
                        .is_some_and(|t| t.iter().any(|t| t.is("const")));
                    let passing = if is_const {
                        Passing::ConstPointer
                    } else {
                        Passing::MutPointer
                    };
                    (passing, self.element(pointee)?)
                }
                None => (Passing::Value, self.plain(&ty, 0)?),
            },
        };
        Ok(Parameter { name, passing, ty })
    }

    /// The Rust name of `ty`, if that is an integer type whose range holds `value`.
    pub fn holds(&self, ty: &[Token], value: i128) -> Option<&'static str> {
        let Type::Scalar { rust, size } = builtin(&base_name(&self.expand(ty))?)? else {
            return None;
        };
        let span = 1i128 << (8 * size);
        let range = match &rust[..1] {
            "i" => -span / 2..span / 2,
            "u" => 0..span,
            _ => return None,
        };
        range.contains(&value).then_some(rust)
    }

    /// Replaces aliases by what they stand for.
    fn expand(&self, ty: &[Token]) -> Vec<Token> {
        let mut ty = ty.to_vec();
        for _ in 0..MAX_DEPTH {
            let alias = ty.iter().enumerate().find_map(|(at, token)| {
                match self.definitions.get(token.word()?)? {
                    Definition::Alias(target) if !target.contains(token) => Some((at, target)),
                    _ => None,
                }
            });
            let Some((at, target)) = alias else { break };
            // `const Pointer` qualifies the pointer, not what it points to.
            let from = if target.contains(&Token::Punct('*')) && ty[at - at.min(1)].is("const") {
                at - 1
            } else {
                at
            };
            ty.splice(from..=at, target.iter().cloned());
        }
        ty
    }

    fn element(&self, ty: &[Token]) -> Result<Type, Refusal> {
        if base_name(ty).as_deref() == Some("void") {
            return Ok(Type::Scalar {
                rust: "u8",
                size: 1,
            });
        }
        self.plain(ty, 0)
    }

    fn plain(&self, written: &[Token], depth: u32) -> Result<Type, Refusal> {
        let ty = self.expand(written);
        let spelled = Spelled(written);
        if view_of(&ty).is_some() {
            return Err(format!("`{spelled}` must be a parameter of its own"));
        }
        if ty.contains(&Token::Punct('*')) {
            return Ok(Type::Address);
        }
        let unknown = || {
            format!(
                "`{spelled}` has no Rust form; use a scalar, a vector such as float4, \
                 or a plain struct of those that is defined in your own sources"
            )
        };
        let name = base_name(&ty)
            .filter(|_| depth < MAX_DEPTH)
            .ok_or_else(unknown)?;
        match self.definitions.get(&name) {
            Some(Definition::Struct { has_base: true, .. }) => {
                Err(format!("`{name}` has a base class"))
            }
            Some(Definition::Struct {
                attributes, body, ..
            }) => self
                .structure(&name, attributes, body, depth + 1)
                .map_err(|problem| format!("in `{name}`, {problem}")),
            Some(Definition::Ambiguous) => Err(format!(
                "`{name}` is defined in more than one namespace; rename one"
            )),
            _ => builtin(&name).ok_or_else(unknown),
        }
    }

    fn structure(
        &self,
        name: &str,
        attributes: &[Token],
        body: &[Token],
        depth: u32,
    ) -> Result<Type, Refusal> {
        let mut align = match attributes.iter().rposition(is_alignment) {
            Some(at) => self
                .evaluate(&attributes[at + 1..])
                .ok_or("the alignment is not a plain integer")? as usize,
            None => 1,
        };
        let mut fields = Vec::new();
        for member in declarations(body) {
            self.read_member(member, depth, &mut fields)?;
        }
        let mut offset = 0;
        for (field, ty) in &fields {
            if offset % ty.align() != 0 {
                return Err(format!(
                    "there is padding before `{field}`; reorder the fields or fill the gap"
                ));
            }
            offset += ty.size();
            align = align.max(ty.align());
        }
        if offset == 0 || offset % align != 0 {
            let missing = align - offset % align;
            return Err(format!(
                "there are {missing} bytes of padding at the end; fill them"
            ));
        }
        let name = name.into();
        Ok(Type::Struct(Rc::new(Struct {
            name,
            fields,
            align,
        })))
    }

    fn read_member(
        &self,
        member: &[Token],
        depth: u32,
        fields: &mut Vec<(String, Type)>,
    ) -> Result<(), Refusal> {
        let (member, attributes) = strip_attributes(member);
        let member = match &member[..] {
            [Token::Word(access), Token::Punct(':'), rest @ ..]
                if ["public", "protected", "private"].contains(&access.as_str()) =>
            {
                rest
            }
            all => all,
        };
        let has = |word: &str| member.iter().any(|token| token.is(word));
        let refuse = || format!("`{}` is not a plain field", Spelled(member));
        let head = without_initializer(member);
        let points_to_function = |token: &Token| {
            token
                .group('(')
                .is_some_and(|inner| inner.first() == Some(&Token::Punct('*')))
        };
        if has("virtual") || head.iter().any(points_to_function) {
            return Err(refuse());
        }
        let holds_no_data = [
            "static", "using", "typedef", "friend", "operator", "template",
        ];
        if holds_no_data.into_iter().any(has) || head.iter().any(|t| t.group('(').is_some()) {
            return Ok(());
        }
        let nests_a_type = matches!(member, [kind, .., Token::Group('{', _)]
            if ["struct", "union", "enum", "class"].into_iter().any(|word| kind.is(word)));
        if nests_a_type || attributes.iter().any(is_alignment) {
            return Err(refuse());
        }
        let mut shared_type: Option<Vec<Token>> = None;
        for declarator in split_list(member) {
            let declarator = without_initializer(declarator);
            let bounds_at = declarator
                .iter()
                .position(|token| token.group('[').is_some());
            let (head, bounds) = declarator.split_at(bounds_at.unwrap_or(declarator.len()));
            let [own_type @ .., Token::Word(name)] = head else {
                return Err(refuse());
            };
            let ty = [shared_type.as_deref().unwrap_or_default(), own_type].concat();
            let unstarred = own_type
                .iter()
                .take_while(|token| **token != Token::Punct('*'));
            shared_type.get_or_insert_with(|| unstarred.cloned().collect());
            if name.starts_with(|c: char| c.is_ascii_digit()) {
                return Err(refuse());
            }
            let mut ty = self.plain(&ty, depth)?;
            for bound in bounds.iter().rev() {
                let len = bound.group('[').and_then(|bound| self.evaluate(bound));
                let len =
                    len.ok_or_else(|| format!("the length of `{name}` is not a plain integer"))?;
                ty = array(ty.align(), ty, len as usize);
            }
            fields.push((name.clone(), ty));
        }
        Ok(())
    }
}

fn is_alignment(attribute: &Token) -> bool {
    ["aligned", "align", "alignas", "__align__"]
        .into_iter()
        .any(|word| attribute.is(word))
}

fn without_initializer(declaration: &[Token]) -> &[Token] {
    let starts = |token: &Token| matches!(token, Token::Punct('=') | Token::Group('{', _));
    declaration.split(starts).next().unwrap_or_default()
}

/// Splits a parameter into its type and, if it has one, its name.
fn split_name(tokens: &[Token]) -> (&[Token], Option<String>) {
    let qualifies = |token: &Token| token.word().is_some_and(|word| QUALIFIERS.contains(&word));
    match tokens {
        [ty @ .., last @ Token::Word(name)]
            if !qualifies(last)
                && !INTEGER_WORDS.contains(&name.as_str())
                && !ty.iter().all(qualifies)
                && ty.last() != Some(&Token::Punct(':')) =>
        {
            (ty, Some(name.clone()))
        }
        _ => (tokens, None),
    }
}

fn view_of(ty: &[Token]) -> Option<(Passing, &[Token])> {
    let open = ty.iter().position(|token| *token == Token::Punct('<'))?;
    let passing = match ty[..open].last()?.word()? {
        "In" => Passing::In,
        "Out" => Passing::Out,
        "Const" => Passing::Const,
        _ => return None,
    };
    let close = ty.iter().rposition(|token| *token == Token::Punct('>'))?;
    let is_bare = ty[close + 1..].iter().all(|token| token.is("const"));
    is_bare.then(|| (passing, &ty[open + 1..close]))
}

/// A type's words, without qualifiers or namespaces. `None` if there is more to it than words.
fn base_name(ty: &[Token]) -> Option<String> {
    let unscoped = ty.rsplit(|token| *token == Token::Punct(':')).next()?;
    if ty.contains(&Token::Punct('<')) {
        return None;
    }
    let words: Option<Vec<&str>> = unscoped.iter().map(Token::word).collect();
    let mut words = words?;
    words.retain(|word| !QUALIFIERS.contains(word));
    Some(words.join(" "))
}

fn array(align: usize, element: Type, len: usize) -> Type {
    Type::Array {
        element: Box::new(element),
        len,
        align,
    }
}

fn builtin(name: &str) -> Option<Type> {
    let pair_of = |name| builtin(name).map(|half| array(4, half, 2));
    let (rust, size) = match name {
        "bool" => return Some(Type::Bool),
        "CUdeviceptr" => return Some(Type::Address),
        "CUtensorMap" => return Some(array(64, Type::Address, 16)),
        "__half2" | "half2" => return pair_of("half"),
        "__nv_bfloat162" | "nv_bfloat162" => return pair_of("nv_bfloat16"),
        "__half" | "half" => ("::cuda_replay::f16", 2),
        "__nv_bfloat16" | "nv_bfloat16" => ("::cuda_replay::bf16", 2),
        "float" => ("f32", 4),
        "double" => ("f64", 8),
        "int8_t" => ("i8", 1),
        "uint8_t" | "uchar" | "__nv_fp8_e4m3" | "__nv_fp8_e5m2" | "__nv_fp8_e8m0" => ("u8", 1),
        "int16_t" => ("i16", 2),
        "uint16_t" | "ushort" => ("u16", 2),
        "int32_t" => ("i32", 4),
        "uint32_t" | "uint" => ("u32", 4),
        "int64_t" | "longlong" => ("i64", 8),
        "uint64_t" | "ulonglong" | "uintptr_t" => ("u64", 8),
        "ptrdiff_t" => ("isize", 8),
        "size_t" => ("usize", 8),
        _ => return integer(name).or_else(|| vector(name)),
    };
    Some(Type::Scalar { rust, size })
}

/// `unsigned long long` and its kin, in any word order.
fn integer(name: &str) -> Option<Type> {
    let words: Vec<&str> = name.split(' ').collect();
    if !words.iter().all(|word| INTEGER_WORDS.contains(word)) {
        return None;
    }
    let bits = match () {
        () if words.contains(&"char") => 8,
        () if words.contains(&"short") => 16,
        () if words.contains(&"long") => 64,
        () => 32,
    };
    let sign = if words.contains(&"unsigned") { "u" } else { "" };
    builtin(&format!("{sign}int{bits}_t"))
}

/// `float4` and its kin.
fn vector(name: &str) -> Option<Type> {
    let element = name
        .strip_suffix(['2', '3', '4'])
        .filter(|e| e.chars().all(char::is_alphabetic))?;
    let len: usize = name[element.len()..].parse().ok()?;
    let element = builtin(element)?;
    let align = if len == 3 {
        element.size()
    } else {
        (element.size() * len).min(16)
    };
    Some(array(align, element, len))
}
