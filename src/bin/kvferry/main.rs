//! The command line.

mod plan;
mod spec;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Shows who sends what to whom, and moves nothing
    Plan(plan::Args),
}

enum Failure {
    Input(String),
    Transfer(String),
}

impl From<kvferry::Error> for Failure {
    fn from(error: kvferry::Error) -> Self {
        Self::Input(error.to_string())
    }
}

fn main() -> ExitCode {
    let Command::Plan(args) = Command::parse();
    let (status, message) = match plan::run(args) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Input(message)) => (2, message),
        Err(Failure::Transfer(message)) => (1, message),
    };
    eprintln!("error: {message}");
    ExitCode::from(status)
}
