//! Reads a crate's modules, and what each defines, imports and names. Test code is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::parse::{ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ExprLit, Item, ItemMod, Lit, Meta, Token, UseTree, Visibility};

/// The segments of a path. Those of a module start below the crate's root.
pub type Segments = Vec<String>;

pub type Modules = BTreeMap<Segments, Module>;

#[derive(Default)]
pub struct Module {
    pub file: PathBuf,
    /// Its items, less modules, imports and what macros make.
    pub defines: BTreeSet<String>,
    pub imports: Vec<Import>,
    /// The paths outside `use` items, also those in the arguments and bodies of macros.
    pub paths: BTreeSet<Segments>,
    pub identifiers: BTreeSet<String>,
}

pub struct Import {
    /// `None` for a glob.
    pub name: Option<String>,
    pub path: Segments,
    pub is_re_export: bool,
}

/// The modules of the crate whose root is the file `root`. `read` gives a file's text, if there is such a file.
pub fn load(root: &Path, read: &dyn Fn(&Path) -> Option<String>) -> Result<Modules> {
    let mut loader = Loader { read, modules: Modules::new() };
    loader.file(&[], root, &folder_of(root))?;
    Ok(loader.modules)
}

/// A crate made of `files`, of which the first is the root.
#[cfg(test)]
pub fn of_files(files: &[(&str, &str)]) -> Modules {
    let read = |path: &Path| files.iter().find(|(name, _)| Path::new(name) == path).map(|(_, text)| text.to_string());
    load(Path::new(files[0].0), &read).unwrap()
}

struct Loader<'a> {
    read: &'a dyn Fn(&Path) -> Option<String>,
    modules: Modules,
}

impl Loader<'_> {
    /// The files of the module's children are in `folder`.
    fn file(&mut self, name: &[String], file: &Path, folder: &Path) -> Result<()> {
        let text = (self.read)(file).with_context(|| format!("cannot read {}", file.display()))?;
        let syntax = syn::parse_file(&text).with_context(|| format!("cannot parse {}", file.display()))?;
        self.items(name, &syntax.items, file, folder)
    }

    fn items(&mut self, name: &[String], items: &[Item], file: &Path, folder: &Path) -> Result<()> {
        // Under different `cfg`s, one name can have several bodies. They count as one module.
        let module = self.modules.entry(name.to_vec()).or_default();
        module.file = file.to_owned();
        let mut children = Vec::new();
        for item in items.iter().filter(|item| !is_for_tests(item)) {
            if let Item::Mod(child) = item {
                children.push(child);
            } else {
                module.defines.extend(defined_by(item));
                module.visit_item(item);
            }
        }
        children.into_iter().try_for_each(|child| self.child(name, child, file, folder))
    }

    fn child(&mut self, parent: &[String], child: &ItemMod, file: &Path, folder: &Path) -> Result<()> {
        let own = child.ident.to_string();
        let below = folder.join(&own);
        let name = [parent, &[own]].concat();
        if let Some((_, items)) = &child.content {
            return self.items(&name, items, file, &below);
        }
        if let Some(path) = child.attrs.iter().find_map(path_attribute) {
            let file = folder_of(file).join(path);
            return self.file(&name, &file, &folder_of(&file));
        }
        let beside = below.with_extension("rs");
        let file = if (self.read)(&beside).is_some() { beside } else { below.join("mod.rs") };
        self.file(&name, &file, &below)
    }
}

fn folder_of(file: &Path) -> PathBuf {
    file.parent().unwrap_or(file).to_owned()
}

fn path_attribute(attribute: &Attribute) -> Option<String> {
    match &attribute.meta.require_name_value().ok().filter(|pair| pair.path.is_ident("path"))?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(path), .. }) => Some(path.value()),
        _ => None,
    }
}

fn defined_by(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

/// Whether the attributes of an item keep it out of every build but a test's.
fn is_for_tests(item: &impl ToTokens) -> bool {
    let leading = |input: ParseStream| Ok((Attribute::parse_outer(input)?, input.parse::<TokenStream>()?).0);
    leading.parse2(item.to_token_stream()).unwrap_or_default().iter().any(|attribute| needs_test(&attribute.meta))
}

fn needs_test(meta: &Meta) -> bool {
    match meta {
        Meta::Path(path) => path.is_ident("test"),
        Meta::List(list) if list.path.is_ident("cfg") || list.path.is_ident("all") => list
            .parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)
            .is_ok_and(|conditions| conditions.iter().any(needs_test)),
        _ => false,
    }
}

impl Module {
    fn import(&mut self, mut path: Segments, tree: &UseTree, is_re_export: bool) {
        let (last, name) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(path, &step.tree, is_re_export);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(path.clone(), tree, is_re_export));
            }
            UseTree::Glob(_) => return self.imports.push(Import { name: None, path, is_re_export }),
            UseTree::Name(leaf) if leaf.ident == "self" => (&leaf.ident, path.last().cloned()),
            UseTree::Name(leaf) => (&leaf.ident, Some(leaf.ident.to_string())),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        path.push(last.to_string());
        self.imports.push(Import { name, path, is_re_export });
    }

    /// Macros have no syntax tree, so a path in one is any run of names with `::` between them.
    fn scan(&mut self, tokens: TokenStream) {
        let (mut path, mut colons) = (Segments::new(), 0);
        for token in tokens {
            if matches!(&token, TokenTree::Punct(mark) if mark.as_char() == ':') {
                colons += 1;
                continue;
            }
            if (std::mem::take(&mut colons) != 2 || !matches!(token, TokenTree::Ident(_))) && !path.is_empty() {
                self.paths.insert(std::mem::take(&mut path));
            }
            match token {
                TokenTree::Ident(name) => {
                    self.identifiers.insert(name.to_string());
                    path.push(name.to_string());
                }
                TokenTree::Group(group) => self.scan(group.stream()),
                _ => {}
            }
        }
        self.paths.extend((!path.is_empty()).then_some(path));
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        if !is_for_tests(item) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item(&mut self, item: &syn::ImplItem) {
        if !is_for_tests(item) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.import(Segments::new(), &item.tree, !matches!(item.vis, Visibility::Inherited));
        }
        visit::visit_item_use(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.paths.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.scan(call.tokens.clone());
        visit::visit_macro(self, call);
    }

    fn visit_ident(&mut self, name: &syn::Ident) {
        self.identifiers.insert(name.to_string());
    }

    /// `pub(in crate::a)` uses nothing of `a`.
    fn visit_visibility(&mut self, _: &Visibility) {}
}
