//! Fills the dataclasses of `kvferry.results`.

use kvferry::{
    EngineHealth, EventBatch, Holder, Lookup, Outcome, Phases, Stats, StoreChange, StoreEvent,
    StoreStats, Tally, Traffic,
};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyTuple};

type Object<'py> = PyResult<Bound<'py, PyAny>>;

/// Calls a class of `kvferry.results` with keywords.
macro_rules! record {
    ($py:expr, $class:literal, { $($field:ident: $value:expr),* $(,)? }) => {{
        let fields = PyDict::new($py);
        $(fields.set_item(pyo3::intern!($py, stringify!($field)), $value)?;)*
        $py.import(pyo3::intern!($py, "kvferry.results"))?.getattr($class)?.call((), Some(&fields))
    }};
}

pub(crate) fn outcome<'py>(py: Python<'py>, it: &Outcome) -> Object<'py> {
    let phases = Phases::NAMES.into_iter().zip(it.phases.intervals());
    let phases = phases.filter_map(|(name, time)| Some((name, time?.as_secs_f64())));
    let transmissions = it.transmissions.iter().map(|it| {
        record!(py, "Transmission", {
            peer: it.peer.to_string(),
            peer_rank: it.peer_rank,
            transport: it.transport.to_string(),
            route: &it.route,
            lane: it.lane.to_string(),
            blocks: it.blocks,
            bytes: it.bytes,
        })
    });
    record!(py, "Outcome", {
        request_id: &it.request_id,
        status: it.status.to_string(),
        cause: it.cause.as_ref().map(|cause| cause.name()),
        reason: it.cause.as_ref().map(ToString::to_string),
        requested_blocks: it.requested_blocks,
        committed_blocks: it.committed_blocks,
        usable_tokens: it.usable_tokens,
        payload: PyBytes::new(py, &it.payload),
        bytes: it.bytes,
        quarantined: it.quarantine.is_some(),
        seconds: it.duration.as_secs_f64(),
        moving_seconds: it.moving_time.as_secs_f64(),
        phases: phases.into_py_dict(py)?,
        transmissions: PyTuple::new(py, transmissions.collect::<PyResult<Vec<_>>>()?)?,
    })
}

pub(crate) fn stats<'py>(py: Python<'py>, it: &Stats) -> Object<'py> {
    let tally = |it: &Tally| -> Object<'py> {
        record!(py, "Traffic", { blocks: it.blocks, bytes: it.bytes, seconds: it.moving_time.as_secs_f64() })
    };
    record!(py, "Stats", {
        source_write: tally(&it.source_write)?,
        remote_deliver: tally(&it.remote_deliver)?,
        remote_fetch: tally(&it.remote_fetch)?,
        discarded_bytes: it.discarded_bytes,
        store: store(py, &it.store)?,
        sessions: it.sessions,
        unused_hints: it.unused_hints,
        pinned_slots: it.pinned_slots,
        waiting_requests: it.waiting_requests,
        peers: it.peers,
        quarantined_slots: it.quarantined_slots,
        dropped_telemetry: it.dropped_telemetry,
        stalls: it.stalls,
        directory_entries: it.directory_entries,
        directory_failures: it.directory_failures,
        oldest_quarantine: it.oldest_quarantine.as_secs_f64(),
        lost_peers: it.lost_peers,
        failed_dials: it.failed_dials,
        refused_handshakes: it.refused_handshakes().into_py_dict(py)?,
        fallbacks: it.fallbacks().into_py_dict(py)?,
        credential_reloads: it.credential_reloads,
        credentials_are_stale: it.credentials_are_stale,
    })
}

pub(crate) fn health(py: Python<'_>, it: EngineHealth) -> Object<'_> {
    record!(py, "Health", { live: it.live, ready: it.ready, state: it.state })
}

pub(crate) fn lookup<'py>(py: Python<'py>, it: &Lookup) -> Object<'py> {
    record!(py, "Lookup", {
        blocks: it.blocks,
        usable_tokens: it.usable_tokens,
        checkpoints: PyTuple::new(py, &it.checkpoints)?,
    })
}

pub(crate) fn event_batch<'py>(py: Python<'py>, it: &EventBatch) -> Object<'py> {
    let event = |StoreEvent { sequence, change, .. }: &StoreEvent| -> Object<'py> {
        let (change, entry) = match change {
            StoreChange::Stored(entry) => ("stored", Some(entry)),
            StoreChange::Removed(entry) => ("removed", Some(entry)),
            _ => ("cleared", None),
        };
        record!(py, "StoreEvent", {
            sequence: sequence,
            change: change,
            tier: entry.map(|it| it.tier().to_string()),
            key: entry.and_then(|it| it.key()),
            digest: entry.map(|it| it.digest()),
            parent: entry.and_then(|it| it.parent()),
            tokens: entry.map(|it| it.tokens()),
            checkpoint: entry.and_then(|it| it.checkpoint()),
        })
    };
    let events = it.events.iter().map(event).collect::<PyResult<Vec<_>>>()?;
    record!(py, "EventBatch", { events: events, is_snapshot: it.is_snapshot })
}

pub(crate) fn holder<'py>(py: Python<'py>, it: &Holder) -> Object<'py> {
    record!(py, "Holder", {
        group: &it.group,
        sources: Vec::from_iter(it.sources.iter().map(ToString::to_string)),
        blocks: it.blocks,
        usable_blocks: it.usable_blocks,
    })
}

fn store<'py>(py: Python<'py>, it: &StoreStats) -> Object<'py> {
    let traffic = |it: Traffic| -> Object<'py> {
        record!(py, "Traffic", { blocks: it.blocks, bytes: it.bytes, seconds: it.time.as_secs_f64() })
    };
    let tiers = PyDict::new(py);
    for (name, it) in it.tiers() {
        let tier = record!(py, "TierStats", {
            capacity_blocks: it.capacity_blocks,
            blocks: it.blocks,
            checkpoint_blocks: it.checkpoint_blocks,
            hits: it.hits,
            evictions: it.evictions,
            lost: it.lost,
            read: traffic(it.read)?,
            written: traffic(it.written)?,
        });
        tiers.set_item(name.to_string(), tier?)?;
    }
    record!(py, "StoreStats", {
        misses: it.misses,
        deposit: traffic(it.deposit)?,
        delivery: traffic(it.delivery)?,
        promotion: traffic(it.promotion)?,
        demotion: traffic(it.demotion)?,
        write_behind: traffic(it.write_behind)?,
        checkpoint_deposit: traffic(it.checkpoint_deposit)?,
        checkpoint_delivery: traffic(it.checkpoint_delivery)?,
        tiers: tiers,
    })
}
