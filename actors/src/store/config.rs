//! What a caller asks of a store.

use std::path::PathBuf;

use super::checkpoint::Checkpoints;
use crate::formatter::layout::StoredBlock;
use crate::{Error, Layout, Model, Shard, Tier, limits};

const DEFAULT_WRITE_BEHIND: u64 = 256 << 20;

/// The block size of a store, and the size of each of its tiers. A tier that is not named is absent.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct StoreConfig {
    block_tokens: u32,
    pub(super) layout: Layout,
    bytes: [u64; 3],
    pub(super) device: u32,
    pub(super) folder: PathBuf,
    pub(super) write_behind: u64,
}

impl StoreConfig {
    /// A store whose slots hold `block_tokens` tokens each, as those of the pools that deposit do.
    pub fn new(block_tokens: u32) -> Self {
        Self {
            block_tokens,
            layout: Layout::default(),
            bytes: [0; 3],
            device: 0,
            folder: PathBuf::new(),
            write_behind: DEFAULT_WRITE_BEHIND,
        }
    }

    /// The order within a stored block. Any works, and that of the pools is fastest. Defaults to
    /// [`Layout::Nhd`].
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// A tier in the memory of the CUDA device with this number.
    pub fn device(mut self, device: u32, bytes: u64) -> Self {
        (self.device, self.bytes[Tier::Device as usize]) = (device, bytes);
        self
    }

    /// A host tier. Its memory is taken when the engine starts.
    pub fn host(mut self, bytes: u64) -> Self {
        self.bytes[Tier::Host as usize] = bytes;
        self
    }

    /// A disk tier, in a folder of this rank's own. What an earlier engine left there is served.
    pub fn disk(mut self, folder: impl Into<PathBuf>, bytes: u64) -> Self {
        (self.folder, self.bytes[Tier::Disk as usize]) = (folder.into(), bytes);
        self
    }

    /// The most bytes a second at which blocks in memory are copied to an idle disk tier, so that
    /// they outlast a crash. Defaults to 256 MiB. With 0, a block is written only when it is demoted,
    /// or at a shutdown.
    pub fn write_behind(self, bytes_per_second: u64) -> Self {
        Self { write_behind: bytes_per_second, ..self }
    }

    /// The room that the windows and state of `shard` take in any tier, for a prompt of `tokens`.
    pub fn checkpoint_bytes(
        &self,
        model: &Model,
        shard: &Shard,
        tokens: u32,
    ) -> Result<u64, Error> {
        let block = self.block(model, shard)?;
        let checkpoints = Checkpoints::new(&block, Default::default(), 0);
        Ok(checkpoints.map_or(0, |it| u64::from(it.piece_count(tokens)) * block.slot_bytes))
    }

    /// The room that one block of `shard` takes in any tier.
    pub fn block_bytes(&self, model: &Model, shard: &Shard) -> Result<u64, Error> {
        Ok(self.block(model, shard)?.slot_bytes)
    }

    pub(super) fn block(&self, model: &Model, shard: &Shard) -> Result<StoredBlock, Error> {
        StoredBlock::new(model, shard, (self.block_tokens, self.layout))
    }

    /// Each tier's capacity, in blocks.
    pub(super) fn capacities(&self, block: &StoredBlock) -> Result<[u32; 3], Error> {
        if self.bytes == [0; 3] {
            return Err(Error::Config("a store needs at least one tier with some bytes".into()));
        }
        for (tier, bytes) in Tier::ALL.into_iter().zip(self.bytes) {
            let (least, most) =
                (block.slot_bytes, block.slot_bytes.saturating_mul(limits::SLOTS.into()));
            if bytes != 0 && !(least..=most).contains(&bytes) {
                return Err(Error::Config(format!(
                    "the {tier} tier has {bytes} bytes; give it between {least}, which is one \
                     block, and {most}"
                )));
            }
        }
        Ok(self.bytes.map(|bytes| (bytes / block.slot_bytes) as u32))
    }
}
