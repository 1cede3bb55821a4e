//! The requests that wait for an offer or for the pin provider, within their limits (S8).

use foldhash::HashMap;
use smallvec::SmallVec;

use super::types::{Request, RequestKey};
use crate::{Cause, RequestId, limits};

pub(super) struct Waiting<P> {
    pub(super) request: Request<P>,
    /// It is set while the store or the pin provider is being asked about the request.
    pub(super) query: Option<u64>,
    /// How many of its first keys the store has. The provider serves it only if that has as many.
    pub(super) stored_keys: usize,
}

pub(super) struct WaitingRequests<P> {
    limit: usize,
    requests: HashMap<RequestKey, Waiting<P>>,
    /// Each list is in the order of arrival.
    by_id: HashMap<RequestId, SmallVec<[RequestKey; 1]>>,
    by_query: HashMap<u64, RequestKey>,
    /// The count and bytes of requests with a share, and of silent ones. Each kind has its own
    /// limits, since a silent one may wait in vain for its whole timeout.
    used: [(usize, usize); 2],
}

impl<P> WaitingRequests<P> {
    pub(super) fn new(limit: usize) -> Self {
        let (requests, by_id, by_query, used) = Default::default();
        Self { limit, requests, by_id, by_query, used }
    }

    pub(super) fn len(&self) -> usize {
        self.requests.len()
    }

    pub(super) fn contains(&self, key: RequestKey) -> bool {
        self.requests.contains_key(&key)
    }

    pub(super) fn queried(&self, query: u64) -> Option<RequestKey> {
        self.by_query.get(&query).copied()
    }

    pub(super) fn queried_mut(&mut self, query: u64) -> Option<&mut Waiting<P>> {
        self.requests.get_mut(self.by_query.get(&query)?)
    }

    pub(super) fn with_id(&self, request_id: &str) -> impl Iterator<Item = &Waiting<P>> {
        self.by_id.get(request_id).into_iter().flatten().filter_map(|key| self.requests.get(key))
    }

    /// The keys are sorted, so that a simulation replays exactly.
    pub(super) fn select(&self, wanted: impl Fn(&Request<P>) -> bool) -> Vec<RequestKey> {
        let selected = self.requests.iter().filter(|(_, waiting)| wanted(&waiting.request));
        let mut keys: Vec<_> = selected.map(|(&key, _)| key).collect();
        keys.sort_unstable();
        keys
    }

    /// Why `request` cannot wait, if it cannot.
    pub(super) fn refusal(&self, request: &Request<P>) -> Option<Cause> {
        let (limit, (count, bytes)) = (self.limit, self.used[usize::from(request.silent)]);
        let reason = if count >= limit {
            format!("{limit} requests already wait for offers; raise `max_sessions`")
        } else if bytes + request.info.table.footprint() > limits::WAITING_BYTES {
            "256 MiB of requests already wait for offers; offer first, or ask later".into()
        } else {
            return None;
        };
        Some(Cause::Refused(reason))
    }

    pub(super) fn insert(&mut self, request: Request<P>, query: Option<u64>) {
        let (key, (count, bytes)) = (request.key(), &mut self.used[usize::from(request.silent)]);
        (*count, *bytes) = (*count + 1, *bytes + request.info.table.footprint());
        self.by_id.entry(request.info.request_id.clone()).or_default().push(key);
        self.by_query.extend(query.map(|query| (query, key)));
        self.requests.insert(key, Waiting { request, query, stored_keys: 0 });
    }

    pub(super) fn remove(&mut self, key: RequestKey) -> Option<Request<P>> {
        let Waiting { request, query, .. } = self.requests.remove(&key)?;
        let (count, bytes) = &mut self.used[usize::from(request.silent)];
        (*count, *bytes) = (*count - 1, *bytes - request.info.table.footprint());
        query.and_then(|query| self.by_query.remove(&query));
        let same_id = self.by_id.get_mut(&request.info.request_id)?;
        same_id.retain(|other| *other != key);
        if same_id.is_empty() {
            self.by_id.remove(&request.info.request_id);
        }
        Some(request)
    }
}
