//! A map by request id whose entries are kept for a bounded time (S8).

use std::time::{Duration, Instant};

use foldhash::fast::RandomState;
use hashlink::LinkedHashMap;

use crate::RequestId;

#[derive(Debug)]
pub(crate) struct Expiring<V> {
    /// Each value has the time of its insertion, and the oldest comes first.
    entries: LinkedHashMap<RequestId, (V, Instant), RandomState>,
    lifetime: Duration,
    capacity: usize,
}

impl<V> Expiring<V> {
    pub(crate) fn new(lifetime: Duration, capacity: usize) -> Self {
        Self { entries: LinkedHashMap::default(), lifetime, capacity }
    }

    /// A full map forgets its oldest entry.
    pub(crate) fn insert(&mut self, id: RequestId, value: V, now: Instant) {
        self.expire(self.lifetime, now);
        self.entries.insert(id, (value, now));
        if self.entries.len() > self.capacity {
            self.entries.pop_front();
        }
    }

    pub(crate) fn get(&mut self, id: &str, now: Instant) -> Option<&V> {
        self.expire(self.lifetime, now);
        self.entries.get(id).map(|(value, _)| value)
    }

    pub(crate) fn remove(&mut self, id: &str, now: Instant) -> Option<V> {
        self.expire(self.lifetime, now);
        self.entries.remove(id).map(|(value, _)| value)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(crate) fn len(&mut self, now: Instant) -> usize {
        self.expire(self.lifetime, now);
        self.entries.len()
    }

    /// Forgets the entries that are older than `age`.
    pub(crate) fn expire(&mut self, age: Duration, now: Instant) {
        while self.entries.front().is_some_and(|(_, (_, since))| now - *since > age) {
            self.entries.pop_front();
        }
    }
}
