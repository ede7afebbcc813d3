//! Finds what a path means, through modules, imports, globs and the other crates that were given.

use std::iter;

use syn::ext::IdentExt;

use super::index::{DefId, DefKind, Program, ScopeId, Site};

/// The definitions that a path may mean: several under open `cfg`s. A path that leaves the sources
/// gives its last name instead, after any renaming import.
pub(super) type Meaning = Result<Vec<DefId>, String>;

/// How many imports one look-up may follow.
const MAX_IMPORTS: usize = 256;

struct Search<'p, 'a> {
    program: &'p Program<'a>,
    following: Vec<DefId>,
    followed: usize,
}

pub(super) fn segments(path: &syn::Path) -> Vec<String> {
    path.segments
        .iter()
        .map(|segment| segment.ident.unraw().to_string())
        .collect()
}

impl<'a> Program<'a> {
    pub(super) fn resolve(&self, site: &Site<'a>, path: &[String]) -> Meaning {
        match (path, site.this) {
            ([this], Some(path)) if this == "Self" => {
                self.search().path(site.scope, &segments(path))
            }
            _ => self.search().path(site.scope, path),
        }
    }

    /// One glob can bring the module of another into scope, so this repeats until nothing changes.
    pub(super) fn link_globs(&mut self) {
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for scope in 0..self.scopes.len() {
                let paths = self.scopes[scope].glob_paths.iter();
                for module in
                    Vec::from_iter(paths.filter_map(|path| self.search().module(scope, path)))
                {
                    if !self.scopes[scope].globs.contains(&module) {
                        self.scopes[scope].globs.push(module);
                        changed = true;
                    }
                }
            }
        }
    }

    fn search(&self) -> Search<'_, 'a> {
        Search {
            program: self,
            following: Vec::new(),
            followed: 0,
        }
    }

    /// `scope` and the modules round it, without the blocks.
    fn modules_from(&self, scope: ScopeId) -> impl Iterator<Item = ScopeId> {
        let all = iter::successors(Some(scope), |&scope| self.scopes[scope].parent);
        all.filter(|&scope| !self.scopes[scope].is_block)
    }
}

impl Search<'_, '_> {
    fn path(&mut self, scope: ScopeId, path: &[String]) -> Meaning {
        let Some((name, prefix)) = path.split_last() else {
            return Err(String::new());
        };
        let scopes = &self.program.scopes;
        let found = if prefix.is_empty() {
            let outer = |&scope: &ScopeId| scopes[scope].parent.filter(|_| scopes[scope].is_block);
            iter::successors(Some(scope), outer).find_map(|scope| self.member(scope, name))
        } else {
            self.module(scope, prefix)
                .and_then(|module| self.member(module, name))
        };
        found.unwrap_or_else(|| Err(name.clone()))
    }

    fn module(&mut self, scope: ScopeId, path: &[String]) -> Option<ScopeId> {
        let program = self.program;
        let root = program.modules_from(scope).last()?;
        let (name, prefix) = path.split_last()?;
        match name.as_str() {
            "crate" => Some(root),
            "self" => program.modules_from(scope).next(),
            "super" if prefix.is_empty() => program.modules_from(scope).nth(1),
            "super" => program.modules_from(self.module(scope, prefix)?).nth(1),
            _ => {
                // In the 2015 edition, an import starts at the crate's root.
                let meaning = match self.path(scope, path) {
                    Err(_) if prefix.is_empty() && scope != root => self.path(root, path),
                    meaning => meaning,
                };
                match meaning {
                    Ok(defs) => defs.iter().find_map(|&def| match program.defs[def].kind {
                        DefKind::Module(module) => Some(module),
                        _ => None,
                    }),
                    Err(name) => program.crates.get(name.as_str()).copied(),
                }
            }
        }
    }

    /// What `name` means in a scope, or failing that in those that it imports with a glob.
    fn member(&mut self, scope: ScopeId, name: &str) -> Option<Meaning> {
        let program = self.program;
        let (mut reached, mut next) = (vec![scope], 0);
        while let Some(scope) = reached.get(next).map(|&scope| &program.scopes[scope]) {
            let named = scope.names.get(name).into_iter().flatten();
            let meanings = Vec::from_iter(named.filter_map(|&def| self.follow(def)));
            if !meanings.is_empty() {
                let defs = Vec::from_iter(meanings.iter().flatten().flatten().copied());
                return if defs.is_empty() {
                    meanings.into_iter().next()
                } else {
                    Some(Ok(defs))
                };
            }
            let unseen = Vec::from_iter(scope.globs.iter().filter(|glob| !reached.contains(glob)));
            reached.extend(unseen);
            next += 1;
        }
        None
    }

    fn follow(&mut self, id: DefId) -> Option<Meaning> {
        let def = &self.program.defs[id];
        let DefKind::Import(path) = &def.kind else {
            return Some(Ok(vec![id]));
        };
        self.followed += 1;
        if self.following.contains(&id) || self.followed > MAX_IMPORTS {
            return None;
        }
        self.following.push(id);
        let meaning = self.path(def.site.scope, path);
        self.following.pop();
        Some(meaning)
    }
}
