//! Reads what it can of a macro's arguments, since no macro is expanded.

use proc_macro2::{TokenStream, TokenTree};
use syn::parse::{ParseStream, Parser};
use syn::spanned::Spanned;
use syn::{Lit, Token, Type};

use super::Checker;
use super::functions::Binding;
use super::loaders::Lookup;
use super::outcome::{Kind, Place, Verdict};
use super::reference::family;
use super::rust::Site;

/// Checks each `fn cuName(..)`, and each symbol that a function-pointer type follows. Returns the
/// symbols that none does.
pub(super) fn scan<'a>(
    checker: &mut Checker<'a>,
    site: &Site<'a>,
    call: &syn::Macro,
) -> Vec<Lookup> {
    let mut scanner = Scanner {
        checker,
        site,
        symbols: Vec::new(),
    };
    scanner.tokens(call.tokens.clone());
    scanner.symbols
}

/// Scans a macro that stands for items, and lists it if it may declare more of CUDA than that finds.
pub(super) fn item_macro<'a>(checker: &mut Checker<'a>, site: &Site<'a>, call: &syn::Macro) {
    let name = call
        .path
        .segments
        .last()
        .map(|last| last.ident.to_string())
        .unwrap_or_default();
    let mut unread = Vec::from_iter(
        scan(checker, site, call)
            .into_iter()
            .map(|lookup| lookup.symbol),
    );
    declared_names(checker, call.tokens.clone(), &mut unread);
    let reason = match &unread[..] {
        _ if name == "include" => {
            "the file that it includes is generated, or was not found".to_owned()
        }
        [] => return,
        [only] => format!("macros are not expanded, and this one mentions `{only}`"),
        [first, rest @ ..] => format!(
            "macros are not expanded, and this one mentions `{first}` and {} more of CUDA's names",
            rest.len()
        ),
    };
    let place = Place {
        site: site.clone(),
        name: call.path.span(),
        end: call.path.span(),
    };
    checker.outcomes.push(place.outcome(
        Kind::Macro,
        &format!("{name}!"),
        Verdict::Unresolved(reason),
    ));
}

/// Collects CUDA's names that follow `struct`, `const` and their like, or come before `=`.
fn declared_names(checker: &Checker<'_>, tokens: TokenStream, names: &mut Vec<String>) {
    let headers = checker.headers;
    let tokens = Vec::from_iter(tokens);
    for (index, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => declared_names(checker, group.stream(), names),
            TokenTree::Ident(word) => {
                let word = word.to_string();
                let keywords = ["struct", "union", "enum", "type", "const"];
                let is_declared = matches!(tokens[..index].last(), Some(TokenTree::Ident(before)) if keywords.iter().any(|keyword| before == keyword))
                    && !matches!(tokens[..index], [.., TokenTree::Punct(ref star), _] if star.as_char() == '*');
                let is_assigned = matches!(tokens.get(index + 1), Some(TokenTree::Punct(p)) if p.as_char() == '=' && p.spacing() == proc_macro2::Spacing::Alone);
                let is_type = || {
                    word.to_lowercase().starts_with("cu")
                        && !headers.types_spelled(&word).1.is_empty()
                };
                if (is_declared || is_assigned) && (headers.values.contains_key(&word) || is_type())
                {
                    names.push(word);
                }
            }
            _ => {}
        }
    }
}

struct Scanner<'c, 'a> {
    checker: &'c mut Checker<'a>,
    site: &'c Site<'a>,
    symbols: Vec<Lookup>,
}

impl Scanner<'_, '_> {
    fn tokens(&mut self, tokens: TokenStream) {
        let scan = |input: ParseStream<'_>| {
            // Whether the last symbol may still be followed by its type.
            let mut waiting = false;
            while !input.is_empty() {
                if input.peek(Token![fn]) && self.declaration(input)
                    || waiting && self.pointer(input)
                {
                    waiting = false;
                } else {
                    waiting = self.token(input.parse()?, input, waiting);
                }
            }
            Ok(())
        };
        // Taking one token at a time cannot fail.
        let _ = scan.parse2(tokens);
    }

    fn declaration(&mut self, input: ParseStream<'_>) -> bool {
        let ahead = input.fork();
        match ahead.parse::<syn::Signature>() {
            Ok(signature)
                if self
                    .checker
                    .headers
                    .is_function(&signature.ident.to_string())
                    && !ahead.peek(syn::token::Brace) =>
            {
                let place = Place {
                    site: self.site.clone(),
                    name: signature.ident.span(),
                    end: signature.span(),
                };
                let prototype = self.checker.prototype(place, &signature);
                self.checker
                    .function(&prototype, &signature.ident.to_string(), Binding::Guessed);
                input.parse::<syn::Signature>().is_ok()
            }
            _ => false,
        }
    }

    fn pointer(&mut self, input: ParseStream<'_>) -> bool {
        let Ok(ty) = input.fork().parse::<Type>() else {
            return false;
        };
        let Some((site, function)) = self.checker.program.function_in(self.site, &ty) else {
            return false;
        };
        // The macro adds `extern "C"` to a bare `fn(..)`.
        let abi = function.abi.clone().or(Some(syn::Abi {
            extern_token: Token![extern](function.fn_token.span),
            name: None,
        }));
        if let Some(lookup) = self.symbols.pop() {
            self.checker.tie(
                site,
                &syn::TypeBareFn {
                    abi,
                    ..function.clone()
                },
                &lookup.symbol,
                lookup.binding,
            );
        }
        input.parse::<Type>().is_ok()
    }

    /// Returns whether a symbol is waiting for its type after this token.
    fn token(&mut self, token: TokenTree, rest: ParseStream<'_>, waiting: bool) -> bool {
        let lookup = match token {
            TokenTree::Group(group) => {
                self.tokens(group.stream());
                return false;
            }
            TokenTree::Punct(punct) => return waiting && punct.as_char() != ';',
            TokenTree::Literal(literal) => Lookup::in_literal(&Lit::new(literal)).map(|lookup| {
                // The macro may ask `cuGetProcAddress`, which picks a version for a plain name.
                let is_plain = family(&lookup.symbol) == lookup.symbol;
                match is_plain && self.checker.asks_by_release.contains(&self.site.file) {
                    true => Lookup {
                        binding: Binding::Guessed,
                        ..lookup
                    },
                    false => lookup,
                }
            }),
            // A call of the function is not a declaration.
            TokenTree::Ident(word) if !rest.peek(syn::token::Paren) => {
                let (symbol, span) = (word.to_string(), word.span());
                Some(Lookup {
                    symbol,
                    span,
                    binding: Binding::Guessed,
                    is_raw: false,
                    is_placed: true,
                })
            }
            TokenTree::Ident(_) => None,
        };
        let Some(lookup) = lookup.filter(|lookup| self.checker.headers.is_function(&lookup.symbol))
        else {
            return waiting;
        };
        // In `cuMemAlloc = "cuMemAlloc_v2"`, the string is the symbol.
        self.symbols
            .pop_if(|last| waiting && family(&last.symbol) == family(&lookup.symbol));
        self.symbols.push(lookup);
        true
    }
}
