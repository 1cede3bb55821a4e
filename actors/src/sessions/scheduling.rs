//! Gives source sessions their turns, in the order that the [`Scheduler`] decides.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use kvferry_transports::Network;

use crate::lanes::can_send;
use crate::peers::Connection;
use crate::protocol::{Scheduler, TURN_OVERHEAD, Turn};

/// Small legs take their turns together until they make this much, so that one send carries them.
const PASS_BYTES: u64 = 256 << 10;
/// With no new burst for this long, a leg that is alone may take longer turns.
const QUIET: Duration = Duration::from_millis(2);

/// A source session, as the engine's loop sees it.
pub(super) trait Scheduled {
    fn transmit(&self, leg: usize);
    fn postprocess(&self);
    fn has_ended(&self) -> bool;
}

type Leg = (Rc<dyn Scheduled>, usize);

/// A connection, and whether its target reads the chunks for itself. Each kind has its own window.
type Way = (Rc<Connection>, bool);

pub(crate) struct Scheduling {
    scheduler: RefCell<Scheduler<Way, Leg>>,
    /// These sessions end once their last `write_done` has left its batch, since a caller may exit
    /// as soon as it has the outcome.
    finished: RefCell<Vec<Rc<dyn Scheduled>>>,
    last_burst: Cell<Instant>,
    network: Rc<Network>,
}

impl Scheduling {
    pub(crate) fn new(network: Rc<Network>) -> Self {
        Self {
            scheduler: Scheduler::new(Instant::now()).into(),
            finished: RefCell::default(),
            last_burst: Instant::now().into(),
            network,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.scheduler.borrow().is_empty()
    }

    pub(super) fn note_burst(&self, began: Instant) {
        self.last_burst.set(began);
    }

    /// Whether a long turn is unlikely to hold up another leg.
    pub(super) fn is_quiet(&self) -> bool {
        self.is_idle() && self.last_burst.get().elapsed() > QUIET
    }

    pub(super) fn queue(&self, way: &Way, turn: Turn<Leg>) {
        self.scheduler.borrow_mut().push(way, turn);
        self.wake_loop();
    }

    pub(super) fn finish(&self, session: Rc<dyn Scheduled>) {
        self.finished.borrow_mut().push(session);
        self.wake_loop();
    }

    pub(super) fn wake_loop(&self) {
        self.network.activity().note();
    }

    /// Call this after the batches are sent. Returns whether any session was waiting for that.
    pub(crate) fn release_finished(&self) -> bool {
        self.finished.borrow_mut().drain(..).map(|session| session.postprocess()).count() > 0
    }

    /// Returns whether any leg could take a turn.
    pub(crate) fn grant(&self, now: Instant) -> bool {
        let (mut scheduler, mut granted) = (self.scheduler.borrow_mut(), 0);
        let has_room =
            |(to, is_read): &Way| if *is_read { to.reads.has_room() } else { can_send(&to.link) };
        scheduler.retain_links(|(connection, _)| connection.link.is_open());
        while granted < PASS_BYTES
            && let Some(Turn { leg: (session, leg), bytes_left, .. }) =
                scheduler.pop(now, has_room, |(session, _)| session.has_ended())
        {
            session.transmit(leg);
            granted += bytes_left + TURN_OVERHEAD;
        }
        granted > 0
    }
}
