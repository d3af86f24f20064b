//! WGSL in several files, with types and constants from Rust.

use std::borrow::Cow;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use gpu_wgsl::{File, is_identifier};
use half::f16;

use super::Kernel;
use crate::error::error;
use crate::number::shape::{Description, Form, Shape};
use crate::{NumberType, Result, Scalar, Struct};

/// Named WGSL files in one scope, with type aliases, constants and structs from Rust.
///
/// Each file sees the declarations of all the others, in any order. Errors and the simulator's
/// reports give the file and its own line. Clones share the texts.
///
/// ```
/// # use gpu_core::{Grid, Number, Kernel, Result, Source};
/// # let stream = gpu_mock::Mock::builder().build().device(0)?.stream("main")?;
/// fn double<T: Number>() -> Result<Kernel> {
///     Source::new()
///         .file("common.wgsl", "fn twice(x: Number) -> Number { return x + x; }")
///         .file("double.wgsl", "
///             @group(0) @binding(0) var<storage, read_write> x: array<Number>;
///             @compute @workgroup_size(WIDTH)
///             fn double(@builtin(global_invocation_id) id: vec3u) {
///                 if id.x < arrayLength(&x) { x[id.x] = twice(x[id.x]); }
///             }")
///         .alias::<T>("Number")
///         .constant("WIDTH", 64u32)
///         .kernel("double")
/// }
///
/// let mut x = stream.upload(&[1.5f64, 2.0])?;
/// stream.launch(&double::<f64>()?, Grid::threads(2), (&mut x,))?;
/// assert_eq!(stream.download(&x)?.wait()?, [3.0, 4.0]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use = "a source does nothing until `kernel` is called"]
pub struct Source {
    files: Vec<(Arc<str>, Arc<Cow<'static, str>>)>,
    declarations: Vec<Declaration>,
    /// The first call that made no sense, for `kernel` to report.
    mistake: Option<String>,
}

/// A line of WGSL that a method wrote.
#[derive(Clone)]
struct Declaration {
    method: &'static str,
    name: String,
    text: String,
    caller: &'static Location<'static>,
}

impl Source {
    /// A source with no files.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the file `name`. It is only a label: nothing is read from disk.
    ///
    /// Any file may start with `enable`, which then holds for all. Adding the same file again changes
    /// nothing, so two parts of a program can each add what they need. Reports follow the line markers of a
    /// preprocessor, such as `#line 7 "other.wgsl"`.
    pub fn file(mut self, name: impl AsRef<str>, text: impl Into<Cow<'static, str>>) -> Self {
        let (name, text) = (name.as_ref(), text.into());
        match self.files.iter().find(|(known, _)| **known == *name) {
            Some((_, known)) if **known == text => {}
            Some(_) => return self.mistaken(format!("two different files are named {name:?}")),
            None => self.files.push((name.into(), Arc::new(text))),
        }
        self
    }

    /// Declares `name` as WGSL's type for `T`, with the `enable` that this needs.
    ///
    /// `T` is a number of 16 to 64 bits, a [`Struct`], or an array of them. Two to four numbers are a
    /// vector. A later alias of the same name takes this one's place.
    #[track_caller]
    pub fn alias<T: Scalar>(self, name: &str) -> Self {
        let (source, ty) = self.type_of::<T>("alias");
        if ty == name {
            return source;
        }
        let text = format!("{}alias {name} = {ty};", directive(&T::SHAPE));
        source.declared("alias", name, text)
    }

    /// Declares `name` as a `const` with the type and the exact value of `value`.
    ///
    /// Unlike an `override`, it can size any array. A later constant of the same name takes this
    /// one's place.
    #[track_caller]
    pub fn constant(self, name: &str, value: impl Constant) -> Self {
        value.declare(self, name)
    }

    /// Declares the struct `T`, and the structs in it, with the layout that it has in Rust.
    #[track_caller]
    pub fn declare<T: Struct>(self) -> Self {
        self.type_of::<T>("declare").0
    }

    /// The compute entry point `entry`. A source can make any number of kernels.
    ///
    /// # Errors
    ///
    /// `Compile`, with the file, the line and a caret. That includes a name, a type or a value from
    /// Rust that WGSL cannot have.
    pub fn kernel(&self, entry: &str) -> Result<Kernel> {
        self.kernel_with(entry, &[])
    }

    /// Like [`kernel`](Self::kernel), with values for the source's `override` constants.
    pub fn kernel_with(&self, entry: &str, overrides: &[(&str, f64)]) -> Result<Kernel> {
        if let Some(why) = &self.mistake {
            return Err(error!(Compile, "kernel `{entry}` does not compile: {why}"));
        }
        let label = |it: &Declaration| format!("<`{}` at {}>", it.method, it.caller);
        let labels = Vec::from_iter(self.declarations.iter().map(label));
        let written = labels.iter().zip(&self.declarations);
        let files = (written.map(|(name, it)| File::new(name, &it.text)))
            .chain(self.files.iter().map(|(name, text)| File::new(name, text)));
        let program = gpu_wgsl::compile_files(&Vec::from_iter(files), entry, overrides);
        Kernel::compiled(entry, program)
    }

    fn mistaken(mut self, why: String) -> Self {
        self.mistake.get_or_insert(why);
        self
    }

    #[track_caller]
    fn declared(mut self, method: &'static str, name: &str, text: String) -> Self {
        let caller = Location::caller();
        if !is_identifier(name) {
            return self.mistaken(format!(
                "{name:?}, given to `{method}` at {caller}, is reserved in WGSL or is no name there"
            ));
        }
        // Two different structs of one name both stay, for the compiler to show.
        let is_replaced = |it: &Declaration| {
            (it.method, &*it.name) == (method, name) && (method != "declare" || it.text == text)
        };
        self.declarations.retain(|it| !is_replaced(it));
        let name = name.to_owned();
        self.declarations.push(Declaration {
            method,
            name,
            text,
            caller,
        });
        self
    }

    /// Declares the structs in `T`, and gives its type in WGSL.
    #[track_caller]
    fn type_of<T: Scalar>(self, method: &str) -> (Self, String) {
        let (shape, name, caller) = (T::SHAPE, std::any::type_name::<T>(), Location::caller());
        let source = match shape.innermost() {
            _ if !(shape.has_a_type(Form::Plain) && shape.is_dense(Form::Plain)) => {
                self.mistaken(format!(
                    "WGSL has no type for `{name}`, given to `{method}` at {caller}\n\
                     help: use a number of 16 to 64 bits, a struct that derives `gpulane::Struct`, or an \
                     array of them; pad an array's vectors of three to four"
                ))
            }
            Shape::Struct(description) => self.with_struct(description),
            _ => self,
        };
        (source, shape.wgsl(Form::Plain))
    }

    #[track_caller]
    fn with_struct(mut self, description: &Description) -> Self {
        let mut text = String::new();
        for field in description.members() {
            if let Shape::Struct(inner) = field.shape.innermost() {
                self = self.with_struct(inner);
            }
            text += Some(directive(&field.shape))
                .filter(|it| !text.contains(it))
                .unwrap_or("");
        }
        self.declared("declare", description.name, text + &description.wgsl())
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files = self.files.iter().map(|(name, _)| name);
        let declarations = self.declarations.iter().map(|it| &it.text);
        f.debug_struct("Source")
            .field("files", &Vec::from_iter(files))
            .field("declarations", &Vec::from_iter(declarations))
            .finish()
    }
}

/// The `enable` that the numbers of `shape` need.
fn directive(shape: &Shape) -> &'static str {
    match shape.innermost() {
        Shape::Number(number) => number.wgsl_directive(),
        _ => "",
    }
}

/// A value for [`Source::constant`]: a `bool`, or any [`Scalar`] that WGSL has a type for.
#[diagnostic::on_unimplemented(
    note = "pass a `bool` or a fixed-width number; `usize` needs a cast"
)]
pub trait Constant: sealed::Constant {}

mod sealed {
    pub trait Constant {
        #[doc(hidden)]
        #[track_caller]
        fn declare(&self, source: super::Source, name: &str) -> super::Source;
    }
}

impl Constant for bool {}
impl sealed::Constant for bool {
    fn declare(&self, source: Source, name: &str) -> Source {
        source.declared("constant", name, format!("const {name} = {self};"))
    }
}

impl<T: Scalar> Constant for T {}
impl<T: Scalar> sealed::Constant for T {
    fn declare(&self, source: Source, name: &str) -> Source {
        let (source, _) = source.type_of::<T>("constant");
        let Some(value) = literal(&T::SHAPE, Form::Plain, bytemuck::bytes_of(self)) else {
            return source.mistaken(format!(
                "`{name}`, given to `constant` at {}, holds an infinity, a NaN or a `bf16`, which no constant of WGSL can\n\
                 help: pass it as a uniform, or give a `bf16` as an `f32`",
                Location::caller()
            ));
        };
        let text = format!("{}const {name} = {value};", directive(&T::SHAPE));
        source.declared("constant", name, text)
    }
}

/// The value at the start of `bytes`, in WGSL.
fn literal(shape: &Shape, form: Form, bytes: &[u8]) -> Option<String> {
    let parts: Option<Vec<_>> = match *shape {
        Shape::Opaque => None,
        Shape::Number(number) => return number_literal(number, &bytes[..number.size()]),
        Shape::Array(element, count) => (0..count)
            .map(|at| literal(element, form, &bytes[at * element.size()..]))
            .collect(),
        Shape::Struct(description) => (description.members())
            .map(|field| literal(&field.shape, field.form, &bytes[field.offset..]))
            .collect(),
    };
    Some(format!("{}({})", shape.wgsl(form), parts?.join(", ")))
}

fn number_literal(number: NumberType, bytes: &[u8]) -> Option<String> {
    use bytemuck::pod_read_unaligned as read;
    let float = |value: f32, suffix| value.is_finite().then(|| format!("{value:e}{suffix}"));
    Some(match number {
        NumberType::I16 => format!("i16({})", read::<i16>(bytes)),
        NumberType::U16 => format!("u16({})", read::<u16>(bytes)),
        NumberType::I32 => format!("i32({})", read::<i32>(bytes)),
        NumberType::U32 => format!("{}u", read::<u32>(bytes)),
        // A literal has no sign, so the lowest number has none.
        NumberType::I64 if read::<i64>(bytes) == i64::MIN => format!("i64(-{} - 1)", i64::MAX),
        NumberType::I64 => format!("i64({})", read::<i64>(bytes)),
        NumberType::U64 => format!("{}lu", read::<u64>(bytes)),
        NumberType::F16 => float(read::<f16>(bytes).to_f32(), "h")?,
        NumberType::F32 => float(read(bytes), "f")?,
        NumberType::F64 => format!(
            "{:e}lf",
            Some(read::<f64>(bytes)).filter(|it| it.is_finite())?
        ),
        _ => return None,
    })
}
