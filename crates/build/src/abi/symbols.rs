//! Which ABI version each symbol has, and which symbol each name means.
//!
//! `cudaTypedefs.h` has a `PFN_<name>_v<release>` for every ABI that a name has had, and the
//! library exports the nth of them as `<name>_v<n>`. Some share a signature, so rank comes first.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::{Abi, AbiError, Type, read_header};
use crate::Version;

/// Splits `cuCtxCreate_v4` into `cuCtxCreate` and 4. A plain name is version 1.
pub fn split_version(symbol: &str) -> (&str, u32) {
    let versioned = symbol.rsplit_once("_v");
    let parsed = versioned.and_then(|(name, number)| Some((name, number.parse().ok()?)));
    parsed.unwrap_or((symbol, 1))
}

pub(super) fn annotate(abi: &mut Abi, include: &Path) -> Result<(), AbiError> {
    // The text also has the retired ABIs, which the preprocessor hides from bindgen.
    let typedefs = read_header(&include.join("cudaTypedefs.h"))?;
    let mut history: BTreeMap<&str, BTreeSet<u32>> = BTreeMap::new();
    for rest in typedefs.split("*PFN_").skip(1) {
        if let Some((typedef, _)) = rest.split_once(')')
            && let (name, release @ 1000..) = split_version(typedef)
        {
            history.entry(name).or_default().insert(release);
        }
    }
    let dates = Vec::from_iter(abi.functions.iter().map(|(symbol, function)| {
        let (name, rank) = split_version(symbol);
        let releases = history.get(name)?;
        let prototype = abi.canonical(&Type::Function(Box::new(function.signature.clone())));
        let ranked = releases.iter().nth((rank as usize).saturating_sub(1));
        let fits = |release: &&u32| {
            abi.canonical(&Type::Named(format!("PFN_{name}_v{release}"))) == prototype
        };
        ranked
            .into_iter()
            .chain(releases.iter().rev())
            .find(fits)
            .copied()
    }));
    for (function, since) in abi.functions.values_mut().zip(dates) {
        function.since = since.map(Version);
    }

    for header in ["cuda.h", "cuda_runtime_api.h"].map(|name| include.join(name)) {
        if header.is_file() {
            for (name, symbol) in read_header(&header)?.lines().filter_map(rename) {
                if abi.functions.contains_key(symbol) && !abi.functions.contains_key(name) {
                    abi.renames.insert(name.to_owned(), symbol.to_owned());
                }
            }
        }
    }
    Ok(())
}

/// Reads `#define name symbol`, where a macro for the per-thread stream may wrap the symbol.
fn rename(line: &str) -> Option<(&str, &str)> {
    let mut words = line
        .trim_start()
        .strip_prefix("#define")?
        .split_whitespace();
    let (name, value) = (words.next()?, words.next()?);
    Some((name, value.trim_end_matches(')').rsplit('(').next()?))
}
