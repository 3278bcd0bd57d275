//! Finds modules that import each other in a circle.
//!
//! Each module has a graph of its children, in which a child stands for itself and all its descendants. Only names
//! make edges: a method that is called on a value makes none.

use std::collections::{BTreeMap, VecDeque};

use super::resolve::definer;
use super::source::{Modules, Segments};

/// Stands for a module's own code in the graph of its children.
const PARENT: &str = "self";

/// Who uses whom, with one example of each use.
type Graph = BTreeMap<String, BTreeMap<String, String>>;

#[derive(Default)]
pub struct Circles {
    /// Circles of siblings, each with the uses that close it.
    pub among_siblings: Vec<String>,
    /// Modules whose own code uses children that use it in turn, with those children.
    pub through_parents: Vec<String>,
}

pub fn find(root_name: &str, modules: &Modules) -> Circles {
    let mut circles = Circles::default();
    for (parent, mut graph) in graphs(modules) {
        let parent = [&[root_name.to_owned()], &parent[..]].concat().join("::");
        let is_entangled = |child: &&String| {
            *child != PARENT && route(&graph, PARENT, child).is_some() && route(&graph, child, PARENT).is_some()
        };
        let entangled: Vec<&str> = graph.keys().filter(is_entangled).map(String::as_str).collect();
        if !entangled.is_empty() {
            circles.through_parents.push(format!("{parent} with {}", entangled.join(", ")));
        }
        graph.remove(PARENT);
        while let Some(circle) = graph.keys().filter_map(|child| route(&graph, child, child)).min_by_key(Vec::len) {
            let uses: String = circle.windows(2).map(|pair| format!("\n    {}", graph[&pair[0]][&pair[1]])).collect();
            circles.among_siblings.push(format!("in {parent}, modules form a circle: {}{uses}", circle.join(" -> ")));
            // The next circle to be shown is one that is left when this one has been broken.
            graph.entry(circle[0].clone()).or_default().remove(&circle[1]);
        }
    }
    circles
}

fn graphs(modules: &Modules) -> BTreeMap<Segments, Graph> {
    let mut graphs = BTreeMap::<Segments, Graph>::new();
    for (user, module) in modules {
        let imports = module.imports.iter().map(|import| (&import.path, import.is_re_export));
        for (path, is_re_export) in imports.chain(module.paths.iter().map(|path| (path, false))) {
            let Some(used) = definer(modules, user, path) else { continue };
            // A parent that only passes a child's item on does not depend on it.
            if used == *user || (is_re_export && used.starts_with(user)) {
                continue;
            }
            let depth = user.iter().zip(&used).take_while(|(a, b)| a == b).count();
            let node = |module: &Segments| module.get(depth).map_or(PARENT, String::as_str).to_owned();
            let edges = graphs.entry(user[..depth].to_vec()).or_default().entry(node(user)).or_default();
            edges.entry(node(&used)).or_insert_with(|| format!("{} uses {}", module.file.display(), path.join("::")));
        }
    }
    graphs
}

/// A shortest route of at least one edge, with both its ends.
fn route(graph: &Graph, from: &str, to: &str) -> Option<Vec<String>> {
    let (mut routes, mut seen) = (VecDeque::from([vec![from.to_owned()]]), vec![from]);
    while let Some(route) = routes.pop_front() {
        for next in graph.get(route.last()?).into_iter().flat_map(BTreeMap::keys) {
            let longer = [&route[..], std::slice::from_ref(next)].concat();
            if next == to {
                return Some(longer);
            } else if !seen.contains(&next.as_str()) {
                seen.push(next);
                routes.push_back(longer);
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::super::source::of_files;
    use super::*;

    /// The circles of a crate in which `a` uses `b`, and `b` holds `code`.
    fn with_b(code: &str) -> Circles {
        let root = "mod a; mod b; pub use a::{A as Renamed, a}; pub use a::deep::*; pub use std::fmt::Debug;";
        let a = "pub mod deep; use crate::b::B; pub use std::fmt::Display; pub struct A; pub fn a() {} make!(Made);";
        let b = format!("pub struct B; {code}");
        let files = [("lib.rs", root), ("a.rs", a), ("a/deep.rs", "pub struct Deep;"), ("b/mod.rs", &b)];
        find("x", &of_files(&files))
    }

    #[test]
    fn a_circle_is_found_however_it_is_written() {
        for code in [
            "use crate::a::A;",
            "use super::a::{self};",
            "use crate::{a::deep::{Deep as Other}};",
            "use crate::a::*;",
            "use crate::Renamed;",
            "use crate::Deep;",
            "use crate::a::Made;",
            "pub use crate::a::A;",
            "use super::*; fn f(_: Renamed) {}",
            "fn f() { crate::a() }",
            "fn f() { use crate::a::A; }",
            "fn f(_: Vec<self::super::a::A>) {}",
            "fn f() { assert!(matches!(x, y: crate::Renamed)) }",
            "macro_rules! m { () => { $crate::a::A } }",
            "mod inner { impl super::super::a::A {} }",
            "#[cfg(not(test))] use crate::a::A;",
            "#[cfg(any(test, unix))] use crate::a::A;",
        ] {
            assert_eq!(with_b(code).among_siblings.len(), 1, "{code}");
        }
    }

    #[test]
    fn what_uses_nothing_of_a_sibling_closes_no_circle() {
        for code in [
            "#[cfg(test)] mod tests;",
            "#[cfg(all(unix, test))] mod tests { use crate::a::A; }",
            "#[test] fn f() { crate::a() }",
            "impl B { #[cfg(test)] fn f(_: crate::a::A) {} }",
            "/// [`crate::a::A`]\nfn f(a: u8) -> u8 { a }",
            "use crate::Debug; use crate::a::Display;",
            "use other::a::A; use same::same;",
            "use super::*; use self::*; fn f(_: Unknown) {}",
        ] {
            assert_eq!(with_b(code).among_siblings, [""; 0], "{code}");
        }
    }

    #[test]
    fn a_long_circle_below_the_root_is_printed_with_its_uses() {
        let modules = of_files(&[
            ("lib.rs", "#[path = \"q/r.rs\"] mod p;"),
            ("q/r.rs", "mod a; mod b { use super::c::C; } mod c { use super::a::A; } mod d { use super::a::A; }"),
            ("q/a.rs", "use super::b::B;"),
        ]);
        let expected = "in x::p, modules form a circle: a -> b -> c -> a\n    q/a.rs uses super::b::B\n    \
                        q/r.rs uses super::c::C\n    q/r.rs uses super::a::A";
        assert_eq!(find("x", &modules).among_siblings, [expected]);
    }

    #[test]
    fn a_circle_through_the_parent_is_listed_apart() {
        let circles = |parent: &str| {
            let root = format!("struct P; mod a {{ use super::P; pub struct A; }} mod b {{ use super::P; }} {parent}");
            let circles = find("x", &of_files(&[("lib.rs", &root)]));
            assert!(circles.among_siblings.is_empty());
            circles.through_parents
        };
        assert_eq!(circles("fn f(_: a::A) {}"), ["x with a"]);
        assert_eq!(circles("pub use a::A; fn f(_: A) {}"), ["x with a"]);
        assert_eq!(circles("pub use a::A;"), [""; 0]);
    }
}
