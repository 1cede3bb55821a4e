//! The warning about a disk tier that could serve another model's blocks.

use std::fmt::Debug;
use std::sync::mpsc::{Sender, channel};

use kvferry::Engine;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use super::stocked::Tiers;
use crate::process::Process;
use crate::rank::{Setup, Way};

struct Warnings(Sender<String>);

impl Subscriber for Warnings {
    fn enabled(&self, event: &Metadata<'_>) -> bool {
        *event.level() == Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, value: &dyn Debug| {
            self.0.send(format!("{value:?}")).unwrap();
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

#[test]
fn only_a_disk_tier_without_a_revision_is_warned_of() {
    Process::spawn(&[], &[]).run(|_| {
        let (sender, warnings) = channel();
        let _listening = tracing::subscriber::set_default(Warnings(sender));
        for (disk, revision, expected) in [(8, "", 1), (8, "r1", 0), (0, "", 0)] {
            let (mut setup, (tiers, _folder)) = (Setup::new(Way::BuiltInTcp), Tiers::new(4, disk));
            setup.model = setup.model.with_revision(revision);
            Engine::start(setup.config().store(tiers.config())).unwrap();
            let said = warnings.try_iter().filter(|text| text.contains("with_revision")).count();
            assert_eq!(said, expected, "{disk} blocks on disk, revision `{revision}`");
        }
    });
}
