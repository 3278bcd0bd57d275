//! Finds the module that defines what a path names, through any imports and re-exports on the way.

use super::source::{Modules, Segments};

/// The module of this crate that defines what `path` names in the module `from`. A module defines itself.
pub fn definer(modules: &Modules, from: &[String], path: &[String]) -> Option<Segments> {
    match (Resolver { modules, asked: Vec::new() }).path(from, path)? {
        // A lone name may as well be a variable's.
        Target::Module(_) if path.len() == 1 => None,
        Target::Module(module) | Target::ItemOf(module) => Some(module),
        Target::Foreign => None,
    }
}

enum Target {
    Module(Segments),
    ItemOf(Segments),
    Foreign,
}

struct Resolver<'a> {
    modules: &'a Modules,
    /// The look-ups under way. Globs can lead back to where they started.
    asked: Vec<(Segments, String)>,
}

impl Resolver<'_> {
    /// `None` if the first segment is not in scope as far as modules tell: another crate, a variable or a parameter.
    fn path(&mut self, from: &[String], path: &[String]) -> Option<Target> {
        let mut module = from.to_vec();
        for (index, segment) in path.iter().enumerate() {
            match segment.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" => {}
                _ => match self.name(&module, segment, index + 1 == path.len()) {
                    Some(Target::Module(inner)) => module = inner,
                    // The code compiles, so a macro has defined it.
                    None if index > 0 => return Some(Target::ItemOf(module)),
                    target => return target,
                },
            }
        }
        Some(Target::Module(module))
    }

    fn name(&mut self, module: &[String], name: &str, is_last: bool) -> Option<Target> {
        let child = [module, &[name.to_owned()]].concat();
        let child = self.modules.contains_key(&child).then_some(Target::Module(child));
        let question = (module.to_vec(), name.to_owned());
        // A function may have the name of a module, as in `pub use status::status`.
        if (child.is_some() && !is_last) || self.asked.contains(&question) {
            return child;
        }
        self.asked.push(question);
        let target = self.declared(module, name).or(child).or_else(|| self.through_globs(module, name));
        self.asked.pop();
        target
    }

    fn declared(&mut self, module: &[String], name: &str) -> Option<Target> {
        let scope = &self.modules[module];
        if scope.defines.contains(name) {
            return Some(Target::ItemOf(module.to_vec()));
        }
        let import = scope.imports.iter().find(|import| import.name.as_deref() == Some(name))?;
        Some(self.path(module, &import.path).unwrap_or(Target::Foreign))
    }

    fn through_globs(&mut self, module: &[String], name: &str) -> Option<Target> {
        let mut globs = self.modules[module].imports.iter().filter(|import| import.name.is_none());
        globs.find_map(|glob| match self.path(module, &glob.path)? {
            Target::Module(source) => self.name(&source, name, true),
            _ => None,
        })
    }
}
