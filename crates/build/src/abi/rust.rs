//! Writes the Rust asserts and the function table.

use super::{Abi, Function, Type, split_version};

/// The name of the function's typedef in `cudaTypedefs.h`.
pub(super) fn typedef(symbol: &str, function: &Function) -> Option<String> {
    let (name, _) = split_version(symbol);
    Some(format!("PFN_{name}_v{}", function.since?.0))
}

/// Calls of the macros in the library's `sys/asserts.rs`, an item to a line so that errors name it.
pub(super) fn asserts(abi: &Abi) -> String {
    let mut lines = Vec::new();
    for (name, record) in &abi.records {
        let kind = if record.union { "union" } else { "struct" };
        let (size, align) = (record.layout.size, record.layout.align);
        lines.push(format!(
            "assert_layout!({name}, size {size}, align {align});"
        ));
        for field in &record.fields {
            let size = abi.layout(&field.ty).map_or(0, |layout| layout.size);
            let (field, offset) = (&field.name, field.offset);
            lines.push(format!(
                "assert_field!({kind} {name}, {field}, at {offset}, size {size});"
            ));
        }
    }
    for (symbol, function) in &abi.functions {
        if let Some(typedef) = typedef(symbol, function) {
            lines.push(format!(
                "assert_signature!({typedef}, fn {symbol}{});",
                function.signature
            ));
        }
    }
    lines.join("\n")
}

/// One call of the macro in the library's `sys/table.rs`.
pub(super) fn functions(abi: &Abi) -> String {
    let status = Type::Named("CUresult".into());
    let fallible = abi
        .functions
        .iter()
        .filter(|(_, f)| f.signature.returns == status);
    let mut source = "functions! {\n".to_owned();
    for (slot, (symbol, function)) in fallible.enumerate() {
        let (name, _) = split_version(symbol);
        let since = function.since.unwrap_or(abi.version);
        let mut docs = format!("#[doc = \"`{symbol}`, as CUDA {since} introduced it.\"]");
        for (alias, _) in abi.renames.iter().filter(|(_, target)| *target == symbol) {
            docs += &format!(" #[doc(alias = {alias:?})]");
        }
        let (since, signature) = (since.0, &function.signature);
        source += &format!("{slot} {name} {since} {docs} fn {symbol}{signature};\n");
    }
    source += "}\nresult_names! {\n";
    if let Type::Named(codes) = abi.resolve(&status) {
        for (name, _) in abi.enums.get(codes).into_iter().flatten() {
            source += &format!("{name}\n");
        }
    }
    let fields: usize = abi.records.values().map(|record| record.fields.len()).sum();
    let values: usize = abi.enums.values().map(Vec::len).sum();
    let (records, signatures) = (abi.records.len(), abi.functions.len());
    source + &format!("}}\nverified!({records}, {fields}, {values}, {signatures});\n")
}
