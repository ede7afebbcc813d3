//! Evaluates the integer constants that FFI declarations use.

use std::cell::RefCell;
use std::collections::HashMap;

use syn::{BinOp, Expr, GenericArgument, Lit, PathArguments, Stmt, UnOp};

use super::index::{DefId, DefKind, Program, Site};
use super::resolve::segments;
use super::{Ty, open_condition};

/// How long a chain of definitions is followed.
const MAX_CHAIN: usize = 64;

impl<'a> Program<'a> {
    /// Works out a fact about a definition once. One that depends on itself gives `unknown`.
    pub(super) fn memoized<T: Clone>(
        &self,
        known: &RefCell<HashMap<DefId, T>>,
        id: DefId,
        unknown: T,
        work: impl FnOnce() -> T,
    ) -> T {
        if let Some(fact) = known.borrow().get(&id) {
            return fact.clone();
        }
        if self.depth.get() == MAX_CHAIN {
            return unknown;
        }
        known.borrow_mut().insert(id, unknown);
        self.depth.set(self.depth.get() + 1);
        let fact = work();
        self.depth.set(self.depth.get() - 1);
        known.borrow_mut().insert(id, fact.clone());
        fact
    }

    /// The value of a `const`.
    pub fn constant(&self, id: DefId) -> Option<i128> {
        let def = &self.defs[id];
        let DefKind::Const(expression) = def.kind else {
            return None;
        };
        self.memoized(&self.values, id, None, || self.eval(&def.site, expression))
    }

    /// The expression of the `const` that `path` names.
    pub fn expression_of(&self, site: &Site<'a>, path: &syn::Path) -> Option<&'a Expr> {
        match self.defs[*self.resolve(site, &segments(path)).ok()?.first()?].kind {
            DefKind::Const(expression) => Some(expression),
            _ => None,
        }
    }

    /// Each variant of an enum, with its discriminant.
    pub fn variants(
        &self,
        site: &Site<'a>,
        item: &'a syn::ItemEnum,
    ) -> impl Iterator<Item = (&'a syn::Variant, Option<i128>)> {
        item.variants.iter().scan(Some(0), move |next, variant| {
            let explicit = variant.discriminant.as_ref();
            let value = explicit.map_or(*next, |(_, expression)| self.eval(site, expression));
            let certain = open_condition(&variant.attrs).is_none();
            *next = value
                .and_then(|value| value.checked_add(1))
                .filter(|_| certain);
            Some((variant, value))
        })
    }

    pub fn eval(&self, site: &Site<'a>, expression: &Expr) -> Option<i128> {
        let eval = |expression| self.eval(site, expression);
        match expression {
            Expr::Lit(literal) => match &literal.lit {
                Lit::Int(value) => value.base10_parse().ok(),
                _ => None,
            },
            Expr::Paren(inner) => eval(&inner.expr),
            Expr::Block(syn::ExprBlock { block, .. })
            | Expr::Unsafe(syn::ExprUnsafe { block, .. }) => match &block.stmts[..] {
                [Stmt::Expr(value, None)] => eval(value),
                _ => None,
            },
            Expr::Cast(cast) => match self.lower(site, &cast.ty) {
                // The sign is lost here, which the comparison of 32-bit values allows for.
                Ty::Integer(size @ ..=4) => eval(&cast.expr).map(|value| {
                    if value < 0 {
                        value
                    } else {
                        value % (1 << (8 * size))
                    }
                }),
                _ => eval(&cast.expr),
            },
            // The number inside a newtype.
            Expr::Field(field) if matches!(field.member, syn::Member::Unnamed(_)) => {
                eval(&field.base)
            }
            Expr::Unary(unary) => match unary.op {
                UnOp::Neg(_) => eval(&unary.expr)?.checked_neg(),
                UnOp::Not(_) => Some(!eval(&unary.expr)?),
                _ => None,
            },
            Expr::Binary(binary) => {
                let (a, b) = (eval(&binary.left)?, eval(&binary.right)?);
                match binary.op {
                    BinOp::Add(_) => a.checked_add(b),
                    BinOp::Sub(_) => a.checked_sub(b),
                    BinOp::Mul(_) => a.checked_mul(b),
                    BinOp::Div(_) => a.checked_div(b),
                    BinOp::Rem(_) => a.checked_rem(b),
                    BinOp::BitAnd(_) => Some(a & b),
                    BinOp::BitOr(_) => Some(a | b),
                    BinOp::BitXor(_) => Some(a ^ b),
                    BinOp::Shl(_) => a.checked_shl(b.try_into().ok()?),
                    BinOp::Shr(_) => a.checked_shr(b.try_into().ok()?),
                    _ => None,
                }
            }
            Expr::Call(call) => self.call(site, call),
            Expr::Path(path) => self.named_value(site, &segments(&path.path)),
            _ => None,
        }
    }

    fn call(&self, site: &Site<'a>, call: &syn::ExprCall) -> Option<i128> {
        let Expr::Path(callee) = &*call.func else {
            return None;
        };
        let last = callee.path.segments.last()?;
        match (last.ident.to_string().as_str(), &last.arguments) {
            ("null" | "null_mut", _) => Some(0),
            ("size_of", PathArguments::AngleBracketed(generics)) => match generics.args.first()? {
                GenericArgument::Type(ty) => {
                    Some(self.layout(&self.lower(site, ty)).ok()?.size.into())
                }
                _ => None,
            },
            // A newtype's constructor. Functions are not among the definitions.
            _ if call.args.len() == 1 && self.resolve(site, &segments(&callee.path)).is_ok() => {
                self.eval(site, &call.args[0])
            }
            _ => None,
        }
    }

    fn named_value(&self, site: &Site<'a>, path: &[String]) -> Option<i128> {
        if let Ok(defs) = self.resolve(site, path) {
            let value = self.constant(*defs.first()?);
            return value.filter(|_| defs.iter().all(|&def| self.constant(def) == value));
        }
        let (name, owner) = path.split_last()?;
        let mut id = match (self.resolve(site, owner), name.as_str()) {
            (Ok(defs), _) => *defs.first()?,
            (Err(ty), "MAX") if ty == "u32" || ty == "c_uint" => return Some(u32::MAX.into()),
            (Err(ty), "MAX") if ty == "i32" || ty == "c_int" => return Some(i32::MAX.into()),
            _ => return None,
        };
        if let Ty::Enum(aliased, _) = self.type_of(id) {
            id = aliased;
        }
        let def = &self.defs[id];
        match (
            self.associated.get(&(def.name.clone(), name.clone())),
            &def.kind,
        ) {
            (Some(&constant), _) => self.constant(constant),
            (None, DefKind::Enum(item)) => {
                // A discriminant may name another variant, so an enum's entry only marks a cycle.
                let value = self.memoized(&self.values, id, None, || {
                    self.variants(&def.site, item)
                        .find(|(v, _)| v.ident == name)?
                        .1
                });
                self.values.borrow_mut().remove(&value.map(|_| id)?);
                value
            }
            _ => None,
        }
    }
}
