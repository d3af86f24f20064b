//! Compiled kernels on disk.
//!
//! An entry is a checksum, then its key, symbols, users of variables, and image, each after its length. It is written
//! beside its place and renamed, so readers never see half of one. Whatever does not match in full
//! is a miss, and is replaced.

use std::io::Write;
use std::path::PathBuf;
use std::{fs, io};

use gpu_core::backend::setting;

use super::{Image, VariableUsers};

/// Past this many entries, the oldest half goes.
const ENTRIES: usize = 4096;

/// An entry's extension. Its number changes with the layout.
const EXTENSION: &str = "kernel3";

pub(super) struct DiskCache {
    folder: PathBuf,
}

/// FNV-1a, which is the same for every toolchain, as a folder that ships needs.
pub(super) fn hash(bytes: &[u8]) -> u64 {
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// An extension without its number.
fn stem(extension: &str) -> &str {
    extension.trim_end_matches(|it: char| it.is_ascii_digit())
}

impl DiskCache {
    pub fn at(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub fn from_settings() -> Option<Self> {
        let folder = match setting("GPULANE_CACHE_DIR") {
            Some(off) if off.eq_ignore_ascii_case("off") => return None,
            Some(folder) => PathBuf::from(folder),
            None => {
                let caches = setting("XDG_CACHE_HOME")
                    .or_else(|| setting("LOCALAPPDATA"))
                    .map(PathBuf::from);
                caches
                    .or_else(|| std::env::home_dir().map(|home| home.join(".cache")))?
                    .join("gpulane")
            }
        };
        Some(Self { folder })
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder
            .join(format!("{:016x}.{EXTENSION}", hash(key.as_bytes())))
    }

    pub fn get(&self, key: &str) -> Option<Image> {
        let file = fs::read(self.path(key)).ok()?;
        let (checksum, mut rest) = file.split_first_chunk()?;
        if u64::from_le_bytes(*checksum) != hash(rest) {
            return None;
        }
        let mut field = || {
            let (len, tail) = rest.split_first_chunk()?;
            let field;
            (field, rest) = tail.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)?;
            Some(field)
        };
        let (stored_key, symbols, variables, image) = (field()?, field()?, field()?, field()?);
        let symbols = str::from_utf8(symbols).ok()?;
        let variable_users = *VariableUsers::ALL.get(usize::from(*variables.first()?))?;
        (stored_key == key.as_bytes()).then(|| Image {
            bytes: image.to_vec(),
            symbols: symbols.lines().map(str::to_owned).collect(),
            variable_users,
            cached: true,
        })
    }

    pub fn put(&self, key: &str, image: &Image) -> io::Result<()> {
        self.keep(key, image)?;
        self.make_room(ENTRIES)
    }

    /// Like [`put`](Self::put), with no limit on the entries.
    pub fn keep(&self, key: &str, image: &Image) -> io::Result<()> {
        let mut body = Vec::new();
        let (symbols, variables) = (image.symbols.join("\n"), [image.variable_users as u8]);
        for field in [key.as_bytes(), symbols.as_bytes(), &variables, &image.bytes] {
            body.extend((field.len() as u64).to_le_bytes());
            body.extend(field);
        }
        fs::create_dir_all(&self.folder)?;
        // With an entry's extension, so that `make_room` clears what a killed process leaves.
        let mut unfinished = tempfile::Builder::new()
            .suffix(&format!(".unfinished.{EXTENSION}"))
            .make_in(&self.folder, |path| fs::File::create_new(path))?;
        unfinished.write_all(&[&hash(&body).to_le_bytes()[..], &body].concat())?;
        Ok(unfinished.into_temp_path().persist(self.path(key))?)
    }

    fn make_room(&self, most: usize) -> io::Result<()> {
        let files = self.folder.read_dir()?.flatten().map(|entry| entry.path());
        let mut entries: Vec<_> = files
            .filter(|path| {
                let extension = path.extension().and_then(|it| it.to_str());
                extension.is_some_and(|it| stem(it) == stem(EXTENSION) && it != stem(it))
            })
            .collect();
        if entries.len() >= most {
            entries.sort_by_cached_key(|path| {
                path.metadata()
                    .and_then(|metadata| metadata.modified())
                    .ok()
            });
            entries[..entries.len() / 2]
                .iter()
                .for_each(|path| drop(fs::remove_file(path)));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(byte: u8) -> Image {
        Image {
            bytes: vec![byte; 300],
            symbols: vec!["_Z1fv".into(), "g".into()],
            variable_users: VariableUsers::ALL[usize::from(byte) % 3],
            cached: true,
        }
    }

    fn cache() -> (tempfile::TempDir, DiskCache) {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("made/on/demand");
        (root, DiskCache { folder })
    }

    #[test]
    fn any_damage_is_a_miss_and_the_next_write_mends_it() {
        let (_root, cache) = cache();
        cache.put("key", &entry(7)).unwrap();
        let good = fs::read(cache.path("key")).unwrap();
        for at in 0..good.len() {
            let mut flipped = good.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &good[..at]] {
                fs::write(cache.path("key"), damaged).unwrap();
                assert_eq!(cache.get("key"), None);
            }
        }
        cache.put("key", &entry(7)).unwrap();
        assert_eq!(cache.get("key"), Some(entry(7)));
    }

    #[test]
    fn another_keys_entry_under_the_same_name_is_a_miss() {
        let (_root, cache) = cache();
        cache.put("one", &entry(1)).unwrap();
        fs::rename(cache.path("one"), cache.path("two")).unwrap();
        assert_eq!(cache.get("two"), None);
    }

    #[test]
    fn concurrent_writers_never_show_a_reader_a_broken_entry() {
        let (_root, cache) = cache();
        cache.put("key", &entry(0)).unwrap();
        std::thread::scope(|scope| {
            for writer in 0..4 {
                let cache = &cache;
                scope.spawn(move || {
                    for _ in 0..50 {
                        // Windows may refuse to replace a file that is being read.
                        assert!(cache.put("key", &entry(writer)).is_ok() || cfg!(windows));
                        let read = cache.get("key").expect("there is always a whole entry");
                        assert_eq!(read, entry(read.bytes[0]));
                    }
                });
            }
        });
        assert_eq!(cache.folder.read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_full_cache_drops_half_its_entries_and_no_other_file() {
        let (_root, cache) = cache();
        (0..6).for_each(|key| cache.put(&key.to_string(), &entry(key)).unwrap());
        fs::write(cache.folder.join("notes.txt"), "mine").unwrap();
        cache.make_room(6).unwrap();
        assert_eq!(cache.folder.read_dir().unwrap().count(), 4);
        assert!(cache.folder.join("notes.txt").exists());
    }
}
