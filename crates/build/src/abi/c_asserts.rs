//! Writes the model back as C `_Static_assert`s, for a second compiler to judge.

use std::collections::BTreeSet;

use super::{Abi, Record, Type, is_unnamed, rust};

struct Writer<'a> {
    abi: &'a Abi,
    /// The words that follow `struct` or `union` in the header.
    tags: BTreeSet<&'a str>,
    source: String,
}

pub(super) fn asserts(abi: &Abi, header: &str) -> String {
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && c != '_';
    let tags_after = |keyword| {
        let rests = header
            .match_indices(keyword)
            .map(move |(at, word)| &header[at + word.len()..]);
        rests.filter_map(move |rest| rest.trim_start().split(is_separator).next())
    };
    let mut writer = Writer {
        abi,
        tags: tags_after("struct ").chain(tags_after("union ")).collect(),
        source: "#include <stddef.h>\n#include <stdint.h>\n".to_owned(),
    };
    for (name, record) in abi.records.iter().filter(|(name, _)| !is_unnamed(name)) {
        // bindgen prefixes the tag of a nested definition with its parent's name.
        let nested = abi
            .records
            .keys()
            .filter_map(|parent| name.strip_prefix(parent)?.strip_prefix('_'));
        let mut spellings = [name.as_str()].into_iter().chain(nested);
        let c_type = match spellings.find(|tag| writer.tags.contains(tag)) {
            Some(tag) if record.union => format!("union {tag}"),
            Some(tag) => format!("struct {tag}"),
            None => name.clone(),
        };
        writer.record(name, &c_type, record);
    }
    for (name, value) in abi.enums.values().flatten() {
        writer.assert(
            &format!("(unsigned){name} == (unsigned){value}"),
            name,
            "value",
        );
    }
    for (symbol, function) in &abi.functions {
        let bound = function.signature.in_c("(CUDAAPI *)");
        for pointer in rust::typedef(symbol, function).into_iter().chain([bound]) {
            let matches = format!("_Generic(&{symbol}, {pointer}: 1, default: 0)");
            writer.assert(&matches, symbol, "signature");
        }
    }
    let symbols = abi.functions.keys().map(|symbol| (symbol, symbol));
    for (name, symbol) in symbols.chain(&abi.renames) {
        // Compiles only if the name expands to the symbol: each pastes to the same enumerator.
        writer.source += &format!("enum {{ MEANS({name}, {name}) }};\n");
        writer.assert(&format!("{name}_means_{symbol} == 0"), name, "symbol");
    }
    "#define PASTE(a, b) a##b\n#define MEANS(name, symbol) PASTE(name##_means_, symbol)\n"
        .to_owned()
        + &writer.source
}

impl Writer<'_> {
    fn assert(&mut self, condition: &str, item: &str, property: &str) {
        self.source += &format!("_Static_assert({condition}, \"{item}: wrong {property}\");\n");
    }

    fn record(&mut self, name: &str, c_type: &str, record: &Record) {
        let (size, align) = (record.layout.size, record.layout.align);
        self.assert(&format!("sizeof({c_type}) == {size}"), name, "size");
        self.assert(&format!("_Alignof({c_type}) == {align}"), name, "alignment");
        self.fields(name, c_type, record, 0);
    }

    /// Asserts the fields of `record`, which starts `base` bytes into `c_type`.
    fn fields(&mut self, name: &str, c_type: &str, record: &Record, base: u64) {
        let abi = self.abi;
        for field in &record.fields {
            let offset = base + field.offset;
            let (mut element, mut index) = (&field.ty, String::new());
            while let Type::Array(inner, _) = element {
                element = inner;
                index += "[0]";
            }
            let unnamed = match element {
                Type::Named(inner) if is_unnamed(inner) => abi.records.get(inner),
                _ => None,
            };
            let Some(member) = field.c_name() else {
                if let Some(inner) = unnamed {
                    self.fields(name, c_type, inner, offset);
                }
                continue;
            };
            let (item, value) = (
                format!("{name}.{member}"),
                format!("(({c_type} *)0)->{member}"),
            );
            self.assert(
                &format!("offsetof({c_type}, {member}) == {offset}"),
                &item,
                "offset",
            );
            if let Some(size @ 1..) = abi.layout(&field.ty).map(|layout| layout.size) {
                self.assert(&format!("sizeof({value}) == {size}"), &item, "size");
            }
            if let Some(inner) = unnamed {
                self.record(&item, &format!("__typeof__({value}{index})"), inner);
            }
        }
    }
}
