//! The C library. `include/wireup.h` is generated from this source, and `docs/c.md` is its manual.
//!
//! Every function takes C's pointers on the terms at the top of the header: each is null, or is valid for what its type
//! and its length say. That is the reason for every `unsafe` block here, and is not repeated on each function.

#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

mod agent;
mod collective;
mod endpoint;
mod group;
mod options;
mod pointers;
mod recovery;
mod request;
mod status;
mod transfer;

#[test]
fn the_header_is_current() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let header = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs")).generate().unwrap();
    let (mut text, path) = (Vec::new(), folder.join("include/wireup.h"));
    header.write(&mut text);
    if std::env::var_os("BLESS").is_some() {
        std::fs::write(&path, &text).unwrap();
    }
    assert!(std::fs::read(path).unwrap() == text, "run `BLESS=1 cargo test -p wireup-c`");
}
