//! A prefill rank: fills its cache, and offers it.

use std::ops::Range;

use kvferry::{Error, Pool};

use super::Fault;
use super::job::{Placement, Rank, payload};
use super::report::Session;
use crate::{Failure, cache};

pub(super) fn prepare(own: &Rank<'_>) -> Result<(), Error> {
    if own.job.args.stage != Some(Fault::FailedPin) {
        return Ok(());
    }
    own.engine.set_pin_provider(|request| request.refuse("injected: the blocks were evicted"))
}

pub(super) fn serve(own: &mut Rank<'_>, wave: Range<u32>) -> Result<Vec<Session>, Failure> {
    let (job, tokens) = (own.job, own.job.source_tokens());
    let (mut offers, mut stalled) = (Vec::new(), Vec::new());
    for (request, placements) in own.assign_slots(wave) {
        for placement in &placements {
            for (index, &slot) in placement.slots_for(tokens, job).iter().enumerate() {
                let contents = placement.contents(job, request, index);
                cache::fill(&own.pool, placement.component.name(), slot, &contents)?;
            }
        }
        let blocks = own.blocks(request, tokens, &placements).payload(payload(request));
        match job.args.stage {
            Some(Fault::FailedPin) => continue,
            Some(Fault::Deadline | Fault::Cancel) => {
                let mut stream = own.engine.stream(job.request_id(request), blocks)?;
                stream.ready(0..job.model.layers(), tokens / 2)?;
                stalled.push((request, stream));
                continue;
            }
            Some(Fault::Corrupt) => flip_a_bit(&own.pool, &placements)?,
            None => {}
        }
        offers.push((request, own.engine.offer(job.request_id(request), blocks)?));
    }
    own.world.barrier()?;
    // Decode's deliveries end between these two, after which nothing will claim an offer.
    own.world.barrier()?;
    offers.extend(stalled.into_iter().map(|(request, stream)| (request, stream.cancel())));
    let ended = offers.into_iter().map(|(request, offer)| {
        if !offer.wait_timeout(std::time::Duration::from_secs(2)) {
            offer.cancel();
        }
        Session::new(request, own.side, &offer.wait())
    });
    Ok(ended.collect())
}

/// The first byte of the first live row of the first plane that this rank holds.
fn flip_a_bit(pool: &Pool, placements: &[Placement<'_>]) -> Result<(), Error> {
    let Some(plane) = pool.planes().first() else { return Ok(()) };
    for placement in placements.iter().filter(|placed| placed.component.name() == plane.component) {
        let at = u64::from(placement.live.start % plane.rows) * plane.strides.token;
        let mut slot = pool.write(&plane.component, placement.slots[0])?;
        slot.plane_mut(plane.layer, plane.part.name())?[at as usize] ^= 1;
    }
    Ok(())
}
