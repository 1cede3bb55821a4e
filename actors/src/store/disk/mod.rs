//! The disk tier: a folder of a few large files. `docs/disk.md` describes the format.
//!
//! Only clearing and removing sync the files. A power cut can lose or tear any block, and its
//! checksum then makes it a miss.

mod folder;
mod identity;
mod label;
mod record;

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use kvferry_transports::memory::{Region, read_file, write_file};
use rustix::fs::{Advice, AtFlags, OFlags, StatxFlags};

use super::index::{RecordChange, Tag};
use crate::{DiskError, Error};
use folder::{Folder, HEADER_BYTES, Part};
pub(super) use identity::{Identity, checkpoint_shapes};
use label::LABEL_BYTES;
use record::{RECORD_BYTES, Record};

/// A file of blocks holds as many as fit in this.
const FILE_BYTES: u64 = 64 << 30;
/// What direct I/O needs where the kernel does not say.
const USUAL_ALIGNMENT: u32 = 4096;
/// Where the index's header has the epoch.
const EPOCH_AT: usize = 48;

#[derive(Debug)]
pub(super) struct Disk {
    path: PathBuf,
    index: File,
    keys: File,
    /// It is held to change a record, since a slot's old block and its new one may both do that.
    changing: Mutex<()>,
    blocks: Vec<File>,
    slots_a_file: u32,
    slot_bytes: u64,
    _folder: Folder,
}

/// The epoch, and its blocks by rising slot.
pub(super) type Stored = (u64, Vec<(u32, Tag)>);
/// Bytes of a region's first span.
type Memory<'a> = (&'a Region, Range<usize>);
type Changing<'a> = MutexGuard<'a, ()>;

impl Disk {
    /// Also returns the blocks that are there. All I/O will be with `memory`.
    pub(super) fn open(
        path: &Path,
        identity: &Identity,
        size: (u32, u64),
        memory: &Region,
    ) -> Result<(Self, Stored), Error> {
        let opened = Self::open_files(path, identity, size).and_then(|disk| {
            disk.blocks.iter().for_each(|file| bypass_cache(file, disk.slot_bytes, memory));
            Ok((disk.read_index(size.0)?, disk))
        });
        let (stored, disk) = opened.map_err(|source| Error::Disk { path: path.into(), source })?;
        Ok((disk, stored))
    }

    fn open_files(
        path: &Path,
        identity: &Identity,
        (slots, slot_bytes): (u32, u64),
    ) -> Result<Self, DiskError> {
        let folder = Folder::lock(path, identity)?;
        let held = folder.body_bytes(Part::Index) / RECORD_BYTES as u64;
        if held > slots.into() {
            return Err(DiskError::TooSmall { bytes: held * slot_bytes });
        }
        let slots_a_file = (FILE_BYTES / slot_bytes).max(1) as u32;
        let blocks = (0..slots.div_ceil(slots_a_file)).map(|file| {
            let held = slots_a_file.min(slots - file * slots_a_file);
            (Part::Blocks(file), u64::from(held) * slot_bytes)
        });
        // The index grows last, since its length says how large the tier is.
        let others = [(Part::Keys, LABEL_BYTES), (Part::Index, RECORD_BYTES)];
        let others = others.map(|(part, bytes)| (part, u64::from(slots) * bytes as u64));
        let parts: Vec<_> = blocks.chain(others).collect();
        let mut blocks = folder.provide(identity, &parts)?;
        let (index, keys) = (blocks.remove(parts.len() - 1), blocks.remove(parts.len() - 2));
        let (path, changing) = (path.into(), Mutex::default());
        Ok(Self { path, index, keys, changing, blocks, slots_a_file, slot_bytes, _folder: folder })
    }

    fn read_index(&self, slots: u32) -> io::Result<Stored> {
        let [mut records, mut labels] = [&self.index, &self.keys].map(|file| {
            // Reading ahead caches large folios, each of which one record would make dirty.
            let _ = rustix::fs::fadvise(file, 0, None, Advice::Random);
            BufReader::with_capacity(1 << 20, file)
        });
        let mut header = [0; HEADER_BYTES];
        records.read_exact(&mut header)?;
        let epoch = header[EPOCH_AT..].first_chunk().copied().map_or(0, u64::from_le_bytes);
        let (mut stored, mut record, mut label) = (Vec::new(), [0; RECORD_BYTES], [0; LABEL_BYTES]);
        let mut labels_read = 0;
        for slot in 0..slots {
            records.read_exact(&mut record)?;
            let Some(Record { mut tag, .. }) =
                Record::decode(&record).filter(|it| it.tag.epoch == epoch)
            else {
                continue;
            };
            labels.seek_relative((label_at(slot) - labels_read) as i64)?;
            labels.read_exact(&mut label)?;
            labels_read = label_at(slot + 1);
            tag.label = label::decode(&tag.digest, &label).unwrap_or_default();
            stored.push((slot, tag));
        }
        Ok((epoch, stored))
    }

    /// Erases the old record first, so that a killed process leaves no record of the wrong bytes.
    pub(super) fn write(
        &self,
        slot: u32,
        tag: &Tag,
        (region, bytes): Memory<'_>,
    ) -> io::Result<()> {
        self.erase(slot, &self.lock())?;
        let (file, at) = self.locate(slot);
        let checksum = write_file(file, at, region, bytes)?;
        self.keys.write_all_at(&label::encode(&tag.digest, &tag.label), label_at(slot))?;
        let (record, _changing) = (Record { tag: tag.clone(), checksum }.encode(), self.lock());
        self.index.write_all_at(&record, record_at(slot))
    }

    /// Fails unless the slot holds the tag's block, undamaged.
    pub(super) fn read(&self, slot: u32, tag: &Tag, (region, bytes): Memory<'_>) -> io::Result<()> {
        let (file, at) = self.locate(slot);
        let check = |checksum| match self.record_of(slot, tag, &self.lock())? {
            Some(record) if record.checksum == checksum => Ok(()),
            _ => Err(io::Error::new(io::ErrorKind::InvalidData, "it does not match its checksum")),
        };
        read_file(file, at, region, bytes).and_then(check).inspect_err(|_| self.abandon(slot))
    }

    /// Erases the record of a slot that the index is about to free. Otherwise the next engine would
    /// find a block there that this one knows nothing of, and so cannot remove.
    pub(super) fn abandon(&self, slot: u32) {
        let _ = self.erase(slot, &self.lock());
    }

    /// Does nothing if the slot has passed to another block.
    pub(super) fn change_record(&self, change: &RecordChange) -> io::Result<()> {
        let (RecordChange::Erase(slot, tag) | RecordChange::Refresh(slot, tag, _)) = change;
        let changing = self.lock();
        let Some(mut record) = self.record_of(*slot, tag, &changing)? else { return Ok(()) };
        match change {
            RecordChange::Erase(..) if record.tag.stamp > tag.stamp => Ok(()),
            RecordChange::Erase(..) => {
                self.erase(*slot, &changing)?;
                self.keys.write_all_at(&[0; LABEL_BYTES], label_at(*slot))
            }
            RecordChange::Refresh(.., has_new_label) => {
                if *has_new_label {
                    let label = label::encode(&tag.digest, &tag.label);
                    self.keys.write_all_at(&label, label_at(*slot))?;
                }
                record.tag.stamp = record.tag.stamp.max(tag.stamp);
                self.index.write_all_at(&record.encode(), record_at(*slot))
            }
        }
    }

    pub(super) fn sync_records(&self) -> io::Result<()> {
        self.index.sync_data()
    }

    /// From its return on, no record of another epoch counts, whatever befalls the machine.
    pub(super) fn begin_epoch(&self, epoch: u64) -> Result<(), Error> {
        let written = self.index.write_all_at(&epoch.to_le_bytes(), EPOCH_AT as u64);
        written.and_then(|()| self.sync_records()).map_err(|error| self.error(error))
    }

    pub(super) fn error(&self, error: io::Error) -> Error {
        Error::Disk { path: self.path.clone(), source: error.into() }
    }

    fn record_of(&self, slot: u32, tag: &Tag, _: &Changing<'_>) -> io::Result<Option<Record>> {
        let mut bytes = [0; RECORD_BYTES];
        self.index.read_exact_at(&mut bytes, record_at(slot))?;
        let name = |tag: &Tag| (tag.digest, tag.tokens, tag.epoch);
        Ok(Record::decode(&bytes).filter(|record| name(&record.tag) == name(tag)))
    }

    fn erase(&self, slot: u32, _: &Changing<'_>) -> io::Result<()> {
        self.index.write_all_at(&[0; RECORD_BYTES], record_at(slot))
    }

    fn lock(&self) -> Changing<'_> {
        self.changing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn locate(&self, slot: u32) -> (&File, u64) {
        let at = HEADER_BYTES as u64 + u64::from(slot % self.slots_a_file) * self.slot_bytes;
        (&self.blocks[(slot / self.slots_a_file) as usize], at)
    }
}

fn record_at(slot: u32) -> u64 {
    HEADER_BYTES as u64 + u64::from(slot) * RECORD_BYTES as u64
}

fn label_at(slot: u32) -> u64 {
    HEADER_BYTES as u64 + u64::from(slot) * LABEL_BYTES as u64
}

/// Turns on direct I/O, if the file system has it and the blocks are aligned as it needs.
fn bypass_cache(file: &File, slot_bytes: u64, memory: &Region) {
    let told = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    let told = told.filter(|stat| stat.stx_mask & StatxFlags::DIOALIGN.bits() != 0);
    let alignment =
        told.map_or(USUAL_ALIGNMENT, |stat| stat.stx_dio_offset_align.max(stat.stx_dio_mem_align));
    let edges = [slot_bytes, HEADER_BYTES as u64, memory.spans()[0].start.addr().get() as u64];
    let aligned = edges.iter().all(|edge| edge.is_multiple_of(alignment.into()));
    if !(aligned && rustix::fs::fcntl_setfl(file, OFlags::DIRECT).is_ok()) {
        tracing::info!("the disk tier goes through the page cache");
    }
}
