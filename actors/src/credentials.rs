//! What an end proves itself with, and whom it admits.

use std::sync::{Arc, PoisonError, RwLock};

use kvferry_transports::tls::Identity;

use crate::Authentication;

/// The credentials for one connection.
pub struct Credentials {
    /// With TLS, it is checked inside that.
    pub authentication: Authentication,
    /// With this, no connection is made without TLS.
    pub tls: Option<Identity>,
}

/// An engine's credentials, which may be replaced while it runs. Open connections stay as they are.
pub struct CurrentCredentials(RwLock<Arc<Credentials>>);

impl CurrentCredentials {
    /// Begins with `first`.
    pub fn new(first: Credentials) -> Self {
        Self(RwLock::new(Arc::new(first)))
    }

    /// Those for a new connection.
    pub fn get(&self) -> Arc<Credentials> {
        Arc::clone(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Later connections use `next`.
    pub fn replace(&self, next: Credentials) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(next);
    }
}
