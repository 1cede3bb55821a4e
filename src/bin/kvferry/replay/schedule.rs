//! When each request starts.
//!
//! Every rank admits requests in the same order, so the oldest unfinished one always has slots at
//! both ends, and neither can wait for the other for ever.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use kvferry::Group;
use signal_hook::consts::SIGINT;
use signal_hook::flag;

use super::job::Job;
use super::slots::{Admitted, Slots};
use crate::Failure;
use crate::failure::say;

/// How soon an open loop that is waiting notices Ctrl-C.
const POLL: Duration = Duration::from_millis(50);

/// Whether Ctrl-C has been pressed. A second one ends the process.
pub(super) struct Interruption(Arc<AtomicBool>);

impl Interruption {
    pub(super) fn catch() -> Result<Self, Failure> {
        let pressed = Arc::default();
        flag::register_conditional_default(SIGINT, Arc::clone(&pressed))
            .and_then(|_| flag::register(SIGINT, Arc::clone(&pressed)))
            .map_err(kvferry::Error::System)?;
        Ok(Self(pressed))
    }

    fn has_come(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// The same moment on every rank.
pub(super) fn common_origin(group: &mut Group) -> Result<Instant, Failure> {
    let now = Instant::now();
    let own = group.clock().at(now);
    let latest = group.all_gather(&own)?.into_iter().fold(own, Ord::max);
    Ok(now + latest.duration_since(own).unwrap_or_default())
}

/// Calls `before` and `work` for each request, and gives each result to `take`. In an open loop, the
/// work of each has a thread of its own. After Ctrl-C, the ranks of `group` stop at the same request.
/// Returns how many were played.
pub(super) fn play<T: Send>(
    (job, slots, origin): (&Job<'_>, &Slots<'_>, Instant),
    (interruption, mut group): (&Interruption, Option<&mut Group>),
    mut before: impl FnMut(usize) -> Result<(), Failure>,
    work: impl Fn(&Admitted<'_>) -> Result<T, Failure> + Sync,
    mut take: impl FnMut(T),
) -> Result<usize, Failure> {
    let speaks = group.as_ref().is_none_or(|group| group.rank() == 0);
    let mut highest = |own: usize| -> Result<usize, Failure> {
        let all = group.as_mut().map(|group| group.all_gather(&own)).transpose()?;
        Ok(all.into_iter().flatten().fold(own, usize::max))
    };
    let work = |request: Admitted<'_>| {
        let result = work(&request)?;
        slots.release(request).map(|()| result)
    };
    let admit = |index, arrival| slots.admit(index, arrival).expect("only this thread takes slots");
    if job.args.speed.is_none() {
        for index in 0..job.requests.len() {
            // A request arrives once every rank has finished the previous one.
            if highest(interruption.has_come().into())? > 0 {
                return Ok(index);
            }
            before(index)?;
            take(work(admit(index, Instant::now()))?);
        }
        return Ok(job.requests.len());
    }
    thread::scope(|scope| {
        let (finish, finished) = mpsc::channel::<Result<T, Failure>>();
        // Each rank says once how far it has come, and those that are behind then catch up.
        let (mut index, mut agreed) = (0, None);
        loop {
            if agreed.is_none() && (index == job.requests.len() || interruption.has_come()) {
                if speaks && interruption.has_come() {
                    say("finishing the requests that are under way; press Ctrl-C again to quit");
                }
                agreed = Some(highest(index)?);
            }
            if agreed == Some(index) {
                drop(finish);
                finished.into_iter().try_for_each(|result| result.map(&mut take))?;
                return Ok(index);
            }
            let due = origin + job.requests[index].arrival;
            let left = match slots.has_room_for(index) {
                true => due.saturating_duration_since(Instant::now()),
                false => POLL,
            };
            if let Ok(result) = finished.recv_timeout(left.min(POLL)) {
                take(result?);
            } else if left.is_zero() {
                before(index)?;
                let (request, finish, work) = (admit(index, due), finish.clone(), &work);
                let thread =
                    thread::Builder::new().spawn_scoped(scope, move || finish.send(work(request)));
                thread.map_err(kvferry::Error::System)?;
                index += 1;
            }
        }
    })
}
