//! The files that rank 0 writes.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use wireup_group::internal::printable;

use super::digest::Digest;
use super::page;
use super::summary::Summary;
use crate::args::Check;
use crate::output;

fn asked(args: &Check) -> [(&'static str, Option<&PathBuf>); 3] {
    [("--bad-hosts", args.bad_hosts.as_ref()), ("--summary", args.summary.as_ref()), ("--report", args.report.as_ref())]
}

fn problem(flag: &str, path: &Path, error: &std::io::Error) -> String {
    format!("{flag}: cannot write {}: {error}", printable(&path.to_string_lossy()))
}

/// Such as `/dev/stdout`, which may lead to a file with the verdict in it already.
fn is_stream(path: &Path) -> bool {
    path.starts_with("/dev") && !path.starts_with("/dev/shm")
}

/// Empties each, so that a bad path is told of at once, and an earlier check's result cannot pass for this one's.
pub fn prepare(args: &Check) {
    for (flag, path) in asked(args) {
        // Opening a pipe twice would end its reader.
        if let Some(path) = path.filter(|path| !path.exists() || path.is_file() && !is_stream(path)) {
            _ = File::create(path).inspect_err(|why| output::error(problem(flag, path, why)));
        }
    }
}

pub fn are_asked(args: &Check) -> bool {
    asked(args).iter().any(|(_, path)| path.is_some())
}

/// False, after saying why, if one was lost.
pub fn write(args: &Check, digest: &Digest<'_>, summary: Option<&Summary<'_>>) -> bool {
    let texts: [&dyn Fn() -> String; 3] = [
        &|| digest.bad_hosts.iter().map(|host| format!("{host}\n")).collect(),
        &|| serde_json::to_string_pretty(digest).expect("every key is a string") + "\n",
        &|| page::render(digest, summary),
    ];
    let mut are_written = true;
    for ((flag, path), text) in asked(args).into_iter().zip(texts) {
        let Some(path) = path else { continue };
        let is_stream = is_stream(path);
        let file = File::options().write(true).create(true).append(is_stream).truncate(!is_stream).open(path);
        if let Err(why) = file.and_then(|mut file| file.write_all(text().as_bytes())) {
            output::error(problem(flag, path, &why));
            are_written = false;
        }
    }
    are_written
}
