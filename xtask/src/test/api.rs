//! Compares the public API of each library with its snapshot in `xtask/api`, so that no change to it is an accident.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};

use super::metadata;
use crate::report::all;
use crate::shell;

/// Auto traits that nobody relies on. `Send` and `Sync` stay in the snapshot.
const NOISE: &[&str] = &["::Freeze for ", "::Unpin for ", "::UnsafeUnpin for ", "UnwindSafe for "];

pub fn check(bless: bool) -> Result<()> {
    let mut doc = shell::cargo("doc --workspace --all-features --no-deps --lib");
    doc.env("RUSTDOC", shell::script("rustdoc-json"));
    shell::run(doc.env("RUSTDOCFLAGS", "-Z unstable-options --output-format json --cap-lints allow"))?;
    let libraries = metadata::published()?.into_iter().filter(|package| package.is_library);
    all(libraries.map(|library| compare(&library.name, bless)))
}

fn compare(name: &str, bless: bool) -> Result<()> {
    let json = shell::target_dir().join(format!("doc/{}.json", name.replace('-', "_")));
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build();
    let api = api.context("cannot read this toolchain's rustdoc JSON: xtask needs a public-api that matches it")?;
    let items = api.items().map(|item| format!("{item}\n"));
    let now: String = items.filter(|line| !NOISE.iter().any(|noise| line.contains(noise))).collect();

    let folder = shell::root().join("xtask/api");
    let path = folder.join(format!("{name}.txt"));
    let changes = changes(&fs::read_to_string(&path).unwrap_or_default(), &now);
    changes.iter().for_each(|line| println!("{line}"));
    if bless {
        fs::create_dir_all(folder)?;
        return Ok(fs::write(path, now)?);
    }
    ensure!(changes.is_empty(), "the API of {name} changed; if that is meant: cargo xtask test --only api --bless");
    Ok(())
}

fn changes(before: &str, now: &str) -> Vec<String> {
    let (before, now): (BTreeSet<_>, BTreeSet<_>) = (before.lines().collect(), now.lines().collect());
    let removed = before.difference(&now).map(|line| format!("- {line}"));
    removed.chain(now.difference(&before).map(|line| format!("+ {line}"))).collect()
}

#[test]
fn a_changed_signature_shows_as_removed_and_added() {
    assert_eq!(changes("fn a()\nfn b()\n", "fn b(u8)\nfn a()\n"), ["- fn b()", "+ fn b(u8)"]);
}
