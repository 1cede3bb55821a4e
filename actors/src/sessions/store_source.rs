//! Serves a peer from the store, as a streamed offer that grows while blocks reach host memory.
//!
//! Blocks that find no room in the host tier are staged a window at a time, and their slots are let
//! go once they are sent, so a request may be far larger than the host tier.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_transports::tasks;
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::host_slots::in_host_slots;
use super::offer::OfferUpdate;
use crate::formatter::{BlockTable, Cost};
use crate::ledger::{Path, StoreStats, Traffic};
use crate::peers::Inbox;
use crate::pool::{Lease, PoolCore};
use crate::store::{Claimed, Done, Hold, Operation, Report, Running, Store};
use crate::{Cause, Tier};

const WINDOW_BYTES: u64 = 8 << 20;
/// These are half of the staging memory, so that a peer that stalls leaves some for the others.
const WINDOWS_AHEAD: usize = 2;
/// How often to look for host memory that other sessions may have let go.
const RETRY: Duration = Duration::from_millis(5);

/// What a session that serves from the store shares with the task that feeds it.
struct Feed {
    store: Arc<Store>,
    wanted: Arc<BlockTable>,
    target_block: u32,
    /// It claims all that will be sent, or promoting the first blocks could evict the last.
    chain: Option<Hold>,
    /// It has the buffer in which the checkpoint is whole.
    checkpoint: Option<Hold>,
    /// One for each block that the session has been given.
    provided: Vec<Done>,
    /// Each window has the index of the key after its last.
    windows: VecDeque<(usize, Hold)>,
    /// The keys that have left for the peer.
    sent: watch::Sender<usize>,
    booked: Duration,
    stats: StoreStats,
}

type Shared = Rc<std::cell::RefCell<Option<Feed>>>;

/// A session whose target's blocks span keys keeps staged keys until the rest of the block is there.
/// Several could share out the staging slots and all wait for more, so they take turns.
pub(super) type StagingTurn = Rc<Mutex<()>>;

/// The session's end. Dropping it releases the blocks, and stops the feeding.
pub(super) struct StoreSource(Shared);

impl StoreSource {
    pub(super) fn new(store: &Arc<Store>, wanted: &Arc<BlockTable>, target_block: u32) -> Self {
        let (store, wanted) = (Arc::clone(store), Arc::clone(wanted));
        let (chain, checkpoint, provided, windows, sent, booked, stats) = Default::default();
        let feed = Feed {
            store,
            wanted,
            target_block,
            chain,
            checkpoint,
            provided,
            windows,
            sent,
            booked,
            stats,
        };
        Self(Rc::new(Some(feed).into()))
    }

    /// Starts the task. `no_pins` is an empty lease on the store's pool.
    pub(super) fn feeder(
        &self,
        no_pins: Arc<Lease>,
        turn: StagingTurn,
        priority: i8,
    ) -> impl FnOnce(Rc<dyn Inbox<OfferUpdate>>) + use<> {
        let shared = Rc::clone(&self.0);
        move |session| {
            drop(tasks::spawn(
                async move { feed(&shared, &*session, &no_pins, &turn, priority).await },
            ))
        }
    }

    /// Every token before `token` has left the store's memory (S4), at this `cost`.
    /// The time since sending `began` that is not yet booked counts as the host tier's.
    pub(super) fn sent_until(&self, token: u32, cost: &Cost, began: Instant) {
        let mut feed = self.0.borrow_mut();
        let Some(Feed { store, wanted, provided, windows, sent, booked, stats, .. }) =
            feed.as_mut()
        else {
            return;
        };
        let (extent, mut moved) = (wanted.extent(wanted.key_tokens), Traffic::default());
        let mut keys = *sent.borrow();
        while keys < provided.len() && extent.tokens_of_key(keys as u32).end <= token {
            // Those of other tiers were booked when they were staged.
            if let Done::InHost(_) = provided[keys] {
                moved.blocks += 1;
                moved.bytes += cost.of_tokens(extent.tokens_of_key(keys as u32));
                moved.time = began.elapsed().saturating_sub(*booked);
            }
            keys += 1;
        }
        *booked += moved.time;
        store.book(stats, Path::Delivery(Tier::Host), moved);
        windows.retain(|&(end, _)| end > keys);
        sent.send_replace(keys);
    }

    /// Whether the store has been cleared since the blocks were claimed, so that no more may be sent.
    pub(super) fn is_cleared(&self) -> bool {
        self.0.borrow().iter().flat_map(|feed| &feed.chain).any(Hold::is_cleared)
    }

    pub(super) fn finish(self) -> Option<Box<StoreStats>> {
        self.0.take().map(|feed| Box::new(feed.stats))
    }
}

impl Drop for StoreSource {
    fn drop(&mut self) {
        self.0.take();
    }
}

/// `None` once the session has ended.
async fn feed(
    shared: &Shared,
    session: &dyn Inbox<OfferUpdate>,
    no_pins: &Arc<Lease>,
    turn: &StagingTurn,
    priority: i8,
) -> Option<()> {
    let (store, wanted, target_block, mut sent) = shared.borrow().as_ref().map(|it| {
        (Arc::clone(&it.store), Arc::clone(&it.wanted), it.target_block, it.sent.subscribe())
    })?;
    let (keys, chain, needs_turn, missed) = look_up(&store, &wanted, target_block).await;
    let pieces = keys..chain.as_ref().map_or(keys, |chain| chain.blocks().len());
    shared.borrow_mut().as_mut()?.chain = chain;
    shared.borrow_mut().as_mut()?.stats.absorb(&missed);
    let _turn = if needs_turn { Some(turn.lock().await) } else { None };
    let (window, mut next) = ((WINDOW_BYTES / store.block_bytes).max(1) as usize, 0);
    while next < keys {
        let Some(report) = serve(shared, next..keys.min(next + window), priority).await else {
            break;
        };
        let Some(mut hold) = report.hold else { break };
        hold.keep_first(report.done.len());
        next += report.done.len();
        let held_up = {
            let mut feed = shared.borrow_mut();
            let feed = feed.as_mut()?;
            feed.stats.absorb(&report.stats);
            if !report.done.is_empty() {
                feed.provided.extend(report.done);
                feed.windows.push_back((next, hold));
                announce(session, feed, no_pins);
            }
            sent.mark_unchanged();
            // Only whole blocks of the target's are sent, and one may span several windows.
            let unsent_tokens =
                (next - *sent.borrow()).saturating_sub(1) * store.block_tokens as usize;
            feed.windows.len() >= WINDOWS_AHEAD && unsent_tokens >= target_block as usize
        };
        match report.cause {
            None | Some(Cause::StoreFull) if held_up && next < keys => sent.changed().await.ok()?,
            None => {}
            Some(Cause::StoreFull) => drop(timeout(RETRY, sent.changed()).await),
            Some(_) => break,
        }
    }
    if next == keys && !pieces.is_empty() {
        let report = serve(shared, pieces, priority).await;
        let mut feed = shared.borrow_mut();
        let feed = feed.as_mut()?;
        report.iter().for_each(|report| feed.stats.absorb(&report.stats));
        feed.checkpoint = report.filter(|report| report.cause.is_none()).and_then(|it| it.hold);
        announce(session, feed, no_pins);
    }
    session.tell(OfferUpdate::Finished(Vec::new()));
    Some(())
}

/// Brings some of the chain's blocks into host memory.
async fn serve(shared: &Shared, positions: Range<usize>, priority: i8) -> Option<Report> {
    let (store, hold) = {
        let feed = shared.borrow();
        let Feed { store, chain, .. } = feed.as_ref()?;
        (Arc::clone(store), chain.as_ref()?.share(positions))
    };
    let starting = store.call(move |_| {
        let blocks = hold.blocks().to_vec();
        let (job, pending) = Running::prepare(hold, blocks, Operation::Serve, priority);
        job.proceed();
        (job, pending)
    });
    let (_job, pending) = starting.await?;
    Some(pending.report().await)
}

/// Claims the prefix that is stored, with its checkpoint if that is all of the request. Returns its
/// length and whether it needs the [`StagingTurn`], and books the other keys as missed. Hashing many
/// keys would hold up the store's control thread.
async fn look_up(
    store: &Arc<Store>,
    wanted: &Arc<BlockTable>,
    target_block: u32,
) -> (usize, Option<Hold>, bool, StoreStats) {
    let (store, wanted) = (Arc::clone(store), Arc::clone(wanted));
    let look_up = move || {
        let Claimed { mut hold, held, .. } = store.claim_for_peer(&wanted);
        let keys = held.iter().take_while(|&&held| held).count();
        if keys < held.len() {
            hold.keep_first(keys);
        }
        let homes = || store.query(wanted.keys.iter().take(keys));
        let needs_turn = !store.block_tokens.is_multiple_of(target_block)
            && homes().iter().any(|&home| home != Some(Tier::Host));
        let missed = store.book_misses(held.len() - keys);
        (keys, Some(hold), needs_turn, missed)
    };
    spawn_blocking(look_up).await.unwrap_or_default()
}

fn announce(session: &dyn Inbox<OfferUpdate>, feed: &Feed, no_pins: &Arc<Lease>) {
    let host: &PoolCore = no_pins.pool();
    let slot = |done: &Done| {
        if let Done::InHost(slot) | Done::InHeldSlot(slot) = *done { slot } else { 0 }
    };
    let mut table =
        in_host_slots(&feed.wanted, host, &feed.provided.iter().map(slot).collect::<Vec<_>>());
    let extent = table.extent(table.key_tokens);
    let state = feed.checkpoint.as_ref().and_then(|hold| hold.state_slots(&extent));
    for (slots, of_state) in table.slots.iter_mut().zip(state.into_iter().flatten()) {
        *slots = of_state.or(slots.take());
    }
    let ready = OfferUpdate::Ready(0..host.model.layers(), table.tokens.end);
    session.tell(OfferUpdate::Blocks(Arc::new(table), Arc::clone(no_pins)));
    session.tell(ready);
}
