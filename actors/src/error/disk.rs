//! Why a folder cannot be a disk tier.

use std::io;

/// Why a folder cannot be a disk tier. What it held is untouched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DiskError {
    /// Another engine has the folder open.
    #[error("another engine is using it; give each rank a folder of its own")]
    InUse,
    /// The file system has too little room.
    #[error(
        "it needs {needed} more bytes, and the disk has room for {free}; free some, or make the tier smaller"
    )]
    #[non_exhaustive]
    Full {
        /// What the files must grow by.
        needed: u64,
        /// What the file system reports as free.
        free: u64,
    },
    /// The folder holds the blocks of another model, shard, block size or layout.
    #[error(
        "its `{field}` is `{found}`, and this engine's is `{expected}`; use another folder, or delete this one"
    )]
    #[non_exhaustive]
    Foreign {
        /// The first field that differs.
        field: String,
        /// The folder's value.
        found: String,
        /// The engine's value.
        expected: String,
    },
    /// A later release wrote the folder.
    #[error(
        "it has format version {0}, which this release cannot read; upgrade kvferry, or use another folder"
    )]
    Version(u64),
    /// The folder was made for a larger tier.
    #[error(
        "it was made for {bytes} bytes of blocks; give the tier at least that, or delete the folder"
    )]
    #[non_exhaustive]
    TooSmall {
        /// The size that it was last opened with.
        bytes: u64,
    },
    /// The named file, which identifies the blocks, is missing, damaged or from another tier.
    #[error("`{0}` is missing, damaged or from another tier; restore it, or delete the folder")]
    Damaged(String),
    /// The system refused.
    #[error("{0}; name a folder that this user can write to")]
    Io(#[from] io::Error),
}
