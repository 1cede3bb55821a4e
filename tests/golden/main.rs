//! What earlier releases stored and said. A file here may be added to, and never changed.
//!
//! The goldens of private types lie beside those types, in files and folders named `golden`.

mod hex;

mod capture;
mod disk;
mod group;

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    files.sort();
    files
}

/// A golden folder, where a test may write to it.
fn copy_of(name: &str) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in files_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(name)) {
        fs::copy(&file, copy.path().join(file.file_name().unwrap())).unwrap();
    }
    copy
}
