//! Counts what an engine's directory has done, and says once when its server is lost or back.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::Error;

#[derive(Debug, Default)]
pub(super) struct Health {
    pub(super) entries: AtomicU64,
    pub(super) failures: AtomicU64,
    is_failing: AtomicBool,
    /// The engine has begun to shut down, and serves no more peers.
    pub(super) is_leaving: AtomicBool,
}

impl Health {
    pub(super) fn note<T>(&self, result: &Result<T, Error>) {
        let was_failing = self.is_failing.swap(result.is_err(), Relaxed);
        self.failures.fetch_add(result.is_err().into(), Relaxed);
        match result {
            Err(error) if !was_failing => {
                tracing::warn!("{error}. Until then, peers' blocks are misses.")
            }
            Ok(_) if was_failing => tracing::info!("the directory answers again"),
            _ => {}
        }
    }
}
