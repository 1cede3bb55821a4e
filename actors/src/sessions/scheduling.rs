//! Shares the engine thread and the links among transfers, a short turn at a time.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use super::source::{SourceInput, SourceSession};
use super::table::Mailbox;
use crate::peers::connection::Connection;

/// Small legs take their turns together until they make this much, so that one send carries them.
const PASS_BYTES: u64 = 256 << 10;
/// What a turn costs beside its bytes, in the same unit.
const TURN_OVERHEAD: u64 = 4 << 10;

/// Legs that have something to send. Higher priorities go first, and equals take turns. Each peer
/// has a queue of its own, so a slow one holds up no other.
#[derive(Default)]
pub(crate) struct Turns(RefCell<VecDeque<Queue>>);

struct Queue {
    connection: Rc<Connection>,
    by_priority: BTreeMap<i8, VecDeque<Turn>>,
}

pub(crate) struct Turn {
    pub(crate) session: Mailbox<SourceSession>,
    pub(crate) leg: usize,
    /// The most that the leg can move.
    pub(crate) bytes: u64,
}

impl Turns {
    /// Whether a leg that starts now would pass nobody.
    pub(crate) fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    pub(crate) fn join(&self, connection: &Rc<Connection>, priority: i8, turn: Turn) {
        let mut queues = self.0.borrow_mut();
        let known = queues.iter().position(|queue| Rc::ptr_eq(&queue.connection, connection));
        let index = known.unwrap_or_else(|| {
            queues.push_back(Queue {
                connection: Rc::clone(connection),
                by_priority: BTreeMap::new(),
            });
            queues.len() - 1
        });
        queues[index].by_priority.entry(priority).or_default().push_back(turn);
    }

    /// Returns whether any leg could take a turn.
    pub(crate) fn grant(&self) -> bool {
        let mut granted = 0;
        while granted < PASS_BYTES
            && let Some(Turn { session, leg, bytes }) = self.next()
        {
            session.do_send(SourceInput::Transmit(leg));
            granted += bytes + TURN_OVERHEAD;
        }
        granted > 0
    }

    fn next(&self) -> Option<Turn> {
        let mut queues = self.0.borrow_mut();
        queues.retain(|queue| queue.connection.link.is_open());
        let ready = queues.iter().enumerate().filter(|(_, queue)| queue.connection.can_send());
        let best =
            ready.rev().max_by_key(|(_, queue)| queue.by_priority.keys().next_back().copied());
        let mut queue = best.map(|(index, _)| index).and_then(|index| queues.remove(index))?;
        let mut legs = queue.by_priority.last_entry()?;
        let turn = legs.get_mut().pop_front();
        if legs.get().is_empty() {
            legs.remove();
        }
        if !queue.by_priority.is_empty() {
            queues.push_back(queue);
        }
        turn
    }
}
