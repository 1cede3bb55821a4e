//! The thread that takes changed secret and TLS files into use.
//!
//! It compares their contents, since Kubernetes changes a file by moving a link above it.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use kvferry_actors::credentials::{Credentials, CurrentCredentials};

use super::sources::{Contents, Sources};
use crate::Error;

const INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Watcher {
    pub(crate) sources: Sources,
    /// What the files held when they were last taken or refused.
    handled: Result<Contents, String>,
    /// Refused files are tried at each look, since a certificate may be valid a moment later.
    is_stale: bool,
    pub(crate) current: Arc<CurrentCredentials>,
}

impl Watcher {
    pub(crate) fn new(sources: Sources) -> Result<Self, Error> {
        let contents = sources.read()?;
        let current = Arc::new(CurrentCredentials::new(checked(sources.parse(&contents)?)));
        Ok(Self { sources, handled: Ok(contents), is_stale: false, current })
    }

    /// `report` hears whether each change could be used. The thread ends when the result is dropped.
    pub(crate) fn start(
        mut self,
        report: impl Fn(bool) + Send + 'static,
    ) -> Result<mpsc::Sender<()>, Error> {
        let (running, stopped) = mpsc::channel();
        if !self.sources.has_files() {
            return Ok(running);
        }
        let watch = move || {
            let mut previous = self.handled.clone();
            while stopped.recv_timeout(INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                let now = self.sources.read().map_err(|error| error.to_string());
                // Files that differ from the last look may be only half written.
                if now == previous && (now != self.handled || self.is_stale) {
                    let is_news = now != self.handled;
                    self.take(now.clone());
                    if is_news || !self.is_stale {
                        report(!self.is_stale);
                    }
                }
                previous = now;
            }
        };
        thread::Builder::new().name("kvferry-files".into()).spawn(watch).map_err(Error::System)?;
        Ok(running)
    }

    fn take(&mut self, contents: Result<Contents, String>) {
        let parsed = contents.as_ref().map_err(String::clone).and_then(|it| self.usable(it));
        self.is_stale = parsed.is_err();
        match parsed {
            Ok(next) => self.current.replace(checked(next)),
            Err(reason) if contents != self.handled => {
                tracing::warn!(%reason, "the earlier secrets and certificates stay in use");
            }
            Err(_) => {}
        }
        self.handled = contents;
    }

    fn usable(&self, contents: &Contents) -> Result<Credentials, String> {
        let next = self.sources.parse(contents).map_err(|error| error.to_string())?;
        let [earlier, fault] = [&*self.current.get(), &next].map(|it| it.tls.as_ref()?.own_fault());
        // An end that has never trusted its own certificate relies on its peers' authorities.
        fault
            .filter(|fault| fault.is_certain || earlier.is_none())
            .map_or(Ok(next), |fault| Err(fault.reason))
    }
}

/// Peers may trust other authorities than this end does, so a fault is only a warning.
fn checked(credentials: Credentials) -> Credentials {
    if let Some(fault) = credentials.tls.as_ref().and_then(|identity| identity.own_fault()) {
        tracing::warn!(reason = %fault.reason, "peers are likely to refuse this engine");
    }
    credentials
}
