//! The ledger as OpenTelemetry instruments. Every label comes from a fixed set, or is the rank.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Histogram, Meter};

use super::instruments::{Instrument, Ledger, seconds};
use super::tier_metrics::TierMetrics;
use crate::{Outcome, Phases, Role, Stats, Tally};

const BY_SCOPE: [Instrument<Tally>; 2] = [
    ("kvferry.transfer.blocks", "{block}", "Blocks written or committed", |tally| tally.blocks),
    ("kvferry.transfer.size", "By", "Bytes written or committed", |tally| tally.bytes),
];
const COUNTERS: [Instrument<Stats>; 3] = [
    ("kvferry.transfer.discarded", "By", "Bytes written past a prefix", |now| now.discarded_bytes),
    ("kvferry.telemetry.dropped", "{item}", "Telemetry that was lost", |now| now.dropped_telemetry),
    ("kvferry.engine.stalls", "{stall}", "Stalls of the engine's thread", |now| now.stalls),
];
const GAUGES: [Instrument<Stats>; 6] = [
    ("kvferry.sessions", "{session}", "Sessions with no outcome yet", |now| now.sessions as u64),
    ("kvferry.slots.pinned", "{slot}", "Slots that offers hold", |now| now.pinned_slots as u64),
    ("kvferry.slots.quarantined", "{slot}", "Slots awaiting proof", |now| {
        now.quarantined_slots as u64
    }),
    ("kvferry.requests.waiting", "{request}", "Requests with no offer", |now| {
        now.waiting_requests as u64
    }),
    ("kvferry.hints.unused", "{hint}", "Hints with no delivery yet", |now| now.unused_hints as u64),
    ("kvferry.peers", "{connection}", "Open connections", |now| now.peers as u64),
];

pub(super) struct Metrics {
    sessions: Histogram<f64>,
    phases: Histogram<f64>,
    tiers: Option<TierMetrics>,
    rank: KeyValue,
}

impl Metrics {
    pub(super) fn new(meter: &Meter, ledger: &Ledger, rank: KeyValue) -> Self {
        for (name, unit, description, read) in BY_SCOPE {
            let (ledger, rank) = (Arc::clone(ledger), rank.clone());
            let counter =
                meter.u64_observable_counter(name).with_unit(unit).with_description(description);
            let counter = counter.with_callback(move |counter| {
                let Some(now) = ledger() else { return };
                for (role, tally) in [
                    (Role::Source, now.source_write),
                    (Role::Target, now.remote_deliver),
                    (Role::Fetch, now.remote_fetch),
                ] {
                    counter.observe(read(&tally), &[scope(role), rank.clone()]);
                }
            });
            counter.build();
        }
        let reading = |read: fn(&Stats) -> u64| {
            let (ledger, rank) = (Arc::clone(ledger), [rank.clone()]);
            move |instrument: &dyn opentelemetry::metrics::AsyncInstrument<u64>| {
                ledger().inspect(|now| instrument.observe(read(now), &rank));
            }
        };
        for (name, unit, description, read) in COUNTERS {
            let counter = meter.u64_observable_counter(name).with_unit(unit);
            counter.with_description(description).with_callback(reading(read)).build();
        }
        for (name, unit, description, read) in GAUGES {
            let gauge = meter.u64_observable_gauge(name).with_unit(unit);
            gauge.with_description(description).with_callback(reading(read)).build();
        }
        let histogram = |name, description| seconds(meter, name, description);
        Self {
            tiers: TierMetrics::new(meter, ledger, &rank),
            sessions: histogram(
                "kvferry.session.duration",
                "From a session's start to its outcome",
            ),
            phases: histogram("kvferry.phase.duration", "One phase of a session"),
            rank,
        }
    }

    pub(super) fn record(&self, outcome: &Outcome) {
        self.tiers.iter().zip(outcome.store()).for_each(|(tiers, store)| tiers.record(store));
        let status = KeyValue::new("kvferry.status", outcome.status.to_string());
        let mut labels =
            [scope(outcome.role), self.rank.clone(), status, KeyValue::new("kvferry.phase", "")];
        self.sessions.record(outcome.duration.as_secs_f64(), &labels[..3]);
        for (phase, time) in Phases::NAMES.into_iter().zip(outcome.phases.intervals()) {
            labels[3].value = phase.into();
            time.inspect(|time| self.phases.record(time.as_secs_f64(), &labels));
        }
    }
}

fn scope(role: Role) -> KeyValue {
    KeyValue::new(
        "kvferry.scope",
        match role {
            Role::Source => "source_write",
            Role::Deposit => "deposit",
            Role::Fetch => "remote_fetch",
            _ => "remote_deliver",
        },
    )
}
