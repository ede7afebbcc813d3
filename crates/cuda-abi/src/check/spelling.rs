//! Compares names across C's and Rust's conventions.

/// The lower-case words of a name in camel case, snake case or a mixture.
pub(super) fn words(name: &str) -> Vec<String> {
    let mut words = vec![String::new()];
    let mut previous = '_';
    for letter in name.chars() {
        if letter == '_' || letter.is_uppercase() && previous.is_lowercase() {
            words.push(String::new());
        }
        if let Some(word) = words.last_mut().filter(|_| letter != '_') {
            word.extend(letter.to_lowercase());
        }
        previous = letter;
    }
    words.retain(|word| !word.is_empty());
    words
}

/// A name with no case and no underscores.
pub(super) fn squashed(name: &str) -> String {
    name.replace('_', "").to_lowercase()
}

/// The squashed name of a type without C's suffixes, and then without CUDA's prefix, if it has one.
pub(super) fn stems(name: &str) -> (String, Option<String>) {
    let bare = ["_st", "_t", "_enum", "_union"]
        .iter()
        .find_map(|end| name.strip_suffix(end));
    let whole = squashed(bare.unwrap_or(name));
    let stem = whole
        .strip_prefix("cuda")
        .or(whole.strip_prefix("cu"))
        .map(str::to_owned);
    (whole, stem)
}

/// Whether a Rust parameter's name is the header's or a part of it, as `dst` is of `dstDevice`.
pub(super) fn abbreviates(name: &str, header: &str) -> bool {
    let (ours, theirs) = (words(name), words(header));
    !ours.is_empty()
        && (ours.concat() == theirs.concat() || ours.iter().all(|word| theirs.contains(word)))
}

/// Whether this is how CUDA spells a function or a runtime constant: `cuInit`, `cudaMalloc`.
pub(super) fn looks_like_cuda(name: &str) -> bool {
    let rest = name.strip_prefix("cuda").or(name.strip_prefix("cu"));
    rest.is_some_and(|rest| {
        rest.starts_with(char::is_uppercase)
            && rest.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    })
}

/// Whether a header's name belongs to the runtime API rather than the driver's.
pub(super) fn is_runtime(name: &str) -> bool {
    name.starts_with("cuda") && name != "cudaError_enum"
}
