//! The `sandboxd` daemon.

fn main() -> std::process::ExitCode {
    pinfold::daemon::main(std::env::args_os()).into()
}
