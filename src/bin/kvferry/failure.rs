//! How a command fails, and how it writes without panicking on a closed pipe.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use kvferry::GroupError;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Failure {
    /// Bad usage or input.
    Input(String),
    /// A failed transfer or check.
    Transfer(String),
    /// Another process has printed the error. This is the exit status.
    Reported(u8),
}

impl Failure {
    pub(crate) fn status(&self) -> u8 {
        match self {
            Self::Input(_) => 2,
            Self::Transfer(_) => 1,
            Self::Reported(status) => *status,
        }
    }

    pub(crate) fn report(self) -> ExitCode {
        if let Self::Input(message) | Self::Transfer(message) = &self {
            say(format_args!("error: {message}"));
        }
        self.status().into()
    }
}

impl From<kvferry::Error> for Failure {
    fn from(error: kvferry::Error) -> Self {
        use kvferry::Error::{Cuda, Memory, Shutdown, SlotBusy, System, Ucx, UcxMissing};
        match error {
            Cuda(_)
            | Memory { .. }
            | Shutdown
            | SlotBusy { .. }
            | System(_)
            | Ucx(_)
            | UcxMissing(_) => Self::Transfer(error.to_string()),
            _ => Self::Input(error.to_string()),
        }
    }
}

impl From<GroupError> for Failure {
    fn from(error: GroupError) -> Self {
        match error {
            GroupError::Environment(_) | GroupError::Refused(_) => Self::Input(error.to_string()),
            _ => Self::Transfer(error.to_string()),
        }
    }
}

/// A line on stderr, in one write, so that ranks' lines do not mix.
pub(crate) fn say(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// A command's result on stdout. A closed pipe is not an error.
pub(crate) fn print(text: impl Display) -> Result<(), Failure> {
    match writeln!(io::stdout().lock(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::Transfer(format!("cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}
