//! The result of one check.

use std::fmt::{self, Display};

const LAST_RESORT: &str = "fix any other problem first, then look at UCX_LOG_LEVEL=info";

/// The result of one of [`diagnose`](crate::diagnose)'s checks.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The check's name, such as `ucx` or `shared_memory`. `docs/doctor.md` lists them.
    pub check: &'static str,
    /// How much the problem matters, if there is one.
    pub status: Health,
    /// What was found, for people to read.
    pub found: String,
    /// What is wrong. `None` exactly when the status is [`Health::Ok`].
    pub problem: Option<String>,
    /// What to do about the problem, if there is one.
    pub remedy: Option<String>,
}

/// How a check came out. A worse one compares greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Health {
    /// There is nothing to fix.
    Ok,
    /// Transfers work, but more slowly or at a smaller scale than they could.
    Warning,
    /// Transfers do not work, or something that the environment asks for does not.
    Failed,
}

impl Finding {
    pub(super) fn new(check: &'static str, found: impl Display) -> Self {
        Self { check, status: Health::Ok, found: found.to_string(), problem: None, remedy: None }
    }

    pub(super) fn warning(self, message: Option<impl Display>) -> Self {
        message.into_iter().fold(self, |finding, message| finding.with(Health::Warning, message))
    }

    pub(super) fn failed(self, message: impl Display) -> Self {
        self.with(Health::Failed, message)
    }

    /// An error that has a remedy gives it last, after a semicolon.
    fn with(self, status: Health, message: impl Display) -> Self {
        let message = message.to_string();
        let (problem, remedy) = message.rsplit_once("; ").unwrap_or((&message, LAST_RESORT));
        Self { status, problem: Some(problem.into()), remedy: Some(remedy.into()), ..self }
    }
}

impl Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Failed => "failed",
        })
    }
}
