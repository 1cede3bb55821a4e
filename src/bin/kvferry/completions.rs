//! `kvferry completions`: a script for a shell.

use clap::Command;
use clap_complete::Shell;

use crate::Failure;
use crate::failure::print;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kvferry completions bash >> ~/.bash_completion
  kvferry completions zsh > ~/.zfunc/_kvferry
  kvferry completions fish > ~/.config/fish/completions/kvferry.fish")]
pub(crate) struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub(crate) fn run(args: &Args, program: &Command) -> Result<(), Failure> {
    // The generators would offer hidden commands too, and panic on a closed pipe.
    let shown = program.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut shown = Command::new("kvferry").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut shown, "kvferry", &mut script);
    print(String::from_utf8_lossy(&script).trim_end())
}
