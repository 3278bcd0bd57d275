//! Keeps ranks out of the logic of wireup-core, which holds them only as plain types.

use super::source::Modules;

const TYPES: [&str; 2] = ["Rank", "RankSet"];

/// The places where `core` names a rank, outside its module `types` and the re-exports in its root file.
pub fn named_in(core: &Modules) -> Vec<String> {
    let root_file = &core[&Vec::new()].file;
    let logic = core.iter().filter(|(name, module)| module.file != *root_file && name[0] != "types");
    let named = logic.flat_map(|(_, module)| {
        TYPES.into_iter().filter(|name| module.identifiers.contains(*name)).map(|name| (module.file.display(), name))
    });
    named.map(|(file, name)| format!("{file} names {name}, but the logic of wireup-core knows no rank")).collect()
}

#[test]
fn only_types_the_root_file_and_tests_may_name_a_rank() {
    let named = |hub: &str| {
        let root = "mod hub; mod types; pub use types::Rank; pub mod internal { pub use crate::Rank; }";
        named_in(&super::source::of_files(&[("lib.rs", root), ("types/mod.rs", "pub struct Rank;"), ("hub.rs", hub)]))
    };
    assert_eq!(named("use crate::Rank as Number;"), ["hub.rs names Rank, but the logic of wireup-core knows no rank"]);
    assert_eq!(named("mod inner { fn f() { format!(\"{}\", crate::RankSet::new()); } }").len(), 1);
    assert_eq!(named("/// No [`Rank`].\nstruct Ranking; #[cfg(test)] mod tests { use crate::Rank; }"), [""; 0]);
}
