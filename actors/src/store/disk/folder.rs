//! Locks a disk tier's folder, checks its identity, and makes or grows its files.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::DiskError;
use super::identity::{FORMAT_VERSION, Identity};

pub(super) const HEADER_BYTES: usize = 4096;
const MAGIC: &[u8; 8] = b"kvferry\0";
/// Format 2 adds a file, and leaves those of format 1 as they were laid out.
const FILE_VERSION: u32 = 1;
const MANIFEST: &str = "kvferry.json";
const MAX_MANIFEST_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, Copy)]
pub(super) enum Part {
    Index,
    Keys,
    Blocks(u32),
}

/// The lock lasts until this is dropped, or the process ends.
#[derive(Debug)]
pub(super) struct Folder {
    path: PathBuf,
    handle: File,
    /// The version that the manifest had, if there was one.
    format: Option<u64>,
}

impl Folder {
    pub(super) fn lock(path: &Path, identity: &Identity) -> Result<Self, DiskError> {
        fs::create_dir_all(path)?;
        let handle = File::open(path)?;
        handle.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => DiskError::InUse,
            TryLockError::Error(error) => error.into(),
        })?;
        let (mut manifest, damaged) = (Vec::new(), || DiskError::Damaged(MANIFEST.into()));
        let is_new = match fs::metadata(path.join(MANIFEST)) {
            Err(error) if error.kind() == ErrorKind::NotFound => true,
            found => found?.is_file().then_some(false).ok_or_else(damaged)?,
        };
        let mut format = None;
        if !is_new {
            File::open(path.join(MANIFEST))?.take(MAX_MANIFEST_BYTES).read_to_end(&mut manifest)?;
            format = Some(identity.check(&manifest).ok_or_else(damaged)??);
        } else if [Part::Index, Part::Blocks(0)].iter().any(|part| path.join(part.name()).exists())
        {
            return Err(damaged());
        }
        Ok(Self { path: path.into(), handle, format })
    }

    /// What a file has after its header.
    pub(super) fn body_bytes(&self, part: Part) -> u64 {
        self.len(part).unwrap_or(0).saturating_sub(HEADER_BYTES as u64)
    }

    /// Opens the files, with at least these bytes after each header. A failure leaves the folder
    /// as it was. After a crash in here, the next call finishes the work.
    pub(super) fn provide(
        &self,
        identity: &Identity,
        parts: &[(Part, u64)],
    ) -> Result<Vec<File>, DiskError> {
        let before: Vec<_> = parts.iter().map(|&(part, _)| self.len(part)).collect();
        let lens = parts.iter().map(|(_, body)| HEADER_BYTES as u64 + body);
        let needed =
            lens.clone().zip(&before).map(|(len, had)| len.saturating_sub(had.unwrap_or(0))).sum();
        let space = rustix::fs::fstatvfs(&self.handle).map_err(io::Error::from)?;
        let free = space.f_bavail.saturating_mul(space.f_frsize);
        // Some file systems, such as ramfs, report no size at all.
        if needed > free && space.f_blocks > 0 {
            return Err(DiskError::Full { needed, free });
        }
        // Past this limit the kernel would kill the process.
        if let Some(free) =
            getrlimit(Resource::Fsize).current.filter(|&most| lens.clone().any(|len| len > most))
        {
            return Err(DiskError::Full { needed, free });
        }
        let provide = || {
            if self.format.is_none() {
                self.write_manifest(identity)?;
            }
            let files =
                parts.iter().zip(lens).map(|(&(part, _), len)| self.open(identity, part, len));
            let files = files.collect::<Result<Vec<_>, _>>()?;
            // An older folder stays one until its new manifest is in place, which takes one step.
            if self.format.is_some_and(|format| format < FORMAT_VERSION) {
                self.write_manifest(identity)?;
            }
            Ok(files)
        };
        provide().inspect_err(|_| self.roll_back(parts, &before)).map_err(|error| match error {
            DiskError::Io(error)
                if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) =>
            {
                DiskError::Full { needed, free }
            }
            error => error,
        })
    }

    fn write_manifest(&self, identity: &Identity) -> io::Result<()> {
        let mut draft = File::create(self.draft())?;
        draft.write_all(identity.manifest().as_bytes()).and_then(|()| draft.sync_all())?;
        fs::rename(self.draft(), self.path.join(MANIFEST)).and_then(|()| self.handle.sync_all())
    }

    fn open(&self, identity: &Identity, part: Part, len: u64) -> Result<File, DiskError> {
        // A cache tells much about its prompts, so only this user may read it.
        let mut options = OpenOptions::new();
        let options = options.read(true).write(true).create(true).truncate(false).mode(0o600);
        let (file, header) = (options.open(self.path.join(part.name()))?, part.header(identity));
        let mut found = vec![0; header.len()];
        file.read_at(&mut found, 0)?;
        let blank = found.iter().all(|&byte| byte == 0);
        if !blank && found != header {
            return Err(DiskError::Damaged(part.name()));
        }
        if blank {
            file.write_all_at(&header, 0).and_then(|()| file.sync_all())?;
        }
        if file.metadata()?.len() < len {
            match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len) {
                Err(Errno::OPNOTSUPP) => file.set_len(len)?,
                allocated => allocated.map_err(io::Error::from)?,
            }
        }
        Ok(file)
    }

    fn roll_back(&self, parts: &[(Part, u64)], before: &[Option<u64>]) {
        for (&(part, _), &had) in
            parts.iter().zip(before).filter(|((part, _), had)| self.len(*part) != **had)
        {
            let path = self.path.join(part.name());
            let _ = match had {
                Some(len) => {
                    OpenOptions::new().write(true).open(path).and_then(|file| file.set_len(len))
                }
                None => fs::remove_file(path),
            };
        }
        let _ = fs::remove_file(self.draft());
        if self.format.is_none() {
            let _ = fs::remove_file(self.path.join(MANIFEST));
        }
    }

    fn len(&self, part: Part) -> Option<u64> {
        fs::metadata(self.path.join(part.name())).ok().map(|found| found.len())
    }

    fn draft(&self) -> PathBuf {
        self.path.join(MANIFEST).with_extension("new")
    }
}

impl Drop for Folder {
    /// A child that has been forked and has not yet run its program shares the lock.
    fn drop(&mut self) {
        let _ = self.handle.unlock();
    }
}

impl Part {
    fn name(self) -> String {
        match self {
            Self::Index => "kvferry.index".into(),
            Self::Keys => "kvferry.keys".into(),
            Self::Blocks(file) => format!("kvferry.blocks.{file}"),
        }
    }

    fn header(self, identity: &Identity) -> Vec<u8> {
        let number = match self {
            Self::Index => u32::MAX,
            Self::Keys => u32::MAX - 1,
            Self::Blocks(file) => file,
        };
        [&MAGIC[..], &FILE_VERSION.to_le_bytes(), &number.to_le_bytes(), &identity.digest()]
            .concat()
    }
}
