//! What is learnt: the bytes of a text, or one of llm.c's token files. It stays on disk, so it may have
//! any size.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use gpulane::{Error, Result, range};

use super::random::Random;
use super::tensors::Shape;

/// The vocabulary of a text.
pub const BYTES: usize = 256;

/// A token file starts with 256 numbers of 32 bits: a magic number, a version, and the count of tokens.
const HEADER: u64 = 1024;

/// The magic number and version of GPT-2's files and of Llama 3's, their vocabulary, and a token's bytes.
const FORMATS: [([u32; 2], usize, usize); 2] =
    [([20240520, 1], 50257, 2), ([20240801, 7], 128256, 4)];

pub struct Corpus {
    pub vocabulary: usize,
    path: PathBuf,
    file: File,
    /// Where the tokens start, the bytes of each, and their count.
    start: u64,
    size: usize,
    count: u64,
}

fn unusable(path: &Path, why: impl Display) -> Error {
    Error::other(format!("cannot train on {path:?}: {why}"))
}

fn little_endian(bytes: &[u8]) -> u32 {
    bytes
        .iter()
        .rfold(0, |number, &byte| number << 8 | u32::from(byte))
}

impl Corpus {
    pub fn open(path: &Path, allow_binary: bool) -> Result<Self> {
        // This comes first, since opening a pipe could wait for ever.
        let metadata = fs::metadata(path).map_err(|error| unusable(path, error))?;
        let length = metadata.len();
        if metadata.is_dir() {
            return Err(unusable(path, "it is a folder; give a text file"));
        } else if !metadata.is_file() {
            return Err(unusable(
                path,
                "it is a pipe or a device; save the text in a file",
            ));
        } else if length == 0 {
            return Err(unusable(path, "it is empty"));
        }

        let file = File::open(path).map_err(|error| unusable(path, error))?;
        let mut head = Vec::new();
        let read = (&file).take(8192).read_to_end(&mut head);
        read.map_err(|error| unusable(path, error))?;
        let header = |at: usize| head.chunks_exact(4).nth(at).map_or(0, little_endian);
        let (vocabulary, start, size, count) = match FORMATS
            .into_iter()
            .find(|it| it.0 == [header(0), header(1)])
        {
            Some((_, vocabulary, size)) => (vocabulary, HEADER, size, header(2).into()),
            None if head.contains(&0) && !allow_binary => {
                let why = "it has zero bytes, so it is binary or UTF-16; pass --binary to train on it anyway";
                return Err(unusable(path, why));
            }
            None => (BYTES, 0, 1, length),
        };
        let whole = start + count * size as u64;
        if length != whole {
            let why = format!(
                "its header counts {count} tokens, which make {whole} bytes, but it has {length}"
            );
            return Err(unusable(path, why));
        }
        Ok(Self {
            vocabulary,
            path: path.into(),
            file,
            start,
            size,
            count,
        })
    }

    /// Checks that a model of this shape can learn it.
    pub fn check(
        &self,
        Shape {
            vocabulary,
            context,
            ..
        }: Shape,
    ) -> Result<()> {
        let (count, unit) = (
            self.count,
            if self.vocabulary == BYTES {
                "bytes"
            } else {
                "tokens"
            },
        );
        let why = if self.vocabulary == BYTES && vocabulary != BYTES {
            format!(
                "it is text, and the model knows {vocabulary} tokens; make a token file with examples/train/make_tokens.py"
            )
        } else if self.vocabulary != BYTES && vocabulary == BYTES {
            "it is a token file, and the model knows only bytes; give it the text".into()
        } else if count <= context as u64 {
            let needed = context + 1;
            format!(
                "a context of {context} needs {needed} {unit}, and it has {count}; give more text or a shorter --context"
            )
        } else {
            return Ok(());
        };
        Err(unusable(&self.path, why))
    }

    /// `count` windows from random places, one after the other. Each is a sequence and the token after it.
    pub fn draw(&mut self, shape: Shape, count: usize, random: &mut Random) -> Result<Vec<u32>> {
        range!();
        let mut bytes = vec![0; count * (shape.context + 1) * self.size];
        for window in bytes.chunks_mut((shape.context + 1) * self.size) {
            let first = random.bits() % (self.count - shape.context as u64);
            (self
                .file
                .seek(SeekFrom::Start(self.start + first * self.size as u64)))
            .and_then(|_| self.file.read_exact(window))
            .map_err(|error| unusable(&self.path, error))?;
        }
        let tokens = Vec::from_iter(bytes.chunks(self.size).map(little_endian));
        match tokens
            .iter()
            .find(|&&token| token as usize >= shape.vocabulary)
        {
            Some(token) => {
                let why = format!(
                    "it has the token {token}, and the model knows only {}",
                    shape.vocabulary
                );
                Err(unusable(&self.path, why))
            }
            None => Ok(tokens),
        }
    }
}
