//! Places outside the checkout, from which to use wireup as a newcomer would.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::shell::{self, root};

/// An empty folder outside the checkout. It is the same one on every run, so that builds do not pile up.
pub fn scratch(name: &str) -> Result<PathBuf> {
    let mut checkout = DefaultHasher::new();
    root().hash(&mut checkout);
    let folder = shell::cache_dir().join(format!("outside/{:016x}/{name}", checkout.finish()));
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// Makes a repository of the files as they are now, committed or not, and returns its URL.
pub fn commit_working_tree(repository: &Path) -> Result<String> {
    shell::output(shell::command("git").args(["init", "--quiet", "--bare"]).arg(repository))?;
    for words in ["add --all", "commit --quiet --no-verify --no-gpg-sign --message snapshot"] {
        let mut git = shell::command("git");
        git.env("GIT_DIR", repository).env("GIT_WORK_TREE", root()).env("GIT_INDEX_FILE", repository.join("index"));
        // The same files give the same commit, which cargo need not build again.
        for role in ["AUTHOR", "COMMITTER"] {
            git.env(format!("GIT_{role}_NAME"), "xtask").env(format!("GIT_{role}_EMAIL"), "xtask@localhost");
            git.env(format!("GIT_{role}_DATE"), "2000-01-01T00:00:00Z");
        }
        shell::output(git.args(words.split(' ')))?;
    }
    Ok(format!("file://{}", repository.display()))
}
