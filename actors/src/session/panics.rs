//! A panic in a session fails that session only. Two request ids cause one, in tests alone.

use std::time::Duration;

use super::test_rank::{PATIENCE, Rank, outcome};
use crate::{Cause, Lane, Outcome, Transport};

fn assert_panicked(outcome: &Outcome) {
    let panicked = matches!(&outcome.cause, Some(Cause::Internal(why)) if why.contains("panicked"));
    assert!(panicked && outcome.committed_blocks == 0, "{outcome:?}");
}

#[test]
fn a_panic_fails_its_session_and_no_other() {
    for (transport, lane) in [(Transport::Tcp, Lane::Packed), (Transport::Ucx, Lane::Mapped)] {
        let [source, target] = [(); 2].map(|()| Rank::start(transport, lane));
        let bystander = target.deliver("bystander", 0, &source);

        let offer = source.offer("panic at the source", 1);
        let delivery = outcome(&target.deliver("panic at the source", 1, &source));
        assert_panicked(&delivery);
        assert_panicked(&outcome(&offer));
        assert_eq!(source.0.stats().pinned_slots, 0);
        if let Some(quarantine) = delivery.quarantine {
            assert!(quarantine.lifted.wait(Some(PATIENCE)));
        }

        // Its request has gone out, so its slot comes back only once the source has stopped (S3).
        let delivery = outcome(&target.deliver("panic at the target", 2, &source));
        assert_panicked(&delivery);
        assert!(delivery.quarantine.is_none_or(|held| held.lifted.wait(Some(PATIENCE))));
        assert!(target.1.lease_slot(0, 2, crate::pool::Access::Write).is_ok());

        let offer = source.offer("bystander", 0);
        assert_eq!([outcome(&bystander).cause, outcome(&offer).cause], [None, None]);
        assert_eq!([&source, &target].map(|rank| rank.0.stats().sessions), [0, 0]);
        [source, target].iter().for_each(|rank| rank.0.shutdown(Duration::ZERO));
    }
}
