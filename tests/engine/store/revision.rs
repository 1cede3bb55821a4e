//! The warning about a disk tier that could serve another model's blocks.

use kvferry::Engine;

use super::stocked::Tiers;
use crate::process::Process;
use crate::rank::{Setup, Way};
use crate::warnings;

#[test]
fn only_a_disk_tier_without_a_revision_is_warned_of() {
    Process::spawn(&[], &[]).run(|_| {
        warnings::collect();
        for (disk, revision, expected) in [(8, "r1", 0), (0, "", 0), (8, "", 1)] {
            let (mut setup, (tiers, _folder)) = (Setup::new(Way::BuiltInTcp), Tiers::new(4, disk));
            setup.model = setup.model.with_revision(revision);
            Engine::start(setup.config().store(tiers.config())).unwrap();
            let said = warnings::containing("with_revision").len();
            assert_eq!(said, expected, "{disk} blocks on disk, revision `{revision}`");
        }
    });
}
