//! The sessions that are running, and their deadlines.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use actix::Addr;
use foldhash::HashMap;
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;

use super::delivery::{TargetInput, TargetSession};
use super::source::{SourceInput, SourceSession};
use crate::Cause;

/// Looking for overdue sessions reads them all, so it pauses for this long for each of them.
const PAUSE_A_SESSION: Duration = Duration::from_micros(1);

/// An actor's address. Cloning actix's own would allocate.
pub(crate) type Mailbox<A> = Rc<Addr<A>>;

pub(crate) enum Session {
    Source(Mailbox<SourceSession>),
    Target(Mailbox<TargetSession>),
    /// One that waits for the store takes only the cause to stop for.
    Store(UnboundedSender<Cause>),
}

/// One timer serves every session, since nearly all end long before their deadlines.
#[derive(Default)]
pub(crate) struct SessionTable {
    /// Each with its deadline, until that has passed.
    sessions: RefCell<HashMap<u64, (Session, Option<Instant>)>>,
    /// No later than any deadline.
    alarm: Cell<Option<Instant>>,
    alarm_moved: Notify,
}

impl SessionTable {
    pub(crate) fn add(&self, id: u64, session: Session, deadline: Instant) {
        self.sessions.borrow_mut().insert(id, (session, Some(deadline)));
        if self.alarm.get().is_none_or(|alarm| deadline < alarm) {
            self.alarm.set(Some(deadline));
            self.alarm_moved.notify_one();
        }
    }

    pub(crate) fn remove(&self, id: u64) {
        self.sessions.borrow_mut().remove(&id);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.sessions.borrow().is_empty()
    }

    pub(crate) fn tell_source(&self, id: u64, input: SourceInput) {
        if let Some((Session::Source(session), _)) = self.sessions.borrow().get(&id) {
            session.do_send(input);
        }
    }

    pub(crate) fn abort(&self, id: u64, cause: Cause) {
        if let Some((session, _)) = self.sessions.borrow().get(&id) {
            session.abort(cause);
        }
    }

    pub(crate) fn abort_all(&self, cause: &Cause) {
        self.sessions.borrow().values().for_each(|(session, _)| session.abort(cause.clone()));
    }

    /// Stops each session whose deadline passes (S8). It never returns.
    pub(crate) async fn enforce_deadlines(&self) {
        loop {
            let alarm = self.alarm.get();
            tokio::select! {
                () = self.alarm_moved.notified() => continue,
                () = tokio::time::sleep_until(alarm.unwrap_or_else(Instant::now).into()), if alarm.is_some() => {}
            }
            let (now, mut sessions) = (Instant::now(), self.sessions.borrow_mut());
            for (session, deadline) in sessions.values_mut() {
                if deadline.take_if(|deadline| *deadline <= now).is_some() {
                    session.abort(Cause::Deadline);
                }
            }
            let (next, pause) = (
                sessions.values().filter_map(|it| it.1).min(),
                PAUSE_A_SESSION * sessions.len() as u32,
            );
            self.alarm.set(next.map(|next| next.max(now + pause)));
        }
    }
}

impl Session {
    fn abort(&self, cause: Cause) {
        match self {
            Self::Source(session) => session.do_send(SourceInput::Abort(cause)),
            Self::Target(session) => session.do_send(TargetInput::Abort(cause)),
            Self::Store(session) => drop(session.send(cause)),
        }
    }
}
