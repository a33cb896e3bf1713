//! The `onceward` program.

use std::process::ExitCode;

fn main() -> ExitCode {
    let this_program = std::env::current_exe().map(|path| vec![path.into()]).unwrap_or_default();
    onceward_cli::main(std::env::args_os().collect(), this_program).into()
}
