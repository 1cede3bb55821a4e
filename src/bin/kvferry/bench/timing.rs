//! The two ranks' loops: one request at a time, or many at once.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use kvferry::{Engine, Group, Outcome, Pool, Request, Transfer};

use super::work::{SOURCE, TARGET, Work};
use crate::Failure;

/// An engine, its pool, and the addresses of the source's and the target's.
pub(super) type End = (Engine, Pool, Vec<SocketAddr>);

const BULK: &str = "bulk";
/// A source that polls has this long to make its next offer. If it needs more, that is timed too.
const PAUSE: Duration = Duration::from_micros(50);

/// What the target has measured.
pub(super) struct Timed {
    /// Microseconds for each end and request.
    pub(super) times: Vec<Vec<f64>>,
    /// With many in flight, how long all of them took.
    pub(super) whole: Option<Duration>,
    pub(super) last: Outcome,
    /// Bytes of the `llama` requests that ran meanwhile. The last may end after the timed ones.
    pub(super) bulk_bytes: u64,
}

pub(super) fn serve(work: &Work, group: &mut Group, ends: &[End]) -> Result<(), Failure> {
    ends.iter().try_for_each(|(_, pool, _)| work.fill(pool, SOURCE))?;
    let (engine, pool, _) = &ends[0];
    if work.has_bulk {
        let pool = pool.clone();
        // A grant that is refused fails the target's request, which says why.
        engine.set_pin_provider(move |request| drop(request.grant(Work::bulk(&pool), drop)))?;
    }
    group.barrier()?;
    if work.in_flight > 1 {
        let offer = |request: u64| {
            Ok(engine.offer(request.to_string(), work.blocks(pool, request, SOURCE))?)
        };
        return keep_in_flight(work, 0..work.requests, offer, drop);
    }
    if work.source_polls {
        return serve_by_polling(work, ends);
    }
    for (request, end) in schedule(work, ends.len()) {
        let (engine, pool, _) = &ends[end];
        let offer = engine.offer(request.to_string(), work.blocks(pool, request, SOURCE))?;
        group.barrier()?;
        group.barrier()?;
        // Only one rank of a wider target group runs, so the offer would wait for the others.
        if work.target_tp > 1 {
            offer.cancel();
        }
        offer.wait();
    }
    Ok(())
}

/// The source never blocks, as NIXL's does not, so the two ranks meet at no barrier.
fn serve_by_polling(work: &Work, ends: &[End]) -> Result<(), Failure> {
    for (request, end) in schedule(work, ends.len()) {
        let (engine, pool, _) = &ends[end];
        let offer = engine.offer(request.to_string(), work.blocks(pool, request, SOURCE))?;
        while !offer.wait_timeout(Duration::ZERO) {
            engine.poll_once();
        }
    }
    Ok(())
}

pub(super) fn time(work: &Work, group: &mut Group, ends: &[End]) -> Result<Timed, Failure> {
    for (engine, pool, addresses) in ends {
        engine.hint("0", &addresses[..1])?;
        work.fill(pool, TARGET)?;
    }
    group.barrier()?;
    if work.in_flight > 1 {
        return time_many(work, &ends[0]);
    }
    let timing = AtomicBool::new(work.has_bulk);
    thread::scope(|scope| {
        let bulk = scope.spawn(|| stream_bulk(&ends[0], &timing));
        let timed = time_each(work, group, ends);
        timing.store(false, Relaxed);
        let bulk_bytes = bulk.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok(Timed { bulk_bytes: bulk_bytes?, ..timed? })
    })
}

fn time_each(work: &Work, group: &mut Group, ends: &[End]) -> Result<Timed, Failure> {
    let (mut times, mut last) = (vec![Vec::new(); ends.len()], None);
    for (request, end) in schedule(work, ends.len()) {
        let (engine, pool, addresses) = &ends[end];
        let (id, blocks) = (request.to_string(), work.blocks(pool, request, TARGET));
        engine.hint(&id, &addresses[..1])?;
        let id = Request::new(id).priority(work.has_bulk.into());
        if work.source_polls {
            let paused = Instant::now();
            while paused.elapsed() < PAUSE {
                engine.poll_once();
            }
        } else {
            group.barrier()?;
        }
        let started = Instant::now();
        let outcome = engine.deliver(id, blocks)?.wait();
        let time = started.elapsed().as_secs_f64() * 1e6;
        times[end].extend((request >= work.warm_ups).then_some(time));
        if work.source_polls && work.target_tp > 1 {
            // The source is waiting for an offer that the other ranks will never claim.
            engine.hint(&outcome.request_id, &addresses[..1])?;
            engine.abort(&outcome.request_id)?;
        }
        last = Some(succeeded(outcome)?);
        if !work.source_polls {
            group.barrier()?;
        }
    }
    Ok(Timed { times, whole: None, last: last.ok_or_else(none_timed)?, bulk_bytes: 0 })
}

/// The source's offers, and the hints, are included in the time.
fn time_many(work: &Work, (engine, pool, addresses): &End) -> Result<Timed, Failure> {
    let deliver = |request: u64| {
        let id = request.to_string();
        engine.hint(&id, &addresses[..1])?;
        Ok(engine.deliver(id, work.blocks(pool, request, TARGET))?)
    };
    keep_in_flight(work, 0..work.warm_ups, deliver, drop)?;
    let (mut times, mut last, started) = (Vec::new(), None, Instant::now());
    keep_in_flight(work, work.warm_ups..work.requests, deliver, |outcome| {
        times.push(outcome.duration.as_secs_f64() * 1e6);
        last = Some(outcome);
    })?;
    let whole = Some(started.elapsed());
    Ok(Timed { times: vec![times], whole, last: last.ok_or_else(none_timed)?, bulk_bytes: 0 })
}

fn keep_in_flight(
    work: &Work,
    requests: Range<u64>,
    submit: impl Fn(u64) -> Result<Transfer, Failure>,
    mut ended: impl FnMut(Outcome),
) -> Result<(), Failure> {
    let mut running = VecDeque::new();
    for request in requests.clone() {
        let submitted = request + running.len() as u64;
        for next in submitted..requests.end.min(request + u64::from(work.in_flight)) {
            running.push_back(submit(next)?);
        }
        ended(succeeded(running.pop_front().ok_or_else(none_timed)?.wait())?);
    }
    Ok(())
}

/// Keeps one `llama` request running, and returns the bytes that they moved.
fn stream_bulk((engine, pool, addresses): &End, timing: &AtomicBool) -> Result<u64, Failure> {
    let mut bytes = 0;
    while timing.load(Relaxed) {
        engine.hint(BULK, &addresses[..1])?;
        bytes += succeeded(engine.deliver(BULK, Work::bulk(pool))?.wait())?.bytes;
    }
    Ok(bytes)
}

/// Each request on each of the `ends`, which take turns to go first.
fn schedule(work: &Work, ends: usize) -> impl Iterator<Item = (u64, usize)> {
    let turns =
        move |request| (0..ends).map(move |turn| (request, (turn + request as usize) % ends));
    (0..work.requests).flat_map(turns)
}

fn succeeded(outcome: Outcome) -> Result<Outcome, Failure> {
    match &outcome.cause {
        Some(cause) => {
            Err(Failure::Transfer(format!("request {} failed: {cause}", outcome.request_id)))
        }
        None => Ok(outcome),
    }
}

fn none_timed() -> Failure {
    Failure::Input("time at least one request".into())
}
