//! An engine with a small pool, for tests that reach inside it.

use std::sync::Arc;
use std::time::Duration;

use super::Handle;
use super::RequestOptions;
use super::Settings;
use super::Submitted;
use crate::credentials::{Credentials, CurrentCredentials};
use crate::formatter::BlockTable;
use crate::formatter::layout::{arrange, planes};
use crate::pool::PoolCore;
use crate::{Authentication, Lane, Model, Outcome, Parallelism, PoolSpec, Transport};

pub(super) const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Rank(pub(super) Handle, pub(super) Arc<PoolCore>);

impl Rank {
    pub(super) fn start(transport: Transport, lane: Lane) -> Self {
        Self::with_model(Model::load("tiny", None).unwrap(), transport, lane)
    }

    pub(super) fn with_model(model: Model, transport: Transport, lane: Lane) -> Self {
        let model = Arc::new(model);
        let shard = Parallelism::default().shard(&model, 0).unwrap();
        let spec = PoolSpec::new(4, 16);
        let (planes, len) =
            (planes(&model, &shard, &spec).unwrap(), spec.bytes(&model, &shard).unwrap());
        let (handle, _thread) = Handle::start(Settings {
            model: Arc::clone(&model),
            shard: shard.clone(),
            listen: ([127, 0, 0, 1], 0).into(),
            advertise: None,
            ports: None,
            credentials: Arc::new(CurrentCredentials::new(Credentials {
                authentication: Authentication::Loopback,
                tls: None,
            })),
            transport: Some(transport),
            lane: Some(lane),
            checksums: false,
            progress: crate::Progress::Thread,
            timeout: PATIENCE,
            max_sessions: 16,
            copy_threads: 1,
            tcp_streams: 1,
            serves_a_gpu: false,
            copy_options: Default::default(),
            net_options: Default::default(),
            cpus: Vec::new(),
            trace_level: crate::trace::TraceLevel::Off,
            observer: None,
            locator: None,
            permit: crate::test_permits().0,
            confine_permit: crate::test_permits().1,
        })
        .unwrap();
        let region = handle.allocate(len, None).unwrap();
        let base = region.spans()[0].start.addr().get() as u64;
        let addresses: Vec<_> = planes.iter().map(|plane| base + plane.offset).collect();
        let arranged = arrange(
            (&model, &shard),
            &spec,
            &planes,
            &addresses,
            std::slice::from_ref(&(base..base + len)),
        )
        .unwrap();
        let pool = handle.pool(arranged.layout, arranged.aliases, region);
        Self(handle, pool)
    }

    pub(super) fn offer(&self, id: &str, slot: u32) -> Submitted {
        self.offer_with(id, slot, Vec::new())
    }

    pub(super) fn offer_with(&self, id: &str, slot: u32, payload: Vec<u8>) -> Submitted {
        let pins = Handle::pin(&self.1, &table(slot), None).unwrap();
        self.0.offer(options(id), None, (Arc::new(table(slot)), pins), Some(payload)).unwrap()
    }

    pub(super) fn deliver(&self, id: &str, slot: u32, source: &Self) -> Submitted {
        self.0.hint(id, [source.0.address().into()].into()).unwrap();
        self.0.deliver(options(id), &self.1, table(slot)).unwrap()
    }
}

pub(super) fn options(id: &str) -> RequestOptions {
    RequestOptions { request_id: id.into(), ..RequestOptions::default() }
}

pub(super) fn table(slot: u32) -> BlockTable {
    let keys = [slot.to_be_bytes()].into_iter().collect();
    BlockTable {
        keys,
        key_tokens: 16,
        tokens: 0..16,
        slots: [Some([slot][..].into())].into(),
        windows_from: 0,
    }
}

pub(super) fn outcome(session: &Submitted) -> Outcome {
    session.completion.outcome.wait(Some(PATIENCE));
    session.completion.outcome.take().unwrap()
}
