//! A C record's members as C names them, whatever nesting the bindings made up.

use cuda_replay_build::abi::{Abi, Record, Type};

pub(crate) struct Member<'a> {
    pub name: String,
    pub offset: u64,
    pub ty: &'a Type,
}

/// The members that `record.name` reaches, those of anonymous structs and unions included.
pub(crate) fn members<'a>(abi: &'a Abi, record: &'a Record) -> Vec<Member<'a>> {
    let mut all = Vec::new();
    for field in &record.fields {
        match record_of(abi, &field.ty) {
            Some((_, inner)) if field.is_anonymous() => {
                all.extend(members(abi, inner).into_iter().map(|member| Member {
                    offset: field.offset + member.offset,
                    ..member
                }));
            }
            _ => all.push(Member {
                name: field.c_name().unwrap_or(&field.name).to_owned(),
                offset: field.offset,
                ty: &field.ty,
            }),
        }
    }
    all
}

/// The struct or union that `ty` is, and its name.
pub(crate) fn record_of<'a>(abi: &'a Abi, ty: &'a Type) -> Option<(&'a str, &'a Record)> {
    match abi.resolve(ty) {
        Type::Named(name) => Some((name, abi.records.get(name)?)),
        _ => None,
    }
}

/// Whether a field of this name only holds space.
pub(crate) fn is_filler(name: &str) -> bool {
    let name = name.trim_start_matches('_').to_lowercase();
    let marks = [
        "reserved",
        "padding",
        "_pad",
        "unused",
        "bindgen_",
        "bitfield_align",
        "oversize",
    ];
    name.starts_with("pad") || name == "asbytes" || marks.iter().any(|mark| name.contains(mark))
}

/// Whether an enumerator of this name counts the others, so that each release moves it.
pub(crate) fn is_count(name: &str) -> bool {
    ["_MAX", "Max", "TypeCount"]
        .iter()
        .any(|end| name.ends_with(end))
        || name.starts_with("CU_JIT_NUM_")
}

/// Whether a constant of this name is the number of the release.
pub(crate) fn is_release(name: &str) -> bool {
    name.ends_with("CUDA_VERSION")
        || name.ends_with("CUDART_VERSION")
        || name.ends_with("CUDART_API_VERSION")
}

/// Whether two constants agree. Compilers differ on whether a 32-bit enum is signed.
pub(crate) fn same_value(a: i128, b: i128) -> bool {
    a == b || (a.min(b) >= i128::from(i32::MIN) && a.min(b) < 0 && a.abs_diff(b) == 1 << 32)
}
