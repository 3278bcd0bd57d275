//! Finds UCX for the `system` feature. `ucx1-sys` links its own.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "system")]
    if let Err(error) = pkg_config::Config::new().atleast_version("1.12").probe("ucx") {
        println!(
            "cargo::error=UCX 1.12 or later was not found: install libucx-dev or ucx-devel, or set PKG_CONFIG_PATH"
        );
        eprintln!("{error}");
    }
}
