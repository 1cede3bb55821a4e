//! A decode rank: poisons its pool, has the requests delivered, and checks every slot.

use std::ops::Range;
use std::time::Duration;

use kvferry::{Cause, Error, Outcome, Request, RequestSpan, Status};

use super::Fault;
use super::job::{Placement, Rank, payload};
use super::report::Session;
use crate::{Failure, cache};

/// How long a staged stall lasts.
const STALL: Duration = Duration::from_secs(1);

pub(super) fn receive(own: &mut Rank<'_>, wave: Range<u32>) -> Result<Vec<Session>, Failure> {
    let (job, assigned) = (own.job, own.assign_slots(wave));
    let source_groups = job.prefill.dp_groups();
    // One rank starts each request's trace, and the others join it.
    let first = own.peers.rank() == 0;
    let [outer, state] =
        ["TRACEPARENT", "TRACESTATE"].map(|it| std::env::var(it).unwrap_or_default());
    let traced = |request, parent: &str| {
        Request::new(job.request_id(request)).traceparent(parent).tracestate(&state)
    };
    let root = |request| own.engine.trace_request(traced(request, &outer));
    let roots: Vec<_> =
        assigned.iter().filter(|_| first).map(|(request, _)| root(*request)).collect();
    let parents = roots.iter().map(|root| root.as_ref().map(RequestSpan::traceparent));
    let parents = own.peers.broadcast(first.then(|| parents.collect::<Vec<_>>()))?;
    for (request, _) in &assigned {
        let group = &source_groups[*request as usize % source_groups.len()];
        let sources: Vec<_> = group.iter().map(|&rank| own.addresses[rank as usize]).collect();
        own.engine.hint(&job.request_id(*request), &sources)?;
    }
    for component in job.model.components() {
        for slot in 0..job.slots(own.side, component) {
            cache::fill(&own.pool, component.name(), slot, cache::POISONED)?;
        }
    }
    own.world.barrier()?;

    let mut transfers = Vec::new();
    for ((request, placements), parent) in assigned.iter().zip(parents) {
        let id = traced(*request, &parent.unwrap_or_default());
        let id = if job.args.stage == Some(Fault::Deadline) { id.timeout(STALL) } else { id };
        let blocks = own.blocks(*request, job.args.shape.tokens, placements);
        transfers.push(own.engine.deliver(id, blocks)?);
    }
    if job.args.stage == Some(Fault::Cancel) && !transfers.iter().all(|t| t.wait_timeout(STALL)) {
        transfers.iter().for_each(|transfer| transfer.cancel());
    }
    let outcomes: Vec<_> = transfers.into_iter().map(|transfer| transfer.wait()).collect();
    own.world.barrier()?;
    drop(roots);

    let (mut sessions, stray) = (Vec::new(), find_stray_write(own, &assigned)?);
    for ((request, placements), outcome) in assigned.iter().zip(&outcomes) {
        if outcome.quarantine.as_ref().is_some_and(|held| !held.wait_timeout(job.timeout())) {
            return Err(Failure::Transfer(
                "a source stalled, and holds slots in quarantine".into(),
            ));
        }
        let mut session = Session::new(*request, own.side, outcome);
        session.usable_tokens = own.peers.agree_on_prefix(outcome.usable_tokens)?;
        check(own, placements, outcome, &mut session)?;
        session.fault = session.fault.or(stray.clone());
        sessions.push(session);
    }
    Ok(sessions)
}

fn check(
    own: &Rank<'_>,
    placements: &[Placement<'_>],
    outcome: &Outcome,
    session: &mut Session,
) -> Result<(), Error> {
    let whole = outcome.status == Status::Success;
    // After any other cause, slots past the prefix may hold a part of their block.
    let untouched = matches!(outcome.cause, Some(Cause::NotFound | Cause::PinFailed(_)));
    let mut poisoned = vec![true; (outcome.requested_blocks - outcome.committed_blocks) as usize];
    for placement in placements {
        let name = placement.component.name();
        let committed = match placement.is_paged() {
            true => outcome.committed_blocks as usize,
            false => usize::from(whole) * placement.slots.len(),
        };
        let (filled, rest) = placement.slots.split_at(committed);
        for (index, &slot) in filled.iter().enumerate() {
            let contents = placement.contents(own.job, session.request, index);
            session.note(cache::find_fault(&own.pool, name, slot, &contents)?);
        }
        for (index, &slot) in rest.iter().enumerate() {
            let fault = cache::find_fault(&own.pool, name, slot, cache::POISONED)?;
            if placement.is_paged() {
                poisoned[index] &= fault.is_none();
            }
            session.note(fault.filter(|_| untouched));
        }
    }
    session.poisoned_blocks = poisoned.into_iter().filter(|&poisoned| poisoned).count() as u32;
    let payload_lost = whole && outcome.bytes > 0 && outcome.payload != payload(session.request);
    session.note(payload_lost.then(|| "the payload is wrong".into()));
    Ok(())
}

/// Checks the slots that no request named.
fn find_stray_write(
    own: &Rank<'_>,
    assigned: &[(u32, Vec<Placement<'_>>)],
) -> Result<Option<String>, Error> {
    for (index, component) in own.job.model.components().iter().enumerate() {
        let mut unused = vec![true; own.job.slots(own.side, component) as usize];
        let named = assigned.iter().flat_map(|(_, placements)| &placements[index].slots);
        named.for_each(|&slot| unused[slot as usize] = false);
        for (slot, _) in (0..).zip(unused).filter(|&(_, unused)| unused) {
            if let fault @ Some(_) =
                cache::find_fault(&own.pool, component.name(), slot, cache::POISONED)?
            {
                return Ok(fault);
            }
        }
    }
    Ok(None)
}
