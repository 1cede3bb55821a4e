//! Makes the Rust in the manual a part of the doctests.

#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/cluster.md")]
#[cfg_attr(feature = "directory", doc = include_str!("../docs/directory.md"))]
#[doc = include_str!("../docs/embedding.md")]
#[doc = include_str!("../docs/gpu.md")]
#[doc = include_str!("../docs/models.md")]
#[doc = include_str!("../docs/tiers.md")]
struct Manual;
