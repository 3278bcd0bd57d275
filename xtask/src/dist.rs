//! `cargo xtask dist`: what people install without Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{self, root};
use crate::{debian, outside, python};

/// Zig links against an older glibc than this machine's.
const TOOLS: [&str; 3] = ["cargo-zigbuild~=0.20", "maturin>=1.9.4,<2", "ziglang~=0.14.1"];
const GLIBC: (u32, u32) = (2, 28);
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Both load their libraries at run time, and only when they are asked for.
const FEATURES: &str = "verbs,ucx-system";

#[derive(clap::Args)]
pub struct Args {
    /// Then install the package in a minimal Debian root, and run `wireup check` there. It needs root.
    #[arg(long)]
    check: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let (out, work) = (shell::target_dir().join("dist"), shell::target_dir().join("dist-work"));
    // From inside the checkout Zig would name its headers by relative paths, which build scripts cannot follow.
    let tools = python::venv(Path::new("python3"), &shell::cache_dir().join("dist-tools"), &[])?;
    shell::run(python::pip(&tools, "install --only-binary :all:").args(TOOLS))?;
    let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    // The bindings of libibverbs ask the linker for it, though nothing is taken from it.
    fs::create_dir_all(&work)?;
    shell::run(
        shell::command("cc").args("-shared -nostdlib -x c /dev/null -o".split(' ')).arg(work.join("libibverbs.so")),
    )?;
    let tool = |name: &str| {
        let mut command = shell::command(tools.with_file_name(name));
        command.env("CARGO_ZIGBUILD_PYTHON_PATH", &tools).env("CARGO_PROFILE_RELEASE_STRIP", "symbols");
        // The bindings of libibverbs compile it for its headers alone, which Zig cannot do. None of that is linked in.
        let suffix = target.replace('-', "_");
        command.env(format!("CC_{suffix}"), "cc").env(format!("CXX_{suffix}"), "c++");
        command.env(format!("CMAKE_TOOLCHAIN_FILE_{suffix}"), "/dev/null");
        command.env("BINDGEN_EXTRA_CLANG_ARGS", "-idirafter /usr/include");
        command.env("RUSTC_WRAPPER", shell::script("rustc-with-stubs")).env("STUBS", &work);
        command
    };
    let mut build = tool("cargo-zigbuild");
    build.args("zigbuild --locked --release -p wireup-cli -p wireup-c -p wireup-nccl --features".split(' '));
    shell::run(build.args([FEATURES, "--target", &format!("{target}.{}.{}", GLIBC.0, GLIBC.1)]))?;

    let name = format!("wireup-{VERSION}-{}", std::env::consts::ARCH);
    let (tree, package) = (work.join(&name), work.join("package"));
    [&out, &tree, &package].into_iter().try_for_each(|folder| empty(folder))?;
    stage(&shell::target_dir().join(&target).join("release"), &tree)?;
    let mut tar = shell::command("tar");
    tar.args(["--owner=0", "--group=0", "--sort=name", "-czf"]).arg(out.join(format!("{name}.tar.gz")));
    shell::run(tar.arg("-C").arg(&work).arg(&name))?;
    let deb = make_deb(&tree, &package, &out)?;

    let mut wheel = tool("maturin");
    wheel.args([
        "build",
        "--locked",
        "--release",
        "--zig",
        "--features",
        FEATURES,
        "--target",
        &target,
        "--compatibility",
    ]);
    wheel.arg(format!("manylinux_{}_{}", GLIBC.0, GLIBC.1)).arg("--out").arg(&out);
    shell::run(wheel.current_dir(root().join("bindings/python")))?;
    shell::files_in(&out)?.iter().for_each(|file| println!("{}", file.display()));
    if args.check { check(&deb) } else { Ok(()) }
}

fn empty(folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    Ok(fs::create_dir_all(folder)?)
}

fn install(mode: &str, files: &[PathBuf], folder: PathBuf) -> Result<()> {
    shell::output(shell::command("install").args(["-D", "-m", mode, "-t"]).arg(folder).args(files)).map(drop)
}

/// Lays out a prefix, such as `/usr`, from what has been `built`.
fn stage(built: &Path, prefix: &Path) -> Result<()> {
    let (wireup, share) = (built.join("wireup"), prefix.join("share"));
    install("755", std::slice::from_ref(&wireup), prefix.join("bin"))?;
    shell::run(shell::command("bindings/c/install").arg(prefix).arg(built))?;
    for file in ["bin/wireup", "lib/libwireup.so", "lib/libnccl-net-wireup.so"] {
        check_needs(&prefix.join(file))?;
    }
    let manual = share.join("man/man1");
    fs::create_dir_all(&manual)?;
    shell::run(shell::command(&wireup).arg("manual").arg(&manual))?;
    shell::output(shell::command("gzip").arg("-9n").args(shell::files_in(&manual)?))?;
    for (kind, path) in [
        ("bash", "bash-completion/completions/wireup"),
        ("fish", "fish/vendor_completions.d/wireup.fish"),
        ("zsh", "zsh/vendor-completions/_wireup"),
    ] {
        let path = share.join(path);
        fs::create_dir_all(path.parent().context("it is in a folder")?)?;
        fs::write(path, shell::output(shell::command(&wireup).args(["completions", kind]))?)?;
    }
    let doc = share.join("doc/wireup");
    install("644", &["README.md", "LICENSE-APACHE", "LICENSE-MIT"].map(PathBuf::from), doc.clone())?;
    shell::output(shell::command("cp").args(["-r", "docs", "deploy"]).arg(doc)).map(drop)
}

/// Fails unless `file` needs nothing but an old enough glibc.
fn check_needs(file: &Path) -> Result<()> {
    let headers = shell::output(shell::command("objdump").arg("-p").arg(file))?;
    let version = |word: &str| {
        let mut parts = word.strip_prefix("GLIBC_")?.split('.').map(str::parse::<u32>);
        Some((parts.next()?.ok()?, parts.next()?.ok()?))
    };
    let newest = headers.split_whitespace().filter_map(version).max().context("it names no version of glibc")?;
    ensure!(newest <= GLIBC, "{} needs glibc {}.{}", file.display(), newest.0, newest.1);
    for library in headers.lines().filter_map(|line| line.trim().strip_prefix("NEEDED")).map(str::trim) {
        let is_glibc = ["libc.", "libm.", "libdl.", "libpthread.", "librt.", "libutil.", "ld-linux"];
        ensure!(is_glibc.iter().any(|start| library.starts_with(start)), "{} needs {library}", file.display());
    }
    Ok(())
}

fn make_deb(tree: &Path, package: &Path, out: &Path) -> Result<PathBuf> {
    let architecture = shell::output(shell::command("dpkg").arg("--print-architecture"))?.trim().to_owned();
    shell::output(shell::command("cp").arg("-a").arg(tree).arg(package.join("usr")))?;
    let (control, (major, minor)) = (package.join("DEBIAN"), GLIBC);
    fs::create_dir(&control)?;
    let fields = format!(
        "Package: wireup\nVersion: {VERSION}\nArchitecture: {architecture}\nSection: net\nPriority: optional\n\
         Maintainer: The wireup project\nDepends: libc6 (>= {major}.{minor})\n\
         Suggests: ibverbs-providers, libpmix2, libucx0\n\
         Description: proves the links of a distributed job, and says what is in the way\n \
         The wireup command, the C library and the NCCL network plugin.\n"
    );
    fs::write(control.join("control"), fields)?;
    fs::write(control.join("triggers"), "activate-noawait ldconfig\n")?;
    let deb = out.join(format!("wireup_{VERSION}_{architecture}.deb"));
    // The dpkg of older systems knows no zstd.
    shell::run(shell::command("dpkg-deb").args(["--root-owner-group", "-Zxz", "--build"]).arg(package).arg(&deb))?;
    Ok(deb)
}

/// The root is of this machine's release, from this machine's sources, with the essential packages alone.
fn check(deb: &Path) -> Result<()> {
    shell::require_namespaces()?;
    debian::install(&[&["debootstrap"], debian::HOSTS])?;
    let format = ["indextargets", "--format", "$(RELEASE) $(REPO_URI)", "Identifier: Packages", "Origin: Debian"];
    let sources = shell::output(shell::command("apt-get").args(format))?;
    let mut sources = sources.lines().filter_map(|line| line.split_once(' '));
    let (release, mirror) =
        sources.find(|(release, _)| !release.contains('-')).context("apt has no source of Debian")?;
    let folder = outside::scratch("debian-root")?;
    shell::output(shell::command("debootstrap").args(["--variant=minbase", release]).arg(&folder).arg(mirror))?;
    fs::copy(deb, folder.join("wireup.deb"))?;
    let inside = |script: &str| -> Command {
        let mut command = shell::isolated_within(120, "chroot");
        command.arg(&folder).args(["env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "sh", "-ec"]);
        command.arg(format!("mount -t proc proc /proc; mount -t sysfs sysfs /sys; {script}"));
        command
    };
    shell::run(&mut inside(
        "dpkg --install /wireup.deb; ldconfig -p | grep libwireup; wireup check -n 4; wireup devices",
    ))?;
    let refusal = shell::output(&mut inside("WIREUP_TRANSPORT=verbs wireup check -n 2 2>&1 || true"))?;
    ensure!(refusal.contains("libibverbs"), "without libibverbs, verbs should be refused by that name:\n{refusal}");
    Ok(fs::remove_dir_all(folder)?)
}
