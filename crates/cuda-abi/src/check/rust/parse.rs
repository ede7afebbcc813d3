//! Parses a file, after making sure that doing so cannot overflow the stack.

use anyhow::{Result, anyhow, ensure};
use proc_macro2::{Delimiter, Span, TokenStream, TokenTree};

/// How deep a file's brackets may nest.
pub const MAX_BRACKET_DEPTH: usize = 256;
/// How many tokens may lead into one type or expression, those of the enclosing ones included.
pub const MAX_EXPRESSION_TOKENS: usize = 4096;

pub(super) fn parse(text: &str) -> Result<syn::File> {
    // rustc would read all of it as part of its first `//` comment.
    ensure!(
        text.contains('\n') || !text.contains('\r'),
        "its lines end in CR alone"
    );
    // Findings point into `text`, so a shebang line is overwritten rather than cut.
    let tokens = match text.strip_prefix("#!/") {
        Some(rest) => format!("// {rest}").parse(),
        None => text.parse::<TokenStream>(),
    };
    let tokens = tokens
        .map_err(|error| located(error.span(), "unbalanced brackets or a malformed token"))?;
    measure(tokens.clone(), 0, 0)?;
    syn::parse2(tokens).map_err(|error| located(error.span(), error))
}

fn located(span: Span, problem: impl std::fmt::Display) -> anyhow::Error {
    anyhow!(
        "line {}, column {}: {problem}",
        span.start().line,
        span.start().column + 1
    )
}

/// Bounds the depth of the syntax tree from above. Brackets nest it, and so can any run of tokens:
/// `*mut *mut ..`, `1 + 1 + ..`. A comma ends a run, but not the generics or closures round it.
fn measure(tokens: TokenStream, depth: usize, enclosing: usize) -> Result<()> {
    let (mut run, mut open) = (0usize, 0usize);
    let (mut after_operand, mut in_attribute, mut previous) = (false, false, ' ');
    for token in tokens {
        let punct = match &token {
            TokenTree::Punct(punct) => punct.as_char(),
            _ => ' ',
        };
        let starts_item = punct == '#'
            || matches!(&token, TokenTree::Ident(word) if word != "else" && word != "as");
        match (previous, punct) {
            _ if after_operand && starts_item => run = 0,
            (_, ';') | ('=', '>') => (run, open) = (0, 0),
            (_, ',') => run = 0,
            ('<', '<') | (' ' | '>', '>') => open = open.saturating_sub(1),
            (_, '<' | '|') => open += 1,
            _ => {}
        }
        in_attribute |= punct == '#';
        run += usize::from(!in_attribute);
        let (length, line) = (enclosing + run + open, || token.span().start().line);
        ensure!(
            length <= MAX_EXPRESSION_TOKENS,
            "line {}: a type or expression is over the limit of {MAX_EXPRESSION_TOKENS} tokens",
            line()
        );
        // A macro's flat list has `NAME 1 NAME 2`. After a string, `fn` may go on with a type.
        after_operand = matches!(&token, TokenTree::Literal(literal) if literal.to_string().starts_with(char::is_numeric));
        if let TokenTree::Group(group) = &token {
            ensure!(
                depth < MAX_BRACKET_DEPTH,
                "line {}: brackets nest past the limit of {MAX_BRACKET_DEPTH}",
                line()
            );
            measure(group.stream(), depth + 1, length)?;
            (after_operand, in_attribute) = (group.delimiter() == Delimiter::Brace, false);
        }
        previous = punct;
    }
    Ok(())
}

/// syn leaves `safe fn` in an `extern` block as tokens, though the word changes no ABI.
pub(super) fn read_safe_function(item: &mut syn::ForeignItem) {
    if let syn::ForeignItem::Verbatim(tokens) = item {
        let is_safe = |token: &TokenTree| matches!(token, TokenTree::Ident(word) if word == "safe");
        let rest = tokens.clone().into_iter().filter(|token| !is_safe(token));
        if let Ok(function) = syn::parse2(rest.collect()) {
            *item = syn::ForeignItem::Fn(function);
        }
    }
}
