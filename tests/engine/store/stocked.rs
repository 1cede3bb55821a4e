//! A rank with a store, and the steps that the store's tests share.

use std::fs::File;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Mutex;

use kvferry::{Claim, Engine, Request, StoreConfig, Tier};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::cache;
use crate::process::{PATIENCE, Process};
use crate::rank::{BLOCK_BYTES, BLOCK_TOKENS, Ended, KV, Local, Rank, Setup, named, until};

pub(super) const HEADER_BYTES: usize = 4096;
const RECORD_BYTES: usize = 64;

/// In a rank's process.
static CLAIMS: Mutex<Vec<Claim>> = Mutex::new(Vec::new());

/// A store's size in blocks of the default model.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Tiers {
    pub(super) host: u32,
    pub(super) disk: u32,
    pub(super) folder: PathBuf,
    /// It is off unless a test asks, since it makes the ledger depend on time.
    pub(super) writes_behind: bool,
}

impl Tiers {
    /// The folder lasts as long as the second value. It is on a real disk, which `/tmp` may not be.
    pub(super) fn new(host: u32, disk: u32) -> (Self, TempDir) {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        (Self { host, disk, folder: folder.path().into(), writes_behind: false }, folder)
    }

    pub(super) fn writing_behind(host: u32, disk: u32) -> (Self, TempDir) {
        let (tiers, folder) = Self::new(host, disk);
        (Self { writes_behind: true, ..tiers }, folder)
    }

    pub(super) fn config(&self) -> StoreConfig {
        let [host, disk] = [self.host, self.disk].map(|blocks| u64::from(blocks) * BLOCK_BYTES);
        let store = StoreConfig::new(BLOCK_TOKENS).host(host).disk(&self.folder, disk);
        if self.writes_behind { store } else { store.write_behind(0) }
    }

    pub(super) fn start(&self, setup: &Setup) -> Rank {
        let mut process = Process::spawn(&[], setup.way.variables());
        let address = process.with((setup.clone(), self.clone()), |local, (setup, tiers)| {
            local.start(&setup, setup.config().store(tiers.config()))
        });
        Rank { process, address }
    }

    /// Flips one bit of a block on disk, which it finds as `docs/disk.md` describes.
    pub(super) fn damage(&self, block: u32) {
        let (index, digest) = (self.folder.join("kvferry.index"), Sha256::digest(key(block)));
        let index = std::fs::read(index).unwrap();
        let mut records = index[HEADER_BYTES..].chunks(RECORD_BYTES);
        let slot = records.position(|record| record.starts_with(&digest)).unwrap() as u64;
        let (at, mut byte) = (HEADER_BYTES as u64 + slot * BLOCK_BYTES + BLOCK_BYTES / 3, [0]);
        let blocks = self.folder.join("kvferry.blocks.0");
        let blocks = File::options().read(true).write(true).open(blocks).unwrap();
        blocks.read_exact_at(&mut byte, at).unwrap();
        blocks.write_all_at(&[byte[0] ^ 1], at).unwrap();
    }
}

impl Rank {
    pub(super) fn deposit(&mut self, blocks: Range<u32>) -> Ended {
        self.with(blocks, |local, blocks| local.deposit(blocks))
    }

    pub(super) fn homes(&mut self, blocks: Range<u32>) -> String {
        self.with(blocks, |local, blocks| homes(local.engine(), blocks))
    }

    /// Delivers from the store, and from those of any `sources`.
    pub(super) fn deliver_stored(&mut self, sources: &[SocketAddr], blocks: Range<u32>) -> Ended {
        self.with((sources.to_vec(), blocks), |local, (sources, blocks)| {
            local.poison();
            local.hint("stored", &sources);
            let request = Request::new("stored").stored();
            Ended::from(&local.engine().deliver(request, local.wanted(blocks)).unwrap().wait())
        })
    }

    /// Fetches into the store, and keeps the claim until [`release`](Self::release).
    pub(super) fn claim(&mut self, sources: &[SocketAddr], blocks: Range<u32>) -> Ended {
        self.with((sources.to_vec(), blocks), |local, (sources, blocks)| {
            local.begin_fetch("claim", Request::new("claim").stored(), &sources, blocks);
            Ended::from(local.outcome("claim"))
        })
    }

    /// Shuts the engine down, with time to write its memory to its disk.
    pub(super) fn shut_down(mut self) {
        self.run(|local| _ = local.engine.take().unwrap().shutdown(PATIENCE));
    }

    pub(super) fn release(&mut self) {
        self.run(|_| CLAIMS.lock().unwrap().clear());
    }

    /// Waits until new blocks can fill the whole store, which any claim or lost slot prevents.
    pub(super) fn assert_nothing_is_claimed(&mut self) {
        self.assert_settles();
        self.run(|local| {
            let tiers = local.engine().stats().store.tiers();
            let capacity = tiers.map(|(_, tier)| tier.capacity_blocks as u32).sum::<u32>();
            let fresh = 100_000..100_000 + capacity;
            let blocks = named(local.pool(), fresh.clone(), |block| block - fresh.start);
            until(|| local.engine().deposit("all", blocks.clone()).unwrap().wait().cause.is_none());
        });
    }
}

impl Local {
    /// Poisons the slots afterwards, so that only the store has the blocks.
    pub(super) fn deposit(&self, blocks: Range<u32>) -> Ended {
        let outcome = self.engine().deposit("d", self.filled(blocks.clone())).unwrap().wait();
        blocks.for_each(|block| cache::fill(self.pool(), KV, block + 1, cache::POISONED).unwrap());
        Ended::from(&outcome)
    }

    pub(super) fn begin_fetch(
        &mut self,
        id: &str,
        request: Request,
        sources: &[SocketAddr],
        blocks: Range<u32>,
    ) {
        self.hint(id, sources);
        let tokens = blocks.start * BLOCK_TOKENS..blocks.end * BLOCK_TOKENS;
        let (transfer, claim) = self.engine().fetch(request, blocks.map(key), tokens).unwrap();
        CLAIMS.lock().unwrap().push(claim);
        self.transfers.insert(id.into(), transfer);
    }

    pub(super) fn hint(&self, id: &str, sources: &[SocketAddr]) {
        if !sources.is_empty() {
            self.engine().hint(id, sources).unwrap();
        }
    }

    pub(super) fn poison(&self) {
        (0..self.slots)
            .for_each(|slot| cache::fill(self.pool(), KV, slot, cache::POISONED).unwrap());
    }
}

pub(super) fn key(block: u32) -> [u8; 4] {
    block.to_be_bytes()
}

/// A letter for each block: `h` for the host tier, `d` for the disk, and `-` for neither.
pub(super) fn homes(engine: &Engine, blocks: impl IntoIterator<Item = u32>) -> String {
    let letter = |tier| match tier {
        Some(Tier::Host) => 'h',
        Some(_) => 'd',
        None => '-',
    };
    engine.query(blocks.into_iter().map(key)).unwrap().into_iter().map(letter).collect()
}
