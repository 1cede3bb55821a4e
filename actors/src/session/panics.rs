//! A panic in a session fails that session only. Two request ids cause one, in tests alone.

use std::sync::Arc;
use std::time::Duration;

use super::{Handle, Label, Settings, Submitted};
use crate::formatter::BlockTable;
use crate::formatter::layout::{arrange, planes};
use crate::pool::PoolCore;
use crate::{Admission, Cause, Lane, Model, Outcome, Parallelism, PoolSpec, Transport};

const PATIENCE: Duration = Duration::from_secs(60);

struct Rank(Handle, Arc<PoolCore>);

impl Rank {
    fn start(transport: Transport, lane: Lane) -> Self {
        let model = Arc::new(Model::load("tiny", None).unwrap());
        let shard = Parallelism::default().shard(&model, 0).unwrap();
        let spec = PoolSpec::new(4, 16);
        let (planes, len) =
            (planes(&model, &shard, &spec).unwrap(), spec.bytes(&model, &shard).unwrap());
        let (handle, _thread) = Handle::start(Settings {
            model: Arc::clone(&model),
            shard,
            listen: ([127, 0, 0, 1], 0).into(),
            admission: Admission::Loopback,
            transport: Some(transport),
            lane: Some(lane),
            checksums: false,
            timeout: PATIENCE,
            max_sessions: 16,
            copy_threads: 1,
            net_devices: None,
            cpus: Vec::new(),
            trace_level: crate::trace::TraceLevel::Off,
            observer: None,
            permit: crate::test_permit(),
        })
        .unwrap();
        let region = handle.allocate(len, None).unwrap();
        let base = region.spans()[0].start.addr().get() as u64;
        let addresses: Vec<_> = planes.iter().map(|plane| base + plane.offset).collect();
        let arranged = arrange(&model, &spec, &planes, &addresses, Some(base..base + len)).unwrap();
        let pool = handle.pool(arranged.layout, region);
        Self(handle, pool)
    }

    fn offer(&self, id: &str, slot: u32) -> Submitted {
        let pins = Handle::pin(&self.1, &table(slot), None).unwrap();
        self.0.offer(label(id), None, (Arc::new(table(slot)), pins), Some(Vec::new())).unwrap()
    }

    fn deliver(&self, id: &str, slot: u32, source: &Self) -> Submitted {
        self.0
            .deliver(label(id), Some(self.0.hint(&[source.0.address()])), &self.1, table(slot))
            .unwrap()
    }
}

fn label(id: &str) -> Label {
    Label { request_id: id.into(), ..Label::default() }
}

fn table(slot: u32) -> BlockTable {
    let keys = [slot.to_be_bytes()].into_iter().collect();
    BlockTable { keys, key_tokens: 16, tokens: 0..16, slots: vec![Some(vec![slot])] }
}

fn outcome(session: &Submitted) -> Outcome {
    session.outcome.wait(Some(PATIENCE));
    session.outcome.take().unwrap()
}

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
