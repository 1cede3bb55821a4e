//! A store's part of the ledger as OpenTelemetry instruments.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{AsyncInstrument, Histogram, Meter};

use super::instruments::{Instrument, Ledger, seconds};
use crate::{StoreStats, Tier, TierStats, Traffic};

const COUNTERS: [Instrument<TierStats>; 3] = [
    ("kvferry.tier.hits", "{block}", "Keys found in the tier", |tier| tier.hits),
    ("kvferry.tier.evictions", "{block}", "Blocks that left to make room", |tier| tier.evictions),
    ("kvferry.tier.lost", "{block}", "Blocks that were damaged or failed", |tier| tier.lost),
];
const GAUGES: [Instrument<TierStats>; 3] = [
    ("kvferry.tier.checkpoint_occupancy", "{block}", "Slots that hold checkpoints", |tier| {
        tier.checkpoint_blocks
    }),
    ("kvferry.tier.occupancy", "{block}", "Blocks that the tier holds", |tier| tier.blocks),
    ("kvferry.tier.capacity", "{block}", "Blocks that fit", |tier| tier.capacity_blocks),
];
const BY_DIRECTION: [Instrument<Traffic>; 2] = [
    ("kvferry.tier.blocks", "{block}", "Blocks read or written", |moved| moved.blocks),
    ("kvferry.tier.size", "By", "Bytes read or written", |moved| moved.bytes),
];

pub(super) struct TierMetrics {
    latency: Histogram<f64>,
    rank: KeyValue,
}

impl TierMetrics {
    /// `None` for an engine with no store.
    pub(super) fn new(meter: &Meter, ledger: &Ledger, rank: &KeyValue) -> Option<Self> {
        ledger()?.store.tiers().next()?;
        type Report = Box<dyn Fn(&StoreStats, &KeyValue, &dyn AsyncInstrument<u64>) + Send + Sync>;
        let reading = |report: Report| {
            let (ledger, rank) = (Arc::clone(ledger), rank.clone());
            move |to: &dyn AsyncInstrument<u64>| {
                ledger().inspect(|now| report(&now.store, &rank, to));
            }
        };
        let by_tier = |read: fn(&TierStats) -> u64| {
            reading(Box::new(move |store, rank, to| {
                store.tiers().for_each(|(tier, stats)| {
                    to.observe(read(&stats), &[label(tier), rank.clone()])
                });
            }))
        };
        let counter = |name, unit, description| {
            meter.u64_observable_counter(name).with_unit(unit).with_description(description)
        };
        for (name, unit, description, read) in COUNTERS {
            counter(name, unit, description).with_callback(by_tier(read)).build();
        }
        for (name, unit, description, read) in GAUGES {
            let gauge = meter.u64_observable_gauge(name).with_unit(unit);
            gauge.with_description(description).with_callback(by_tier(read)).build();
        }
        for (name, unit, description, read) in BY_DIRECTION {
            let report = reading(Box::new(move |store, rank, to| {
                traffic(store, rank).for_each(|(moved, labels)| to.observe(read(&moved), &labels));
            }));
            counter(name, unit, description).with_callback(report).build();
        }
        let misses = reading(Box::new(|store, rank, to| {
            to.observe(store.misses, std::slice::from_ref(rank))
        }));
        counter("kvferry.store.misses", "{block}", "Keys not found").with_callback(misses).build();
        let latency = seconds(meter, "kvferry.tier.duration", "A session's mean time for a block");
        Some(Self { latency, rank: rank.clone() })
    }

    pub(super) fn record(&self, session: &StoreStats) {
        for (moved, labels) in traffic(session, &self.rank).filter(|(moved, _)| moved.blocks > 0) {
            self.latency.record(moved.time.as_secs_f64() / moved.blocks as f64, &labels);
        }
    }
}

fn traffic(store: &StoreStats, rank: &KeyValue) -> impl Iterator<Item = (Traffic, [KeyValue; 3])> {
    store.tiers().flat_map(move |(tier, stats)| {
        [(stats.read, "read"), (stats.written, "written")].map(|(moved, direction)| {
            (moved, [label(tier), KeyValue::new("kvferry.direction", direction), rank.clone()])
        })
    })
}

fn label(tier: Tier) -> KeyValue {
    KeyValue::new("kvferry.tier", tier.to_string())
}
