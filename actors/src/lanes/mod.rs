//! The ways in which a transfer's bytes travel.

pub(crate) mod checksum;
pub(crate) mod gpus;
pub(crate) mod packed;
pub(crate) mod remote_pool;
pub(crate) mod sender;
pub(crate) mod staged;
