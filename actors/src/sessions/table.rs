//! The sessions that are running, their deadlines, and the sources that deliveries have asked.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::collections::hash_map;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio::time::timeout_at;

use super::responder::Responder;
use crate::peers::{Hint, Inbox};
use crate::protocol::Expiring;
use crate::{Address, Cause, RequestId, limits};

/// How long a stopping session waits for its peers before it gives its outcome. A healthy source
/// answers far sooner, so an ordinary cancel leaves no quarantine.
pub(crate) const GRACE: Duration = Duration::from_millis(250);
/// Moving this many bytes takes several times as long as waking the engine's thread.
pub(super) const LONG_BYTES: u64 = 2 << 20;
/// The one timer is never set for later than this. A session with a later deadline, as nearly all
/// have, then comes and goes without moving it.
const TICK: Duration = Duration::from_secs(1);

type Addresses = Arc<[Address]>;

pub(crate) enum Due {
    /// The deadline of the session with this id has passed (S8).
    Deadline(u64),
    /// A second has passed, and the loop has taken this much longer to see it.
    Tick(Duration),
}

pub(crate) struct SessionTable {
    state: RefCell<State>,
    emptied: Notify,
    /// It fires when a deadline comes before the timer.
    sooner: Notify,
}

struct State {
    sessions: HashMap<u64, Entry>,
    /// Those that have not passed, each with its session.
    deadlines: BTreeSet<(Instant, u64)>,
    next_tick: Instant,
    /// The deliveries and fetches of each request.
    by_request: HashMap<RequestId, SmallVec<[u64; 2]>>,
    /// A request may be aborted after its delivery has failed, and its sources must then be told.
    sources_of_failed: Expiring<Addresses>,
    waiting_long: usize,
}

struct Entry {
    /// An offer has none, since it is stopped through the matcher.
    inbox: Option<Rc<dyn Inbox<Cause>>>,
    timeout: Duration,
    /// It is `None` once the deadline has passed.
    deadline: Option<Instant>,
    sources: Option<Addresses>,
}

/// Keeps a session in the table until it is dropped.
pub(super) struct Registration {
    table: Rc<SessionTable>,
    id: u64,
    request_id: Option<RequestId>,
    waits_long: bool,
}

impl SessionTable {
    /// The sources of a failed delivery are remembered for `timeout`.
    pub(crate) fn new(timeout: Duration) -> Self {
        let (sessions, deadlines, by_request, waiting_long) = Default::default();
        let (next_tick, sources_of_failed) =
            (Instant::now() + TICK, Expiring::new(timeout, limits::REMEMBERED_IDS));
        let state =
            State { sessions, deadlines, next_tick, by_request, sources_of_failed, waiting_long };
        Self { state: RefCell::new(state), emptied: Notify::new(), sooner: Notify::new() }
    }

    pub(super) fn add(
        self: &Rc<Self>,
        session: &Responder,
        inbox: Option<Rc<dyn Inbox<Cause>>>,
    ) -> Registration {
        self.insert(session, inbox, None)
    }

    /// Adds a delivery or a fetch, which an abort must find by its request id.
    pub(super) fn add_request(
        self: &Rc<Self>,
        session: &Responder,
        inbox: Rc<dyn Inbox<Cause>>,
        hint: Option<&Hint>,
    ) -> Registration {
        let mut registration =
            self.insert(session, Some(inbox), hint.map(|it| Arc::clone(&it.addresses)));
        let request_id = registration.request_id.insert(session.request_id.as_str().into());
        self.state
            .borrow_mut()
            .by_request
            .entry(request_id.clone())
            .or_default()
            .push(session.id());
        registration
    }

    fn insert(
        self: &Rc<Self>,
        session: &Responder,
        inbox: Option<Rc<dyn Inbox<Cause>>>,
        sources: Option<Addresses>,
    ) -> Registration {
        let (mut state, id, timeout) = (self.state.borrow_mut(), session.id(), session.timeout);
        state
            .sessions
            .insert(id, Entry { inbox, timeout, deadline: Some(session.deadline), sources });
        state.deadlines.insert((session.deadline, id));
        if session.deadline < state.next_tick {
            self.sooner.notify_one();
        }
        Registration { table: Rc::clone(self), id, request_id: None, waits_long: false }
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
        let state = self.state.borrow();
        let same = state.by_request.get(request_id).into_iter().flatten();
        same.filter_map(|&id| Some((id, state.sessions.get(&id)?.sources.clone()))).collect()
    }

    /// The sources of a request whose delivery has recently failed.
    pub(crate) fn sources_of_failed(&self, request_id: &str) -> Option<Addresses> {
        self.state.borrow_mut().sources_of_failed.get(request_id, Instant::now()).cloned()
    }

    /// Restarts a session's timeout, unless that has already run out.
    pub(super) fn renew(&self, id: u64) {
        let State { sessions, deadlines, .. } = &mut *self.state.borrow_mut();
        if let Some(Entry { deadline: Some(deadline), timeout, .. }) = sessions.get_mut(&id) {
            deadlines.remove(&(std::mem::replace(deadline, Instant::now() + *timeout), id));
            deadlines.insert((*deadline, id));
        }
    }

    pub(super) fn deadline(&self, id: u64) -> Option<Instant> {
        self.state.borrow().sessions.get(&id)?.deadline
    }

    pub(crate) async fn next_due(&self) -> Due {
        loop {
            let due = self.state.borrow_mut().take_due(Instant::now());
            match due {
                Ok(due) => return due,
                Err(next) => drop(timeout_at(next.into(), self.sooner.notified()).await),
            }
        }
    }
}

impl State {
    /// What is due, or else when to look again.
    fn take_due(&mut self, now: Instant) -> Result<Due, Instant> {
        match self.deadlines.first() {
            Some(&(deadline, id)) if deadline <= now => {
                self.deadlines.pop_first();
                self.sessions.entry(id).and_modify(|entry| entry.deadline = None);
                Ok(Due::Deadline(id))
            }
            _ if self.next_tick <= now => {
                Ok(Due::Tick(now - std::mem::replace(&mut self.next_tick, now + TICK)))
            }
            first => {
                Err(first.map_or(self.next_tick, |&(deadline, _)| deadline.min(self.next_tick)))
            }
        }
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
        if let Some(Entry { deadline: Some(deadline), .. }) = state.sessions.remove(&self.id) {
            state.deadlines.remove(&(deadline, self.id));
        }
        if let Some(hash_map::Entry::Occupied(mut same)) =
            self.request_id.take().map(|id| state.by_request.entry(id))
        {
            same.get_mut().retain(|other| *other != self.id);
            if same.get().is_empty() {
                same.remove();
            }
        }
        if state.sessions.is_empty() {
            self.table.emptied.notify_waiters();
        }
    }
}
