//! Whether a Rust type passes the bits that a C type expects.

use cuda_replay_build::abi::{Class, Type};

use super::Checker;
use super::rust::{DefId, Fit, Misfit, Ty};
use crate::members::record_of;

/// Rust's structs and enums, each with the header's that it was found to stand for.
pub(super) type Uses<'a> = Vec<(DefId, &'a str)>;

impl<'a> Checker<'a> {
    /// Signs and `const` pass the same bits, so they are free. The insides of a struct or an enum
    /// are not compared: it is added to `uses`, and judged where it is declared.
    pub fn compare(&self, ours: &Ty, declared: &'a Type, uses: &mut Uses<'a>) -> Fit {
        let abi = &self.headers.abi;
        let theirs = abi.resolve(declared);
        let size = abi.layout(theirs).map(|layout| layout.size);
        let same_size = || Ok(Some(self.program.layout(ours)?.size) == size);
        let fits = match (ours, theirs) {
            (Ty::Bad(misfit), _) => return Err(misfit.clone()),
            (Ty::Void, Type::Void) => true,
            (Ty::Record(id), Type::Named(name)) if abi.records.contains_key(name) => {
                uses.push((*id, name));
                true
            }
            (Ty::Record(id), _) => match &self.program.lay_out(*id)?.fields[..] {
                [only] => return self.compare(&only.ty, declared, uses),
                _ => matches!(theirs, Type::Array(..)) && same_size()?,
            },
            (Ty::Enum(id, _), Type::Named(name)) if abi.enums.contains_key(name) => {
                uses.push((*id, name));
                same_size()?
            }
            // An enum, or a struct that the Rust side keeps opaque.
            (Ty::Integer(_) | Ty::Array(..) | Ty::Imported(_), Type::Named(_)) => same_size()?,
            (Ty::Integer(_) | Ty::Enum(..), Type::Scalar(scalar)) => {
                scalar.class == Class::Integer && same_size()?
            }
            (Ty::Float(_), Type::Scalar(scalar)) => scalar.class == Class::Float && same_size()?,
            // A device address as a pointer, and a handle or an address as a number.
            (Ty::Pointer(_), Type::Scalar(scalar)) => {
                scalar.class == Class::Integer && scalar.rust != "usize" && same_size()?
            }
            (Ty::Integer(8) | Ty::Handle(_), Type::Pointer { to, .. }) => abi.layout(to).is_none(),
            (Ty::Pointer(ours), Type::Pointer { to, .. }) => {
                match self.compare_pointees(ours, to, uses) {
                    Err(Misfit::Wrong(_)) if !matches!(**ours, Ty::Bad(_)) => false,
                    fit => return fit,
                }
            }
            (Ty::Pointer(to), Type::Function(_)) => self.is_opaque(to),
            (Ty::Integer(8), Type::Function(_)) => true,
            (Ty::Function(_), Type::Pointer { to, .. }) => *abi.resolve(to) == Type::Void,
            (Ty::Function(ours), Type::Function(signature))
                if ours.len() == signature.parameters.len() + 1 =>
            {
                let theirs = signature
                    .parameters
                    .iter()
                    .map(|p| &p.ty)
                    .chain([&signature.returns]);
                return match ours
                    .iter()
                    .zip(theirs)
                    .try_for_each(|(ours, theirs)| self.compare(ours, theirs, uses))
                {
                    Err(Misfit::Wrong(_)) => {
                        Err(Misfit::Wrong(format!("the header has `fn{signature}`")))
                    }
                    fit => fit,
                };
            }
            (Ty::Array(ours, len), Type::Array(theirs, their_len)) if len == their_len => {
                match self.compare(ours, theirs, uses) {
                    Err(Misfit::Wrong(_)) => false,
                    fit => return fit,
                }
            }
            (Ty::Array(element, _), Type::Array(..)) => {
                matches!(**element, Ty::Integer(_)) && same_size()?
            }
            _ => false,
        };
        match fits {
            true => Ok(()),
            false => Err(Misfit::Wrong(format!(
                "the header has `{}`",
                self.explained(declared)
            ))),
        }
    }

    /// Whether a pointer to this says nothing about what is behind it.
    pub fn is_opaque(&self, ty: &Ty) -> bool {
        self.program.layout(ty).is_ok_and(|layout| layout.size == 0)
    }

    fn compare_pointees(&self, ours: &Ty, declared: &'a Type, uses: &mut Uses<'a>) -> Fit {
        let abi = &self.headers.abi;
        let theirs = abi.resolve(declared);
        let size = abi.layout(theirs).map(|layout| layout.size);
        match ours {
            _ if *theirs == Type::Void || self.is_opaque(ours) => Ok(()),
            // A handle, which nobody looks behind. A second pointer is a level too many.
            Ty::Record(_) | Ty::Integer(_) | Ty::Enum(..) | Ty::Bad(Misfit::Wrong(_))
                if size.is_none() =>
            {
                Ok(())
            }
            Ty::Integer(1) if record_of(abi, theirs).is_some() => Ok(()),
            Ty::Array(element, len) if **element == Ty::Integer(1) && Some(*len) >= size => Ok(()),
            Ty::Array(element, _) if !matches!(theirs, Type::Array(..)) => self
                .compare(ours, declared, uses)
                .or_else(|_| self.compare(element, declared, uses)),
            _ => self.compare(ours, declared, uses),
        }
    }

    /// A type in Rust's notation, and what it comes to if a typedef hides a number.
    fn explained(&self, ty: &Type) -> String {
        let abi = &self.headers.abi;
        let canonical = abi.canonical(ty);
        let mut inner = &canonical;
        while let Type::Pointer { to, .. } = inner {
            inner = to;
        }
        match matches!(inner, Type::Scalar(_)) && canonical != *ty {
            true => format!("{ty}`, which is `{canonical}"),
            false => ty.to_string(),
        }
    }
}
