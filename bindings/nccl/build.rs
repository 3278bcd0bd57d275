//! NCCL unloads a plugin of version 10 without telling it, and the progress thread would be left with no code.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
