//! Why a model could not be described.

use std::path::PathBuf;

/// Why a model could not be described.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ModelError {
    /// The name is neither a preset nor a path.
    #[error("unknown model `{name}`: give the path of a config.json or its folder, or one of {}",
        presets.join(", "))]
    #[non_exhaustive]
    Unknown {
        /// The name given.
        name: String,
        /// The names that are known.
        presets: Vec<&'static str>,
    },
    /// The config could not be read, or is not a JSON object.
    #[error("cannot read the model config {}: {reason}", path.display())]
    #[non_exhaustive]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The config lacks a field that the cache's shape depends on.
    #[error("the model config lacks `{field}`: add it, or describe the cache with `Model::new`")]
    #[non_exhaustive]
    MissingField {
        /// The field's name.
        field: String,
    },
    /// A field makes the cache's shape uncertain, and kvferry does not guess.
    #[error("cannot derive the cache from `{field}`: {reason}; describe it with `Model::new`")]
    #[non_exhaustive]
    Unsupported {
        /// The field's name.
        field: String,
        /// Why it stopped the derivation.
        reason: String,
    },
    /// A value is out of range or of the wrong type.
    #[error("the model's `{field}` must be {expected}")]
    #[non_exhaustive]
    Invalid {
        /// The field's name.
        field: String,
        /// What would be accepted.
        expected: String,
    },
}
