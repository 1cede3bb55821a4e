//! Fills the dataclasses of `kvferry.results`.

use kvferry::{Outcome, Phases, Stats, StoreStats, Tally, Traffic};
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
        tiers: tiers,
    })
}
