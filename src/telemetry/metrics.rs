//! The ledger as OpenTelemetry instruments. Every label comes from a fixed set, or is the rank.

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter};

use super::instruments::{Instrument, Ledger, seconds};
use super::tier_metrics::TierMetrics;
use crate::{Cause, EngineHealth, Outcome, Phases, Role, Stats, Tally, Transmission};

const BY_SCOPE: [Instrument<Tally>; 2] = [
    ("kvferry.transfer.blocks", "{block}", "Blocks written or committed", |tally| tally.blocks),
    ("kvferry.transfer.size", "By", "Bytes written or committed", |tally| tally.bytes),
];
const COUNTERS: [Instrument<Stats>; 7] = [
    ("kvferry.transfer.discarded", "By", "Bytes written past a prefix", |now| now.discarded_bytes),
    ("kvferry.telemetry.dropped", "{item}", "Telemetry that was lost", |now| now.dropped_telemetry),
    ("kvferry.engine.stalls", "{stall}", "Stalls of the engine's thread", |now| now.stalls),
    ("kvferry.peers.lost", "{connection}", "Connections that broke", |now| now.lost_peers),
    ("kvferry.dials.failed", "{attempt}", "Dials that found nobody", |now| now.failed_dials),
    ("kvferry.credentials.reloads", "{reload}", "Changed files that were taken", |now| {
        now.credential_reloads
    }),
    ("kvferry.directory.failures", "{call}", "Calls to its server that failed", |now| {
        now.directory_failures
    }),
];
const GAUGES: [Instrument<Stats>; 8] = [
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
    ("kvferry.credentials.stale", "", "1 if their files are unusable", |now| {
        now.credentials_are_stale.into()
    }),
    ("kvferry.directory.entries", "{entry}", "What it lists for the rank", |now| {
        now.directory_entries
    }),
];
const HEALTH: [Instrument<EngineHealth>; 2] = [
    ("kvferry.engine.live", "", "0 if its loop has stalled or failed", |now| now.live.into()),
    ("kvferry.engine.ready", "", "1 if it takes new work", |now| now.ready.into()),
];

/// A name, a unit, a description, a label, and how to read the count of each of that label's values.
type Breakdown = (
    &'static str,
    &'static str,
    &'static str,
    &'static str,
    fn(&Stats) -> Vec<(&'static str, u64)>,
);

const BREAKDOWNS: [Breakdown; 2] = [
    (
        "kvferry.handshakes.refused",
        "{handshake}",
        "Handshakes that failed",
        "kvferry.reason",
        |now| now.refused_handshakes().collect(),
    ),
    ("kvferry.fallbacks", "{peer}", "Peers on a slower path", "kvferry.kind", |now| {
        now.fallbacks().collect()
    }),
];

pub(super) struct Metrics {
    sessions: Histogram<f64>,
    phases: Histogram<f64>,
    outcomes: Counter<u64>,
    loop_delay: Histogram<f64>,
    tiers: Option<TierMetrics>,
    rank: KeyValue,
}

impl Metrics {
    pub(super) fn new(
        meter: &Meter,
        (ledger, health): (&Ledger, impl Fn() -> EngineHealth + Send + Sync + 'static),
        rank: KeyValue,
    ) -> Self {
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
        observe_faults(meter, ledger, &rank);
        let health = Arc::new(health);
        for (name, unit, description, read) in HEALTH {
            let (ledger, health, rank) = (Arc::clone(ledger), Arc::clone(&health), [rank.clone()]);
            let gauge =
                meter.u64_observable_gauge(name).with_unit(unit).with_description(description);
            gauge
                .with_callback(move |it| {
                    _ = ledger().inspect(|_| it.observe(read(&health()), &rank))
                })
                .build();
        }
        let outcomes = meter.u64_counter("kvferry.session.outcomes").with_unit("{session}");
        let histogram = |name, description| seconds(meter, name, description);
        Self {
            tiers: TierMetrics::new(meter, ledger, &rank),
            sessions: histogram(
                "kvferry.session.duration",
                "From a session's start to its outcome",
            ),
            phases: histogram("kvferry.phase.duration", "One phase of a session"),
            outcomes: outcomes.with_description("Sessions that have ended").build(),
            loop_delay: histogram("kvferry.engine.loop_delay", "How late the loop saw a timer"),
            rank,
        }
    }

    pub(super) fn record_loop_delay(&self, delay: Duration) {
        self.loop_delay.record(delay.as_secs_f64(), std::slice::from_ref(&self.rank));
    }

    pub(super) fn record(&self, outcome: &Outcome) {
        self.tiers.iter().zip(outcome.store()).for_each(|(tiers, store)| tiers.record(store));
        let status = KeyValue::new("kvferry.status", outcome.status.to_string());
        let mut labels =
            [scope(outcome.role), self.rank.clone(), status, KeyValue::new("kvferry.phase", "")];
        self.sessions.record(outcome.duration.as_secs_f64(), &labels[..3]);
        let detail = [
            KeyValue::new("kvferry.cause", outcome.cause.as_ref().map_or("none", Cause::name)),
            KeyValue::new("kvferry.lane", common(outcome, |it| it.lane)),
            KeyValue::new("kvferry.transport", common(outcome, |it| it.transport)),
        ];
        self.outcomes.add(1, &[&labels[..3], &detail].concat());
        for (phase, time) in Phases::NAMES.into_iter().zip(outcome.phases.intervals()) {
            labels[3].value = phase.into();
            time.inspect(|time| self.phases.record(time.as_secs_f64(), &labels));
        }
    }
}

/// Each series exists from the start, so that an alert sees its first increase.
fn observe_faults(meter: &Meter, ledger: &Ledger, rank: &KeyValue) {
    for (name, unit, description, label, read) in BREAKDOWNS {
        let (ledger, rank) = (Arc::clone(ledger), rank.clone());
        let counter =
            meter.u64_observable_counter(name).with_unit(unit).with_description(description);
        let counter = counter.with_callback(move |counter| {
            for (value, count) in ledger().iter().flat_map(read) {
                counter.observe(count, &[KeyValue::new(label, value), rank.clone()]);
            }
        });
        counter.build();
    }
    let (ledger, rank) = (Arc::clone(ledger), [rank.clone()]);
    let age = meter.f64_observable_gauge("kvferry.quarantine.age").with_unit("s");
    let age = age.with_description("How long the oldest quarantine has lasted").with_callback(
        move |age| {
            ledger().inspect(|now| age.observe(now.oldest_quarantine.as_secs_f64(), &rank));
        },
    );
    age.build();
}

/// What all of a session's transmissions have, or else `mixed` or `none`.
fn common<T: PartialEq + ToString>(outcome: &Outcome, read: fn(&Transmission) -> T) -> String {
    let mut all = outcome.transmissions.iter().map(read);
    match all.next() {
        Some(first) if all.all(|other| other == first) => first.to_string(),
        Some(_) => "mixed".into(),
        None => "none".into(),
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
