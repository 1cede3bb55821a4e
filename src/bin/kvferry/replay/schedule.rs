//! When each request starts.
//!
//! Every rank admits requests in the same order, so the oldest unfinished one always has slots at
//! both ends, and neither can wait for the other for ever.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use kvferry::Group;

use super::job::Job;
use super::slots::{Admitted, Slots};
use crate::Failure;

/// The same moment on every rank.
pub(super) fn common_origin(group: &mut Group) -> Result<Instant, Failure> {
    let now = Instant::now();
    let own = group.clock().at(now);
    let latest = group.all_gather(&own)?.into_iter().fold(own, Ord::max);
    Ok(now + latest.duration_since(own).unwrap_or_default())
}

/// Calls `before` and `work` for each request, and gives each result to `take`. In an open loop, the
/// work of each has a thread of its own.
pub(super) fn play<T: Send>(
    (job, slots, origin): (&Job<'_>, &Slots<'_>, Instant),
    mut before: impl FnMut(usize) -> Result<(), Failure>,
    work: impl Fn(&Admitted<'_>) -> Result<T, Failure> + Sync,
    mut take: impl FnMut(T),
) -> Result<(), Failure> {
    let work = |request: Admitted<'_>| {
        let result = work(&request)?;
        slots.release(request).map(|()| result)
    };
    let admit = |index, arrival| slots.admit(index, arrival).expect("only this thread takes slots");
    if job.args.speed.is_none() {
        return (0..job.requests.len()).try_for_each(|index| {
            before(index).and_then(|()| work(admit(index, Instant::now())).map(&mut take))
        });
    }
    thread::scope(|scope| {
        let (finish, finished) = mpsc::channel::<Result<T, Failure>>();
        for (index, request) in job.requests.iter().enumerate() {
            let due = origin + request.arrival;
            loop {
                let has_room = slots.has_room_for(index);
                let left = if has_room {
                    due.saturating_duration_since(Instant::now())
                } else {
                    Duration::MAX
                };
                let Ok(result) = finished.recv_timeout(left) else { break };
                take(result?);
            }
            before(index)?;
            let (request, finish, work) = (admit(index, due), finish.clone(), &work);
            let thread =
                thread::Builder::new().spawn_scoped(scope, move || finish.send(work(request)));
            thread.map_err(kvferry::Error::System)?;
        }
        drop(finish);
        finished.into_iter().try_for_each(|result| result.map(&mut take))
    })
}
