//! The store's spans and metrics.

use kvferry::{Cause, Request, Tier};
use opentelemetry::KeyValue;

use super::stocked::Tiers;
use crate::process::Process;
use crate::rank::{BLOCK_BYTES, Setup, Way};
use crate::telemetry::{measured, observed, spans, text};

#[test]
fn each_tier_reaches_the_spans_and_the_metrics() {
    let (tiers, _folder) = Tiers::new(2, 8);
    Process::spawn(&[], &[]).with(tiers, |local, tiers| {
        let setup = Setup::new(Way::BuiltInTcp);
        local.start(&setup, observed(setup.config().store(tiers.config())));
        local.deposit(0..2);
        local.deposit(2..4);
        let outcome = local.engine().deliver("r", local.wanted(0..5)).unwrap().wait();
        assert_eq!((outcome.committed_blocks, outcome.cause), (4, Some(Cause::NotFound)));
        local.begin_fetch("f", Request::new("f"), &[], 0..1);
        assert_eq!(local.outcome("f").cause, None);

        let (delivery, bytes) = (spans("deliver", 1).remove(0), (4 * BLOCK_BYTES).to_string());
        assert_eq!(text(&delivery.attributes, "kvferry.bytes.local"), Some(bytes));
        assert_eq!(text(&delivery.attributes, "kvferry.store.misses"), Some("1".into()));
        assert_eq!([spans("deposit", 2).len(), spans("fetch", 1).len()], [2, 1]);
        let mut used = spans("tier", 8);
        used.retain(|span| span.parent_span_id == delivery.span_context.span_id());
        let told = used.iter().map(|span| {
            ["kvferry.tier", "kvferry.hits", "kvferry.read.blocks", "kvferry.occupancy"]
                .map(|name| text(&span.attributes, name).unwrap())
        });
        assert_eq!(told.collect::<Vec<_>>(), [["host", "2", "2", "2"], ["disk", "2", "2", "2"]]);

        let store = local.engine().stats().store;
        assert_eq!([Tier::Host, Tier::Disk].map(|tier| store.tier(tier).evictions), [3, 0]);
        for (tier, stats) in store.tiers() {
            let label = KeyValue::new("kvferry.tier", tier.to_string());
            let of_tier = |name| measured(&format!("kvferry.tier.{name}"), label.clone());
            for (name, expected) in [
                ("hits", stats.hits),
                ("evictions", stats.evictions),
                ("lost", 0),
                ("occupancy", stats.blocks),
                ("capacity", stats.capacity_blocks),
                ("blocks", stats.read.blocks + stats.written.blocks),
                ("size", stats.read.bytes + stats.written.bytes),
            ] {
                assert_eq!(of_tier(name), expected as f64, "{name} of {tier}");
            }
            assert!(of_tier("duration") > 0.0);
        }
        assert_eq!(measured("kvferry.store.misses", KeyValue::new("kvferry.rank", 0)), 1.0);
    });
}
