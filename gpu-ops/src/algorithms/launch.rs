//! Puts a kernel's source and its arguments together, one binding at a time.

use std::collections::BTreeSet;
use std::fmt::{Display, Write};

use bytemuck::Pod;
use gpu_core::{
    Argument, Device, DeviceKind, Grid, Kernel, NumberType, Result, Scalar, Slice, SliceMut,
    Source, Stream, Workload,
};

use super::element::{Element, Kind, Named};
use super::sequence::Shape;
use crate::kernels::Kernels;

/// The threads of a workgroup, unless a launch says otherwise.
pub const THREADS: usize = 256;

/// About as many workgroups as a large GPU runs at once.
pub const RESIDENT: usize = 1024;

/// A name and a text.
type File<Text> = (&'static str, Text);

/// All that decides a kernel.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Recipe {
    entry: &'static str,
    threads: usize,
    numbers: BTreeSet<NumberType>,
    declarations: String,
    users: Vec<File<String>>,
}

/// One launch. It is public only so that the sealed traits can name it.
#[expect(missing_debug_implementations, reason = "users cannot reach it")]
pub struct Launch<'a> {
    recipe: Recipe,
    files: Vec<File<&'static str>>,
    arguments: Vec<Box<dyn Argument + 'a>>,
    shape: Shape<'a>,
    /// What the kernel reads and writes of the device's memory, for a profile.
    pub bytes: usize,
}

impl<'a> Launch<'a> {
    /// A launch over the items of `shape`.
    pub fn new(entry: &'static str, shape: Shape<'a>) -> Self {
        let mut launch = Self {
            recipe: Recipe {
                entry,
                threads: THREADS,
                numbers: BTreeSet::new(),
                declarations: String::with_capacity(1024),
                users: Vec::new(),
            },
            files: Vec::new(),
            arguments: Vec::new(),
            shape,
            bytes: 0,
        };
        launch.include([wgsl!("thread")]);
        launch.value("capacity", "u32", shape.len as u32);
        match shape.count {
            Some(count) => {
                launch.read("counted", "u32", count);
                launch.declare("fn count_items() -> u32 { return min(counted, capacity); }");
            }
            None => launch.declare("fn count_items() -> u32 { return capacity; }"),
        }
        launch
    }

    pub fn threads(&mut self, threads: usize) {
        self.recipe.threads = threads;
    }

    pub fn include(&mut self, files: impl IntoIterator<Item = File<&'static str>>) {
        for file in files {
            self.declare(format_args!("// {}", file.0));
            self.files.push(file);
        }
    }

    /// Adds a line of WGSL.
    pub fn declare(&mut self, line: impl Display) {
        let _ = writeln!(self.recipe.declarations, "{line}");
    }

    /// Adds WGSL that the user wrote, unless it is there already.
    pub fn include_users(&mut self, name: &'static str, text: String) {
        if !text.is_empty() && self.recipe.users.iter().all(|file| file.1 != text) {
            self.recipe.users.push((name, text));
        }
    }

    pub fn enable(&mut self, number: NumberType) {
        self.recipe.numbers.insert(number);
    }

    /// Declares `Wide`, and the functions of `wide.wgsl`.
    pub fn compute_in<W: Element>(&mut self) {
        let (name, words) = (W::NAME, size_of::<W>() / 4);
        let (bits, infinity) = match words {
            1 => ("u32", "0x7f800000u"),
            _ => ("u64", "0x7ff0000000000000lu"),
        };
        let is_float = matches!(W::KIND, Kind::Float(_));
        self.enable(W::TYPE);
        self.include([wgsl!("wide")]);
        self.declare(format_args!(
            "alias Wide = {name}; alias Bits = {bits}; const WIDE_WORDS = {words}u; \
             const IS_FLOAT = {is_float}; const INFINITY = {infinity};"
        ));
    }

    /// Passes `argument`, and gives the attributes for its variable.
    pub fn pass(&mut self, argument: impl Argument + 'a) -> impl Display + 'static {
        struct Attributes(usize);
        impl Display for Attributes {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "@group(0) @binding({})", self.0)
            }
        }
        self.arguments.push(Box::new(argument));
        Attributes(self.arguments.len() - 1)
    }

    fn bind(&mut self, space: &str, name: impl Display, ty: impl Display, it: impl Argument + 'a) {
        let attributes = self.pass(it);
        self.declare(format_args!("{attributes} var<{space}> {name}: {ty};"));
    }

    pub fn value(&mut self, name: impl Display, ty: &str, value: impl Scalar) {
        self.bind("uniform", name, ty, value);
    }

    pub fn read<T: Pod>(&mut self, name: impl Display, ty: impl Display, data: Slice<'a, T>) {
        self.bind("storage", name, ty, data);
    }

    pub fn write<T: Pod>(&mut self, name: impl Display, ty: impl Display, data: SliceMut<'a, T>) {
        self.bind("storage, read_write", name, ty, data);
    }

    /// An array of which the kernel reads all.
    pub fn input<T: Element>(&mut self, name: impl Display, data: Slice<'a, T>) {
        self.enable(T::TYPE);
        self.bytes += data.len() * size_of::<T>();
        self.read(name, format_args!("array<{}>", T::NAME), data);
    }

    /// An array of which the kernel writes all.
    pub fn output<T: Element>(&mut self, name: &str, data: SliceMut<'a, T>) {
        self.enable(T::TYPE);
        self.bytes += data.len() * size_of::<T>();
        self.write(name, format_args!("array<{}>", T::NAME), data);
    }

    /// Declares `results`, and `store(i, x)` for a wide `x`.
    pub fn results<T: Element>(&mut self, results: SliceMut<'a, T>) {
        self.output("results", results);
        let (wide, narrow) = (T::Wide::NAME, T::NARROW);
        self.declare(format_args!(
            "fn store(i: u32, x: {wide}) {{ results[i] = {narrow}(x); }}"
        ));
    }

    #[track_caller]
    pub fn run(self, stream: &Stream, groups: usize) -> Result<()> {
        static KERNELS: Kernels<Recipe> = Kernels::new();
        let kernel = KERNELS.get(self.recipe, |recipe| recipe.compile(&self.files))?;
        let known = self.shape.count.is_none();
        let _declared = known.then(|| Workload::new(0, self.bytes as u64).enter());
        let grid = Grid::groups([groups.max(1) as u32, 1, 1]);
        stream.launch(&kernel, grid, self.arguments)
    }
}

impl Recipe {
    fn compile(&self, files: &[File<&str>]) -> Result<Kernel> {
        let directives = String::from_iter(self.numbers.iter().map(|it| it.wgsl_directive()));
        let declarations = format!("const THREADS = {}u;\n{}", self.threads, self.declarations);
        let ours = [files, &[("declarations", &declarations)]].concat();
        // Where the user has declared one of our names, ours gives way.
        let users = BTreeSet::from_iter(self.users.iter().flat_map(|file| declared(&file.1)));
        let names = ours.iter().flat_map(|file| declared(file.1));
        let taken = BTreeSet::from_iter(names.filter(|name| users.contains(name)));
        let rename = |text: &str| {
            let mut renamed = String::new();
            for part in text.split_inclusive(|c| !is_in_name(c)) {
                let word = part.trim_end_matches(|c| !is_in_name(c));
                let suffix = if taken.contains(word) { "_ops" } else { "" };
                renamed.extend([word, suffix, &part[word.len()..]]);
            }
            renamed
        };
        let mut source = Source::new().file("directives", directives);
        for (name, text) in &ours {
            source = source.file(name, rename(text));
        }
        for (at, (name, text)) in self.users.iter().enumerate() {
            let namesakes = self.users[..at]
                .iter()
                .filter(|file| file.0 == *name)
                .count();
            source = source.file(format!("{name}{}", "'".repeat(namesakes)), text.clone());
        }
        let kernel = source.kernel(&rename(self.entry))?;
        Ok(kernel)
    }
}

pub fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// The names that `text` may declare for the whole module.
fn declared(text: &str) -> impl Iterator<Item = &str> {
    const BEFORE: &str =
        "fn const override struct alias private workgroup uniform storage read_write";
    let words = (text.lines())
        .flat_map(|line| line.split("//").take(1))
        .flat_map(|code| code.split(|c| !is_in_name(c)))
        .filter(|word| !word.is_empty());
    (words.clone().zip(words.skip(1)))
        .filter(|(before, _)| BEFORE.split(' ').any(|it| it == *before))
        .map(|(_, name)| name)
}

/// Whether a few workgroups should loop over the tiles, because the device may find far fewer than
/// there is room for. lavapipe ends a long loop early, so it always gets one for each.
pub fn is_resident(device: &Device, shape: Shape<'_>) -> bool {
    shape.count.is_some() && device.info().kind != DeviceKind::Software
}

/// The workgroups for up to `tiles` tiles.
pub fn groups(device: &Device, shape: Shape<'_>, tiles: usize) -> usize {
    match is_resident(device, shape) {
        true => tiles.min(RESIDENT),
        false => tiles,
    }
}

/// Whether several workgroups with a whole tile in workgroup memory fit on one multiprocessor.
pub fn is_roomy(device: &Device) -> bool {
    device.info().limits.shared_bytes >= 96 << 10
}

/// The items for each thread: the odd number up to `most` that keeps a tile within workgroup memory,
/// beside `other_bytes` there.
pub fn run_length(device: &Device, most: usize, item_bytes: usize, other_bytes: usize) -> usize {
    if device.info().kind == DeviceKind::Software {
        // It has no latency to hide, and takes seconds to compile a long run.
        return 3;
    }
    let room = (device.info().limits.shared_bytes as usize).saturating_sub(other_bytes);
    let fitting = (room / (THREADS * item_bytes).max(1)).clamp(1, most);
    (fitting - 1) | 1
}
