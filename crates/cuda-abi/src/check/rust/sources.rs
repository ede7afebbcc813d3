//! Loads files, following `mod` and `include!` from the root of each crate.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use proc_macro2::Span;
use syn::Item;
use syn::ext::IdentExt;
use syn::visit_mut::VisitMut;

use super::{Cfg, parse, string_attribute};

pub(in crate::check) type FileId = usize;

pub(in crate::check) struct Source {
    pub path: PathBuf,
    pub text: String,
    pub syntax: Result<syn::File>,
    /// Whether the user gave it, or a file that includes it. The rest is read for its names alone.
    pub requested: bool,
}

pub(in crate::check) struct Sources {
    pub files: Vec<Source>,
    /// The files that no other includes, each with its crate's name if it is a library's root.
    pub(super) roots: Vec<(FileId, Option<String>)>,
    /// The file that the `mod` or `include!` at a file's byte offset brings in.
    children: HashMap<(FileId, usize), FileId>,
    /// The paths that the user gave, by canonical path.
    requested: HashMap<PathBuf, PathBuf>,
    loaded: HashSet<PathBuf>,
    /// The files and folders of modules that a `cfg` turns off.
    turned_off: Vec<PathBuf>,
    pub cfg: Cfg,
}

impl Sources {
    pub fn load(paths: &[PathBuf], cfg: Cfg) -> Result<Self> {
        let (mut requested, mut order) = (HashMap::new(), Vec::new());
        for path in paths {
            for file in crate::rust_files(path)? {
                let canonical = file
                    .canonicalize()
                    .with_context(|| file.display().to_string())?;
                order.push(canonical.clone());
                requested.insert(canonical, file);
            }
        }
        // Parents first, so that only what nothing includes becomes a root.
        order.sort_by_key(|file| (file.components().count(), !owns_its_folder(file)));
        let mut sources = Self {
            files: Vec::new(),
            roots: Vec::new(),
            children: HashMap::new(),
            requested,
            loaded: HashSet::new(),
            turned_off: Vec::new(),
            cfg,
        };
        for file in order {
            if let Some((root, name)) = enclosing_crate(&file) {
                sources.add_root(&root, name);
            }
            // A file that the user named is checked even where its crate leaves it out.
            let named = paths.contains(&sources.requested[&file]);
            if named || !sources.turned_off.iter().any(|off| file.starts_with(off)) {
                sources.add_root(&file, None);
            }
        }
        Ok(sources)
    }

    /// The file that the `mod` or `include!` with a token at `span` brings in.
    pub(super) fn child(&self, file: FileId, span: Span) -> Option<FileId> {
        self.children.get(&(file, span.byte_range().start)).copied()
    }

    fn add_root(&mut self, path: &Path, name: Option<String>) {
        if let Some(file) = self.add(path, true, false) {
            self.roots.push((file, name));
        }
    }

    /// Loads a file once. Its modules are `beside` it, or else in a folder of its name.
    fn add(&mut self, path: &Path, beside: bool, in_requested: bool) -> Option<FileId> {
        let canonical = path.canonicalize().ok().filter(|path| path.is_file())?;
        if !self.loaded.insert(canonical.clone()) {
            return None;
        }
        let (text, mut syntax) = match crate::read_text(&canonical) {
            Ok(text) => {
                let syntax = parse::parse(&text);
                (text, syntax)
            }
            Err(error) => (String::new(), Err(error)),
        };
        let (id, given) = (self.files.len(), self.requested.get(&canonical));
        self.files.push(Source {
            path: given.unwrap_or(&canonical).clone(),
            text,
            syntax: Err(anyhow::anyhow!("it is being read")),
            requested: given.is_some() || in_requested,
        });
        if let Ok(file) = &mut syntax {
            let folder = canonical.parent()?;
            let modules = if beside {
                folder.to_owned()
            } else {
                canonical.with_extension("")
            };
            self.add_children(id, &file.items, folder, &modules);
            self.cfg.visit_file_mut(file);
        }
        self.files[id].syntax = syntax;
        Some(id)
    }

    /// Explicit paths start from `folder`, and modules without one from `modules`.
    fn add_children(&mut self, parent: FileId, items: &[Item], folder: &Path, modules: &Path) {
        for item in items {
            let (span, attributes, path) = match item {
                Item::Mod(module) => (
                    module.ident.span(),
                    &module.attrs,
                    modules.join(module.ident.unraw().to_string()),
                ),
                Item::Macro(call) if call.mac.path.is_ident("include") => {
                    match call.mac.parse_body::<syn::LitStr>() {
                        Ok(name) => (
                            call.mac.bang_token.span,
                            &call.attrs,
                            folder.join(name.value()),
                        ),
                        Err(_) => continue,
                    }
                }
                _ => continue,
            };
            let mut attributes = attributes.clone();
            let enabled = self.cfg.keep(&mut attributes);
            let explicit = string_attribute(&attributes, "path")
                .and_then(Result::ok)
                .map(|name| folder.join(name));
            let file = match (item, &explicit) {
                (_, Some(file)) => file.clone(),
                (Item::Macro(_), _) => path.clone(),
                _ if path.join("mod.rs").is_file() => path.join("mod.rs"),
                _ => path.with_extension("rs"),
            };
            if !enabled {
                self.turned_off
                    .extend([file, path].iter().flat_map(|path| path.canonicalize()));
            } else if let Item::Mod(syn::ItemMod {
                content: Some((_, inline)),
                ..
            }) = item
            {
                let inner = explicit.unwrap_or(path);
                self.add_children(parent, inline, &inner, &inner);
            } else if let Some(child) = self.add(
                &file,
                explicit.is_some() || file == path || owns_its_folder(&file),
                self.files[parent].requested,
            ) {
                self.children
                    .insert((parent, span.byte_range().start), child);
            }
        }
    }
}

fn owns_its_folder(file: &Path) -> bool {
    ["lib.rs", "main.rs", "mod.rs"]
        .iter()
        .any(|name| file.ends_with(name))
}

/// The root file of the crate whose `src` holds `file`, and the name that other crates know it by.
fn enclosing_crate(file: &Path) -> Option<(PathBuf, Option<String>)> {
    let src = file
        .ancestors()
        .find(|folder| folder.ends_with("src") && folder.with_file_name("Cargo.toml").is_file())?;
    if !src.join("lib.rs").is_file() {
        return Some((src.join("main.rs"), None));
    }
    let manifest = crate::read_text(&src.with_file_name("Cargo.toml")).ok();
    let manifest: toml::Table = manifest
        .and_then(|text| text.parse().ok())
        .unwrap_or_default();
    let name = ["lib", "package"]
        .iter()
        .find_map(|table| manifest.get(*table)?.get("name")?.as_str());
    Some((src.join("lib.rs"), name.map(|name| name.replace('-', "_"))))
}
