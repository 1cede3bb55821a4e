//! A panic in a session fails that session only. Three request ids cause one, in tests alone.

use std::sync::{Arc, Barrier};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::test_rank::{PATIENCE, Rank, outcome};
use crate::{Cause, Component, Dtype, Lane, Model, Outcome, Transport};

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
        [source, target].iter().for_each(|rank| _ = rank.0.shutdown(Duration::ZERO));
    }
}

/// Holds an engine's thread from its first meeting at the barrier to its second.
struct Hold(Barrier);

impl Wake for Hold {
    fn wake(self: Arc<Self>) {
        self.0.wait();
        self.0.wait();
    }
}

#[test]
fn a_source_that_panics_stops_its_reads_before_it_releases_its_pins() {
    let model = Model::new("m", 1, [Component::attention(0..1, 4, 128, Dtype::Bf16)]).unwrap();
    let [source, target] =
        [(); 2].map(|()| Rank::with_model(model.clone(), Transport::Ucx, Lane::Packed));
    let _deliveries = [("filler", 0), ("panic in mid-transfer", 1), ("fence", 2)]
        .map(|(id, slot)| target.deliver(id, slot, &source));
    assert_eq!(outcome(&source.offer("fence", 2)).cause, None);
    let (hold, unclaimed) = (Arc::new(Hold(Barrier::new(2))), target.offer("unclaimed", 3));
    unclaimed.completion.outcome.wake_when_set(Waker::from(Arc::clone(&hold)));
    unclaimed.cancel();
    hold.0.wait();

    // The payload fills UCX's queue, so the next chunk waits there to be read from the pool.
    let filler = source.offer_with("filler", 0, vec![0; 8 << 20]);
    assert_eq!(outcome(&source.offer("panic in mid-transfer", 1)).committed_blocks, 0);
    assert_eq!(Arc::strong_count(&source.1.region), 1, "a chunk still points into the pool");
    hold.0.wait();
    assert_eq!(outcome(&filler).cause, None);
    [source, target].iter().for_each(|rank| _ = rank.0.shutdown(Duration::ZERO));
}
