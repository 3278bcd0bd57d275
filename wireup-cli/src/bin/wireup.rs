//! The `wireup` command.

fn main() -> std::process::ExitCode {
    wireup_cli::run(std::env::args_os()).into()
}
