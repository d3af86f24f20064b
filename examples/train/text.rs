//! The training text. It stays on disk, so it may have any size.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use gpulane::{Error, Result, range};

use super::random::Random;

pub struct Text {
    path: PathBuf,
    file: File,
    length: u64,
    /// A sequence, and the byte after it.
    window: usize,
    random: Random,
}

fn unusable(path: &Path, why: impl Display) -> Error {
    Error::other(format!("cannot train on {path:?}: {why}"))
}

impl Text {
    pub fn open(path: &Path, context: usize, allow_binary: bool, seed: u64) -> Result<Self> {
        // This comes first, since opening a pipe could wait for ever.
        let metadata = fs::metadata(path).map_err(|error| unusable(path, error))?;
        let (length, window) = (metadata.len(), context + 1);
        if metadata.is_dir() {
            return Err(unusable(path, "it is a folder; give a text file"));
        } else if !metadata.is_file() {
            return Err(unusable(
                path,
                "it is a pipe or a device; save the text in a file",
            ));
        } else if length == 0 {
            return Err(unusable(path, "it is empty"));
        } else if length < window as u64 {
            let why = format!(
                "a context of {context} needs {window} bytes, and it has {length}; give more text or a shorter --context"
            );
            return Err(unusable(path, why));
        }

        let file = File::open(path).map_err(|error| unusable(path, error))?;
        let mut head = Vec::new();
        let read = (&file).take(8192).read_to_end(&mut head);
        read.map_err(|error| unusable(path, error))?;
        if head.contains(&0) && !allow_binary {
            let why =
                "it has zero bytes, so it is binary or UTF-16; pass --binary to train on it anyway";
            return Err(unusable(path, why));
        }
        Ok(Self {
            path: path.into(),
            file,
            length,
            window,
            random: Random::new(seed),
        })
    }

    /// `count` windows from random places, one after the other.
    pub fn draw(&mut self, count: usize) -> Result<Vec<u8>> {
        range!();
        let mut bytes = vec![0; count * self.window];
        for window in bytes.chunks_mut(self.window) {
            let start = self.random.bits() % (self.length - self.window as u64 + 1);
            (self.file.seek(SeekFrom::Start(start)))
                .and_then(|_| self.file.read_exact(window))
                .map_err(|error| unusable(&self.path, error))?;
        }
        Ok(bytes)
    }
}
