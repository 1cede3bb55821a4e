//! The sessions that are running, their deadlines, and the sources that deliveries have asked.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tokio::sync::Notify;
use tokio_util::time::{DelayQueue, delay_queue};

use super::responder::Responder;
use crate::peers::{Hint, Inbox};
use crate::protocol::Expiring;
use crate::{Cause, limits};

/// How long a stopping session waits for its peers before it gives its outcome. A healthy source
/// answers far sooner, so an ordinary cancel leaves no quarantine.
pub(crate) const GRACE: Duration = Duration::from_millis(250);
/// Moving this many bytes takes several times as long as waking the engine's thread.
pub(super) const LONG_BYTES: u64 = 2 << 20;
/// The tick also keeps the queue's one timer set. A session with a later deadline, as nearly all
/// have, then comes and goes without moving it.
const TICK: Duration = Duration::from_secs(1);

type Addresses = Arc<[SocketAddr]>;

pub(crate) enum Due {
    /// The deadline of the session with this id has passed (S8).
    Deadline(u64),
    /// A second has passed.
    Tick,
}

pub(crate) struct SessionTable {
    state: RefCell<State>,
    emptied: Notify,
}

struct State {
    sessions: HashMap<u64, Entry>,
    timers: DelayQueue<Due>,
    /// The request id and session id of each delivery and fetch.
    by_request: BTreeSet<(Rc<str>, u64)>,
    /// A request may be aborted after its delivery has failed, and its sources must then be told.
    sources_of_failed: Expiring<Addresses>,
    waiting_long: usize,
}

struct Entry {
    /// An offer has none, since it is stopped through the matcher.
    inbox: Option<Rc<dyn Inbox<Cause>>>,
    timeout: Duration,
    /// It is `None` once the deadline has passed.
    timer: Option<delay_queue::Key>,
    sources: Option<Addresses>,
}

/// Keeps a session in the table until it is dropped.
pub(super) struct Registration {
    table: Rc<SessionTable>,
    id: u64,
    request_id: Option<Rc<str>>,
    waits_long: bool,
}

impl SessionTable {
    /// The sources of a failed delivery are remembered for `timeout`.
    pub(crate) fn new(timeout: Duration) -> Self {
        let (sessions, by_request, mut timers): (_, _, DelayQueue<_>) = Default::default();
        timers.insert(Due::Tick, TICK);
        let sources_of_failed = Expiring::new(timeout, limits::REMEMBERED_IDS);
        let state = State { sessions, timers, by_request, sources_of_failed, waiting_long: 0 };
        Self { state: RefCell::new(state), emptied: Notify::new() }
    }

    pub(super) fn add(
        self: &Rc<Self>,
        session: &Responder,
        inbox: Option<Rc<dyn Inbox<Cause>>>,
    ) -> Registration {
        let (mut state, id) = (self.state.borrow_mut(), session.id());
        let timer = Some(state.timers.insert_at(Due::Deadline(id), session.deadline.into()));
        state.sessions.insert(id, Entry { inbox, timeout: session.timeout, timer, sources: None });
        Registration { table: Rc::clone(self), id, request_id: None, waits_long: false }
    }

    /// Adds a delivery or a fetch, which an abort must find by its request id.
    pub(super) fn add_request(
        self: &Rc<Self>,
        session: &Responder,
        inbox: Rc<dyn Inbox<Cause>>,
        hint: Option<&Hint>,
    ) -> Registration {
        let (mut registration, id) = (self.add(session, Some(inbox)), session.id());
        let request_id = registration.request_id.insert(session.request_id.as_str().into());
        let (mut state, sources) =
            (self.state.borrow_mut(), hint.map(|it| Arc::clone(&it.addresses)));
        state.by_request.insert((Rc::clone(request_id), id));
        state.sessions.entry(id).and_modify(|entry| entry.sources = sources);
        registration
    }

    pub(crate) fn ids(&self) -> Vec<u64> {
        self.state.borrow().sessions.keys().copied().collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.state.borrow().sessions.is_empty()
    }

    /// Whether there are sessions, and other threads or processes are moving the bytes of each. The
    /// loop's polling would then only take a core from those.
    pub(crate) fn are_all_waiting_long(&self) -> bool {
        let state = self.state.borrow();
        state.waiting_long > 0 && state.waiting_long == state.sessions.len()
    }

    pub(crate) async fn until_empty(&self) {
        while !self.is_empty() {
            self.emptied.notified().await;
        }
    }

    /// Does nothing to an offer, or to a session that has ended.
    pub(crate) fn stop(&self, id: u64, cause: Cause) {
        if let Some(Entry { inbox: Some(inbox), .. }) = self.state.borrow().sessions.get(&id) {
            inbox.tell(cause);
        }
    }

    /// The deliveries and fetches of a request, each with its sources.
    pub(crate) fn requests(&self, request_id: &str) -> Vec<(u64, Option<Addresses>)> {
        let (state, request_id) = (self.state.borrow(), Rc::<str>::from(request_id));
        let same = state.by_request.range((Rc::clone(&request_id), 0)..=(request_id, u64::MAX));
        same.filter_map(|&(_, id)| Some((id, state.sessions.get(&id)?.sources.clone()))).collect()
    }

    /// The sources of a request whose delivery has recently failed.
    pub(crate) fn sources_of_failed(&self, request_id: &str) -> Option<Addresses> {
        self.state.borrow_mut().sources_of_failed.get(request_id, Instant::now()).cloned()
    }

    /// Restarts a session's timeout, unless that has already run out.
    pub(super) fn renew(&self, id: u64) {
        let State { sessions, timers, .. } = &mut *self.state.borrow_mut();
        if let Some(Entry { timer: Some(timer), timeout, .. }) = sessions.get(&id) {
            timers.reset(timer, *timeout);
        }
    }

    pub(super) fn deadline(&self, id: u64) -> Option<Instant> {
        let state = self.state.borrow();
        Some(state.timers.deadline(state.sessions.get(&id)?.timer.as_ref()?).into_std())
    }

    pub(crate) async fn next_due(&self) -> Due {
        let expired = poll_fn(|context| self.state.borrow_mut().timers.poll_expired(context)).await;
        let (due, mut state) =
            (expired.map_or(Due::Tick, |it| it.into_inner()), self.state.borrow_mut());
        match due {
            Due::Deadline(id) => {
                _ = state.sessions.entry(id).and_modify(|entry| entry.timer = None)
            }
            Due::Tick => _ = state.timers.insert(Due::Tick, TICK),
        }
        due
    }
}

impl Registration {
    /// See [`SessionTable::are_all_waiting_long`].
    pub(super) fn set_waits_long(&mut self, waits_long: bool) {
        let before = std::mem::replace(&mut self.waits_long, waits_long);
        let count = &mut self.table.state.borrow_mut().waiting_long;
        *count = *count + usize::from(waits_long) - usize::from(before);
    }

    /// The request has failed, so an offer for it may remain at its sources.
    pub(super) fn remember_sources(&self) {
        let mut state = self.table.state.borrow_mut();
        let sources = state.sessions.get(&self.id).and_then(|entry| entry.sources.clone());
        if let Some((request_id, sources)) = self.request_id.as_deref().zip(sources) {
            state.sources_of_failed.insert(request_id.into(), sources, Instant::now());
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.set_waits_long(false);
        let mut state = self.table.state.borrow_mut();
        if let Some(Entry { timer: Some(timer), .. }) = state.sessions.remove(&self.id) {
            state.timers.remove(&timer);
        }
        self.request_id.take().map(|request_id| state.by_request.remove(&(request_id, self.id)));
        if state.sessions.is_empty() {
            self.table.emptied.notify_waiters();
        }
    }
}
