//! One session from its offer to both outcomes, between two engines in this process.
//!
//! The request is one token of the `tiny` model, so nearly all of the time is the session's own.

use std::time::Duration;

use criterion::Criterion;
use kvferry::{Blocks, Config, Engine, Lane, Model, PoolSpec, Status, Transport};

fn main() {
    let second = Duration::from_secs(1);
    let criterion = Criterion::default().warm_up_time(second).measurement_time(2 * second);
    let mut criterion = criterion.configure_from_args();
    let ways = [
        (Transport::Ucx, Lane::Mapped),
        (Transport::Ucx, Lane::Packed),
        (Transport::Tcp, Lane::Packed),
    ];
    for (transport, lane) in ways {
        let config =
            Config::new(Model::load("tiny", None).unwrap()).transport(transport).lane(lane);
        let [source, target] =
            [config.clone(), config].map(|config| Engine::start(config).unwrap());
        let [from, to] =
            [&source, &target].map(|engine| engine.allocate(&PoolSpec::new(1, 1)).unwrap());
        criterion.bench_function(&format!("session, {transport} {lane}"), |bencher| {
            bencher.iter(|| {
                let offer = source.offer("r", Blocks::new(&from, ["key"], [0])).unwrap();
                target.hint("r", &[source.address()]).unwrap();
                let delivery = target.deliver("r", Blocks::new(&to, ["key"], [0])).unwrap();
                assert_eq!([delivery.wait().status, offer.wait().status], [Status::Success; 2]);
            });
        });
    }
    criterion.final_summary();
}
