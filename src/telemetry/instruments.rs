//! What the engine's metrics, the store's metrics and the tracer have in common.

use std::sync::Arc;

use opentelemetry::InstrumentationScope;
use opentelemetry::metrics::{Histogram, Meter};

use crate::Stats;

/// Reads the engine's statistics. It returns `None` once the engine is gone.
pub(crate) type Ledger = Arc<dyn Fn() -> Option<Stats> + Send + Sync>;

/// A name, a unit, a description, and how to read it.
pub(super) type Instrument<T> = (&'static str, &'static str, &'static str, fn(&T) -> u64);

pub(crate) fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("kvferry").with_version(env!("CARGO_PKG_VERSION")).build()
}

/// A histogram from 10 µs to 100 s.
pub(super) fn seconds(
    meter: &Meter,
    name: &'static str,
    description: &'static str,
) -> Histogram<f64> {
    let bounds = (-5..2).flat_map(|power| [1.0, 2.5, 5.0].map(|step| step * 10_f64.powi(power)));
    let histogram = meter.f64_histogram(name).with_unit("s").with_description(description);
    histogram.with_boundaries(bounds.chain([100.0]).collect()).build()
}
