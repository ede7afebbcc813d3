//! The namespace-level declarations of a translation unit.

use super::tokens::{Token, lex, split_list, strip_attributes};
use std::collections::BTreeMap;

/// What a name stands for. Namespaces are ignored, so a name with two meanings has none.
#[derive(Debug, PartialEq)]
pub enum Definition {
    /// A typedef, a `using`, or an enum's underlying type.
    Alias(Vec<Token>),
    Struct {
        attributes: Vec<Token>,
        has_base: bool,
        body: Vec<Token>,
    },
    Constant {
        ty: Vec<Token>,
        value: Vec<Token>,
    },
    Ambiguous,
}

pub struct KernelDefinition {
    pub name: String,
    pub parameters: Vec<Vec<Token>>,
}

#[derive(Default)]
pub struct Source {
    pub kernels: Vec<KernelDefinition>,
    pub definitions: BTreeMap<String, Definition>,
}

impl Source {
    pub fn parse(text: &str) -> Self {
        let mut source = Self::default();
        source.read_scope(&lex(text));
        source
    }

    fn read_scope(&mut self, scope: &[Token]) {
        for declaration in declarations(scope) {
            let (tokens, attributes) = strip_attributes(declaration);
            self.read_declaration(&tokens, attributes);
        }
    }

    fn read_declaration(&mut self, tokens: &[Token], attributes: Vec<Token>) {
        use Token::{Group, Punct, Quoted, Word};
        let has = |word| tokens.iter().any(|token| token.is(word));
        let is_kernel = attributes
            .iter()
            .any(|a| a.is("global") || a.is("__global__"));
        match tokens {
            _ if has("template") => {}
            [.., Group('{', scope)] if has("namespace") => self.read_scope(scope),
            [_, Quoted(_), Group('{', scope)] => self.read_scope(scope),
            [.., Group('{', _)] if is_kernel => self.read_kernel(tokens),
            [keyword, Word(name), Punct('='), ty @ ..] if keyword.is("using") => {
                self.define(name, Definition::Alias(ty.to_vec()));
            }
            [keyword, ty @ .., Word(name)] if keyword.is("typedef") => match ty {
                [kind, .., body @ Group('{', _)] if kind.is("struct") => {
                    let named = [kind.clone(), Word(name.clone()), body.clone()];
                    self.read_declaration(&named, attributes);
                }
                [kind, tag] if kind.is("struct") && tag.is(name) => {}
                _ => self.define(name, Definition::Alias(ty.to_vec())),
            },
            [keyword, Word(name), bases @ .., Group('{', body)] if keyword.is("struct") => {
                let definition = Definition::Struct {
                    attributes,
                    has_base: bases.contains(&Punct(':')),
                    body: body.clone(),
                };
                self.define(name, definition);
            }
            [keyword, head @ .., Group('{', _)] if keyword.is("enum") => {
                let colon = head.iter().position(|token| *token == Punct(':'));
                let ty = colon.map_or_else(|| lex("int"), |at| head[at + 1..].to_vec());
                if let [.., Word(name)] = &head[..colon.unwrap_or(head.len())] {
                    self.define(name, Definition::Alias(ty));
                }
            }
            _ if has("constexpr") || has("const") => self.read_constant(tokens),
            _ => {}
        }
    }

    fn read_kernel(&mut self, tokens: &[Token]) {
        if let Some([Token::Word(name), Token::Group(_, list)]) =
            tokens.windows(2).find(|pair| pair[1].group('(').is_some())
        {
            let parameters = split_list(list).filter(|p| !matches!(p, [only] if only.is("void")));
            self.kernels.push(KernelDefinition {
                name: name.clone(),
                parameters: parameters.map(<[Token]>::to_vec).collect(),
            });
        }
    }

    fn read_constant(&mut self, tokens: &[Token]) {
        let mut shared_type = None;
        for declarator in tokens.split(|token| *token == Token::Punct(',')) {
            let mut sides = declarator.splitn(2, |token| *token == Token::Punct('='));
            let (Some([ty @ .., Token::Word(name)]), Some(value)) = (sides.next(), sides.next())
            else {
                return;
            };
            let ty = shared_type.get_or_insert(ty).to_vec();
            let value = value.to_vec();
            self.define(name, Definition::Constant { ty, value });
        }
    }

    fn define(&mut self, name: &str, definition: Definition) {
        let conflicts = self.definitions.get(name).is_some_and(|d| *d != definition);
        let definition = if conflicts {
            Definition::Ambiguous
        } else {
            definition
        };
        self.definitions.insert(name.into(), definition);
    }

    /// The value of an expression of non-negative integers and constants.
    ///
    /// `None` for anything else, and wherever C++'s own conversions could give another answer.
    pub fn evaluate(&self, expression: &[Token]) -> Option<u64> {
        self.evaluate_within(expression, 256)
    }

    fn evaluate_within(&self, expression: &[Token], depth: u32) -> Option<u64> {
        type Operator = (&'static str, fn(u64, u64) -> Option<u64>);
        const LOOSEST_FIRST: [&[Operator]; 5] = [
            &[("|", |a, b| Some(a | b))],
            &[("&", |a, b| Some(a & b))],
            &[
                ("<<", |a, b| {
                    a.checked_mul(1u64.checked_shl(b.try_into().ok()?)?)
                }),
                (">>", |a, b| a.checked_shr(b.try_into().ok()?)),
            ],
            &[("+", u64::checked_add), ("-", u64::checked_sub)],
            &[
                ("*", u64::checked_mul),
                ("/", u64::checked_div),
                ("%", u64::checked_rem),
            ],
        ];
        let operand = |tokens| self.evaluate_within(tokens, depth.checked_sub(1)?);
        for operators in LOOSEST_FIRST {
            for at in (1..expression.len()).rev() {
                for (symbol, apply) in operators {
                    if let Some(right) = expression[at..].strip_prefix(&lex(symbol)[..]) {
                        // Past 32 bits, the answer depends on the operands' types.
                        return apply(operand(&expression[..at])?, operand(right)?)
                            .filter(|&value| value <= u32::MAX.into());
                    }
                }
            }
        }
        match expression {
            [Token::Group('(', inner)] => operand(inner),
            [
                Token::Word(_),
                Token::Punct(':'),
                Token::Punct(':'),
                rest @ ..,
            ] => operand(rest),
            [Token::Word(word)] => match self.definitions.get(word) {
                Some(Definition::Constant { ty, value }) => {
                    let value = operand(value)?;
                    self.holds(ty, value.into()).map(|_| value)
                }
                _ => integer_literal(word),
            },
            _ => None,
        }
    }
}

fn integer_literal(word: &str) -> Option<u64> {
    let digits = word.to_lowercase().replace('\'', "");
    let digits = digits.trim_end_matches(['u', 'l']);
    let (digits, radix) = match digits.split_at_checked(2) {
        Some(("0x", digits)) => (digits, 16),
        Some(("0b", digits)) => (digits, 2),
        _ if digits.starts_with('0') => (digits, 8),
        _ => (digits, 10),
    };
    u64::from_str_radix(digits, radix).ok()
}

/// Splits a scope after each semicolon, and after each body that no declarator follows.
pub fn declarations(scope: &[Token]) -> Vec<&[Token]> {
    let mut found = Vec::new();
    let mut start = 0;
    for (at, token) in scope.iter().enumerate() {
        let end = match token {
            Token::Punct(';') => at,
            Token::Group('{', _) if !scope[start].is("typedef") => at + 1,
            _ => continue,
        };
        if start < end {
            found.push(&scope[start..end]);
        }
        start = at + 1;
    }
    found
}
