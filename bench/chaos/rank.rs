//! A rank's process: one loop that obeys the driver and looks after the running transfers.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{mem, thread};

use fastrand::Rng;
use kvferry::{
    Cause, Config, Engine, OfferStream, Outcome, PinRequest, Progress, Request, Transfer,
};

use crate::messages::{Counts, Order, Report, Setup};
use crate::options::{Fault, Way};
use crate::process::{Driver, PATIENCE};
use crate::slots::{Slots, model};
use crate::{Result, reset, spread};

/// The number of the pool that lasts as long as the rank.
pub(crate) const MAIN_POOL: u64 = 0;
/// The ids that all ranks share begin with this.
pub(crate) const REUSED: &str = "reused";
/// The longest that the loop sleeps, since the return of a slot raises no event.
const TICK: Duration = Duration::from_millis(25);

pub(crate) enum Event {
    Order(Order),
    Request(PinRequest),
    Released(Claim, Box<Outcome>),
    TransferEnded,
}

/// Slots that a transfer has taken from a pool, and the key of each.
pub(crate) struct Claim {
    pub(crate) pool: u64,
    pub(crate) keys: Vec<u64>,
    pub(crate) slots: Vec<u32>,
}

pub(crate) enum Handle {
    Transfer(Transfer),
    /// A stream, and how many layers of blocks are ready, counted block by block.
    Stream(OfferStream, u32),
}

pub(crate) struct Job {
    pub(crate) claim: Claim,
    pub(crate) handle: Handle,
    /// A cancel or a drop that is still to come.
    pub(crate) fault: Option<(Instant, Fault)>,
}

pub(crate) struct Rank {
    pub(crate) setup: Setup,
    pub(crate) rng: Rng,
    pub(crate) counts: Counts,
    pub(crate) events: Sender<Event>,
    pub(crate) jobs: Vec<Job>,
    pub(crate) pools: BTreeMap<u64, Slots>,
    pub(crate) probe: Option<std::result::Result<String, String>>,
    pub(crate) engine: Engine,
    /// When to drop each temporary pool.
    expiries: Vec<(Instant, u64)>,
    /// When to abort or renew each of some requests.
    aborts: Vec<(Instant, String)>,
    /// Whether the engine has [`Progress::Caller`].
    polls: bool,
    last_pool: u64,
    /// Each registered pool's memory holds a clone, which shows when the engine has let it go.
    registered: Arc<()>,
    /// Under load, when the next transfer starts, and the sources.
    load: Option<(Instant, Vec<SocketAddr>)>,
}

struct Notify(Sender<Event>);

impl Wake for Notify {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(Event::TransferEnded);
    }
}

pub(crate) fn run(driver: &Driver) -> Result<()> {
    let (events, inbox) = mpsc::channel();
    let waker = Waker::from(Arc::new(Notify(events.clone())));
    let mut rank = Rank::start(Driver::receive().ok_or("the driver has gone")?, events.clone())?;
    thread::spawn(move || {
        while let Some(order) = Driver::receive() {
            let _ = events.send(Event::Order(order));
        }
        std::process::exit(1);
    });
    driver.reply(&rank.report())?;
    loop {
        match inbox.recv_timeout(rank.next_action().saturating_duration_since(Instant::now())) {
            Ok(Event::Order(Order::Shutdown { drain_ms })) => {
                return driver.reply(&rank.shut_down(Duration::from_millis(drain_ms))?);
            }
            Ok(Event::Order(order)) => {
                rank.obey(order)?;
                driver.reply(&rank.report())?;
            }
            Ok(Event::Request(request)) => rank.answer(request)?,
            Ok(Event::Released(claim, outcome)) => rank.finish(claim, *outcome)?,
            Ok(Event::TransferEnded) | Err(_) => {}
        }
        rank.advance(&waker)?;
        rank.drive_engine();
    }
}

impl Rank {
    fn start(setup: Setup, events: Sender<Event>) -> Result<Self> {
        let config = Config::new(model()?).listen(setup.listen).secret("a secret for chaos alone");
        let mut rng = Rng::with_seed(setup.seed);
        let polls = rng.bool();
        let config = config.progress(if polls { Progress::Caller } else { Progress::Thread });
        // A granted request ends by this timeout at the latest, and a quiet point waits for it.
        let engine = Engine::start(setup.way.configure(config).timeout(PATIENCE / 2))?;
        if setup.is_source {
            let events = events.clone();
            engine.set_pin_provider(move |request| drop(events.send(Event::Request(request))))?;
        }
        Ok(Self {
            rng,
            polls,
            counts: Counts::default(),
            events,
            jobs: Vec::new(),
            pools: [(MAIN_POOL, Slots::allocate(&engine, setup.slots, setup.way.device())?)].into(),
            probe: None,
            engine,
            expiries: Vec::new(),
            aborts: Vec::new(),
            last_pool: MAIN_POOL,
            registered: Arc::default(),
            load: None,
            setup,
        })
    }

    fn obey(&mut self, order: Order) -> Result<()> {
        match order {
            Order::Report | Order::Shutdown { .. } => {}
            Order::Load(sources) => self.load = Some((Instant::now(), sources)),
            Order::Pause => self.load = None,
            Order::Burst(source) => self.burst(source)?,
            Order::Probe(source) => self.start_probe(source)?,
            Order::Pools(source, count) => (0..count).try_for_each(|_| self.churn_pool(source))?,
            // SAFETY: the driver names only sources whose processes it has reaped.
            Order::ConfirmDead(incarnation) => unsafe { self.engine.confirm_dead(incarnation) },
            Order::ResetConnections => {
                self.counts.add("faults: connections reset", reset::some(&mut self.rng)?);
            }
            Order::Audit => {
                self.pools.values().try_for_each(Slots::check_canaries)?;
                // SAFETY: the call has no preconditions.
                unsafe { libc::malloc_trim(0) };
            }
        }
        Ok(())
    }

    fn report(&mut self) -> Report {
        let (stats, silent) = (self.engine.stats(), self.engine.silent_sources());
        let held = [
            (stats.sessions, "sessions"),
            (stats.pinned_slots, "pinned slots"),
            (stats.waiting_requests, "waiting requests"),
            (stats.quarantined_slots, "quarantined slots"),
            (silent.len(), "silent sources"),
            (self.jobs.len(), "transfers without an outcome"),
            (self.pools.values().map(Slots::in_use).sum(), "slots that have not come back"),
            (self.pools.len() - 1, "temporary pools"),
            (Arc::strong_count(&self.registered) - 1, "registered pools' memory"),
        ];
        let held = held.into_iter().filter(|(count, _)| *count > 0);
        Report {
            incarnation: self.engine.incarnation(),
            peers: stats.peers,
            held: held.map(|(count, what)| format!("{count} {what}")).collect(),
            silent_sources: silent.iter().map(|source| source.incarnation).collect(),
            probe: self.probe.take(),
            counts: mem::take(&mut self.counts),
        }
    }

    /// The pools outlive the engine, so a write that lands after the shutdown damages a canary.
    fn shut_down(self, drain: Duration) -> Result<Report> {
        let stats = self.engine.shutdown(drain);
        let (sessions, pins) = (stats.sessions, stats.pinned_slots);
        ensure!(sessions + pins == 0, "a shutdown left {sessions} sessions and {pins} pins");
        self.pools.values().try_for_each(Slots::check_canaries)?;
        Ok(Report { counts: self.counts, ..Report::default() })
    }

    /// Takes the loop from the engine's thread for a moment, by polling or by waiting.
    fn drive_engine(&mut self) {
        if self.polls {
            let worked = (0..self.rng.u32(..40)).filter(|_| self.engine.poll_once()).count();
            self.counts.add("passes with work in poll_once", worked as u64);
        }
        if let Some(Job { handle: Handle::Transfer(transfer), .. }) = self.jobs.last() {
            transfer.wait_timeout(Duration::from_micros(self.rng.u64(..200)));
        }
    }

    fn next_action(&self) -> Instant {
        let faults = self.jobs.iter().filter_map(|job| Some(job.fault?.0));
        let expiries = self.expiries.iter().map(|(at, _)| *at);
        let load = self.load.iter().map(|(at, _)| *at);
        let aborts = self.aborts.iter().map(|(at, _)| *at);
        faults.chain(expiries).chain(load).chain(aborts).fold(Instant::now() + TICK, Instant::min)
    }

    fn advance(&mut self, waker: &Waker) -> Result<()> {
        let now = Instant::now();
        if let Some((at, sources)) = self.load.as_mut().filter(|(at, _)| *at <= now) {
            *at = now + Duration::from_millis(self.rng.u64(0..120));
            match self.rng.choice(sources.iter().copied()) {
                Some(source) if !self.setup.is_source => self.deliver_something(source)?,
                _ => self.offer_unasked()?,
            }
        }
        for (_, pool) in self.expiries.extract_if(.., |(at, _)| *at <= now) {
            self.pools.remove(&pool).as_ref().map_or(Ok(()), Slots::check_canaries)?;
            self.jobs.retain(|job| job.claim.pool != pool);
            self.counts.add("faults: pools dropped", 1);
        }
        for (_, id) in self.aborts.extract_if(.., |(at, _)| *at <= now) {
            // An aborted id is of no use for a while, so the shared ones are only renewed.
            if id.starts_with(REUSED) || self.rng.u32(..3) == 0 {
                self.counts.add("faults: renewals", 1);
                self.engine.renew(&id)?;
            } else {
                self.counts.add("faults: aborts", 1);
                self.engine.abort(&id)?;
            }
        }
        for job in mem::take(&mut self.jobs) {
            self.advance_job(job, waker)?;
        }
        self.pools.values_mut().try_for_each(Slots::reclaim)
    }

    fn advance_job(&mut self, job: Job, waker: &Waker) -> Result<()> {
        let Job { claim, handle, mut fault } = job;
        let due = fault.take_if(|(at, _)| *at <= Instant::now()).map(|(_, fault)| fault);
        let mut handle = match (handle, due) {
            (_, Some(Fault::Drop)) => {
                self.counts.add("faults: handles dropped", 1);
                self.pool(claim.pool).abandon(claim.slots);
                return Ok(());
            }
            (Handle::Transfer(transfer), Some(_)) => {
                transfer.cancel();
                Handle::Transfer(transfer)
            }
            (Handle::Stream(stream, _), Some(_)) => Handle::Transfer(stream.cancel()),
            (Handle::Stream(stream, ready), None) => self.continue_stream(stream, ready, &claim)?,
            (transfer, None) => transfer,
        };
        due.iter().for_each(|_| self.counts.add("faults: cancels", 1));
        if let Handle::Transfer(transfer) = &mut handle
            && let Poll::Ready(outcome) = Pin::new(transfer).poll(&mut Context::from_waker(waker))
        {
            return self.finish(claim, outcome);
        }
        self.jobs.push(Job { claim, handle, fault });
        Ok(())
    }

    fn finish(&mut self, claim: Claim, outcome: Outcome) -> Result<()> {
        let context = |error| format!("{error}, after {outcome:?}");
        if let Some(Cause::Internal(why)) = &outcome.cause {
            return Err(format!("a transfer ended with an internal error: {why}").into());
        }
        if !self.setup.is_source {
            self.check_delivery(&claim, &outcome).map_err(context)?;
        }
        // A granted request has no handle to drop, so it can outlive its temporary pool.
        let Some(pool) = self.pools.get_mut(&claim.pool) else { return Ok(()) };
        Ok(pool.give_back(&claim.slots, outcome.quarantine.clone()).map_err(context)?)
    }

    pub(crate) fn pool(&mut self, number: u64) -> &mut Slots {
        self.pools.get_mut(&number).expect("a pool's jobs are dropped with it")
    }

    /// Whether to cause `fault`, which happens one time in `odds` if the run includes it.
    pub(crate) fn chance(&mut self, fault: Fault, odds: u32) -> bool {
        self.setup.faults.contains(&fault) && self.rng.u32(..odds) == 0
    }

    /// Makes a pool that is dropped at a random moment, with whatever transfers use it.
    pub(crate) fn temporary_pool(&mut self, slots: u32) -> Result<u64> {
        // A forced mapped lane refuses the caller's memory at a target.
        let may_register = self.setup.is_source || self.setup.way != Way::Mapped;
        let device = self.setup.way.device();
        let pool = if may_register && device.is_none() && self.rng.u32(..3) == 0 {
            Slots::register(&self.engine, slots, Arc::clone(&self.registered))?
        } else {
            Slots::allocate(&self.engine, slots, device)?
        };
        self.last_pool += 1;
        self.pools.insert(self.last_pool, pool);
        self.expiries.push((Instant::now() + spread(&mut self.rng, 0.1, 1500.0), self.last_pool));
        Ok(self.last_pool)
    }

    /// Takes a slot for as many of `keys` as the pool has room for, unless that is none.
    pub(crate) fn claim(&mut self, pool: u64, mut keys: Vec<u64>) -> Result<Option<Claim>> {
        keys.truncate(self.pool(pool).available());
        // The engine sends long runs of slots from the pool itself, and gathers short ones first.
        let consecutive = keys.len() > 4 && self.rng.u32(..3) > 0;
        if consecutive {
            self.pool(pool).sort();
        }
        let mut slots = self.pool(pool).take(keys.len())?;
        if !consecutive && self.rng.bool() {
            self.rng.shuffle(&mut slots);
        }
        Ok((!keys.is_empty()).then_some(Claim { pool, keys, slots }))
    }

    pub(crate) fn request(&mut self, id: &str) -> Request {
        if self.chance(Fault::Abort, 10) {
            self.aborts.push((Instant::now() + spread(&mut self.rng, 0.02, 200.0), id.into()));
        }
        let hurried = self.chance(Fault::Cancel, 8);
        let (least, most) = if hurried { (0.1, 100.0) } else { (500.0, 2500.0) };
        Request::new(id).timeout(spread(&mut self.rng, least, most)).priority(self.rng.i8(-1..=1))
    }

    /// Looks after a transfer until it ends, and may cancel or drop it before then.
    pub(crate) fn watch(&mut self, claim: Claim, handle: Handle) {
        let fault = [Fault::Cancel, Fault::Drop].into_iter().find(|&fault| self.chance(fault, 7));
        let fault = fault.map(|fault| (Instant::now() + spread(&mut self.rng, 0.02, 200.0), fault));
        self.jobs.push(Job { claim, handle, fault });
    }
}
