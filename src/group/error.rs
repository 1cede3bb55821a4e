//! Why a group could not form or go on.

use serde::{Deserialize, Serialize};

/// Why a [`Group`](crate::Group) could not form, or a call on it failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum GroupError {
    /// An environment variable is missing or wrong. The text says which, and what to set.
    #[error("cannot join the group: {0}")]
    Environment(String),
    /// Rank 0 cannot listen, or this rank cannot reach it. The text says why.
    #[error("cannot meet the group: {0}")]
    Rendezvous(String),
    /// Rank 0 rejected this rank, or failed to prove the shared secret.
    #[error("the group was refused: {0}")]
    Refused(String),
    /// This rank did not arrive in time.
    #[error("rank {0} did not arrive in time; see its output, or raise KVFERRY_GROUP_TIMEOUT")]
    Late(u32),
    /// This rank exited, or the connection to it ended.
    #[error("rank {0} has left the group; see its output for the cause")]
    Lost(u32),
    /// The ranks made different calls.
    #[error("the ranks are out of step; every rank must make the same calls in the same order")]
    OutOfStep,
    /// A value cannot be sent. The text says why.
    #[error("cannot gather the value: {0}")]
    Value(String),
}
