//! Items that a WGSL expression computes.

use std::fmt::{self, Write};
use std::marker::PhantomData;

use gpu_core::{Result, SliceMut, Stream};

use super::element::{Element, Named};
use super::launch::{Launch, THREADS, groups, is_in_name};
use super::sequence::{Sequence, Shape};
use crate::layout::misfit;
use crate::{Input, Output};

/// A sequence of `T` whose items a WGSL expression computes. They are never stored: the expression
/// becomes part of the kernel that uses them.
///
/// In the expression `i` is the item's index, and `f16` and `bf16` inputs are `f32`s. Its value is
/// converted to `T`. Each different text is compiled once, so pass numbers that change with
/// [`value`](Self::value).
///
/// ```
/// # use gpu_core::Reduce;
/// # use gpu_ops::{self as ops, Map};
/// # let stream = gpu_mock::Mock::builder().build().device(0)?.stream("main")?;
/// let (x, mut error) = (stream.upload(&[1.0f32, 2.0, 4.0])?, stream.empty::<f32>(1)?);
/// let distances = Map::<f32>::new("abs(x - goal)").each("x", &x).value("goal", 1.5f32);
/// ops::reduce(&stream, distances, &mut error, Reduce::Max)?;
/// assert_eq!(stream.download(&error)?.wait()?, [2.5]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[must_use]
pub struct Map<'a, T> {
    expression: &'a str,
    functions: Vec<&'a str>,
    operands: Vec<(&'a str, Box<dyn Operand + 'a>)>,
    len: Option<usize>,
    item: PhantomData<T>,
}

/// Flags for [`select`](super::select), from an expression such as `energy > cut`.
pub type Predicate<'a> = Map<'a, u32>;

impl<'a, T: Element> Map<'a, T> {
    /// The values of `expression`.
    pub fn new(expression: &'a str) -> Self {
        Self {
            expression,
            functions: Vec::new(),
            operands: Vec::new(),
            len: None,
            item: PhantomData,
        }
    }

    /// Makes `name` the element `i` of `data`. All of these have the map's length.
    pub fn each<U: Element>(self, name: &'a str, data: impl Input<U> + 'a) -> Self {
        self.with(name, Each(data, PhantomData))
    }

    /// Makes `name` the whole of `data`, as a WGSL `array` that functions see too.
    pub fn array<U: Element>(self, name: &'a str, data: impl Input<U> + 'a) -> Self {
        self.with(name, Array(data, PhantomData))
    }

    /// Makes `name` a number.
    pub fn value<U: Element<Wide = U>>(self, name: &'a str, value: U) -> Self {
        self.with(name, Value(value))
    }

    /// Adds WGSL functions, constants and structs for the expression to use.
    pub fn functions(mut self, wgsl: &'a str) -> Self {
        self.functions.push(wgsl);
        self
    }

    /// Gives a map with no [`each`](Self::each) its length.
    pub fn len(mut self, len: usize) -> Self {
        self.len = Some(len);
        self
    }

    fn with(mut self, name: &'a str, operand: impl Operand + 'a) -> Self {
        self.operands.push((name, Box::new(operand)));
        self
    }
}

trait Operand {
    /// The length that it gives its map.
    fn len(&self) -> Option<usize> {
        None
    }

    /// Binds it, as `global` unless the user's functions must see it. Gives the type and the value
    /// of its parameter, if it has one.
    fn bind<'a>(&'a self, name: &str, global: String, launch: &mut Launch<'a>) -> Parameter;
}

type Parameter = Option<(&'static str, String)>;

struct Each<S, T>(S, PhantomData<T>);
struct Array<S, T>(S, PhantomData<T>);
struct Value<T>(T);

impl<T: Element, S: Input<T>> Operand for Each<S, T> {
    fn len(&self) -> Option<usize> {
        Some(self.0.as_slice().len())
    }

    fn bind<'a>(&'a self, _: &str, global: String, launch: &mut Launch<'a>) -> Parameter {
        launch.input(&global, self.0.as_slice());
        Some((T::Wide::NAME, format!("{}({global}[i])", T::WIDEN)))
    }
}

impl<T: Element, S: Input<T>> Operand for Array<S, T> {
    fn bind<'a>(&'a self, name: &str, _: String, launch: &mut Launch<'a>) -> Parameter {
        launch.enable(T::TYPE);
        let attributes = launch.pass(self.0.as_slice());
        let variable = format!("{attributes} var<storage> {name}: array<{}>;\n", T::NAME);
        launch.include_users("Map::array", variable);
        None
    }
}

impl<T: Element> Operand for Value<T> {
    fn bind<'a>(&'a self, _: &str, global: String, launch: &mut Launch<'a>) -> Parameter {
        launch.enable(T::TYPE);
        launch.value(&global, T::NAME, self.0);
        Some((T::NAME, global))
    }
}

impl<T: Element> Sequence for Map<'_, T> {
    type Item = T;

    fn shape(&self, default: Option<usize>) -> Result<Shape<'_>> {
        let refuse = |why: String| misfit(format_args!("map `{}`", self.expression.trim()), why);
        let mut len = self.len;
        for (name, operand) in &self.operands {
            if *name == "i" || name.is_empty() || !name.chars().all(is_in_name) {
                let why = "a name is letters, digits and `_`, and `i` is the index";
                return Err(refuse(format!("{name:?} cannot name an input: {why}")));
            }
            match (len, operand.len()) {
                (Some(len), Some(its)) if len != its => {
                    return Err(refuse(format!(
                        "there are {len} items, but `{name}` has {its}"
                    )));
                }
                (_, its) => len = len.or(its),
            }
        }
        let unknown = || refuse("it has no length; give it one with `each` or `len`".into());
        Shape::whole(len.or(default).ok_or_else(unknown)?)
    }

    fn declare<'a>(&'a self, name: &str, launch: &mut Launch<'a>) {
        let (mut parameters, mut arguments) = (String::from("i: u32"), String::from("i"));
        for (at, (own_name, operand)) in self.operands.iter().enumerate() {
            if let Some((ty, value)) = operand.bind(own_name, format!("{name}_{at}"), launch) {
                let _ = write!(parameters, ", {own_name}: {ty}");
                let _ = write!(arguments, ", {value}");
            }
        }
        for functions in &self.functions {
            launch.include_users("Map::functions", format!("{functions}\n"));
        }
        let (ty, wide, narrow, expression) = (T::NAME, T::Wide::NAME, T::NARROW, self.expression);
        launch.enable(T::TYPE);
        launch.include_users(
            "Map::new",
            format!("fn {name}_map({parameters}) -> {wide} {{ return {wide}({expression}\n); }}\n"),
        );
        launch.declare(format_args!(
            "fn {name}(i: u32) -> {ty} {{ return {narrow}({name}_map({arguments})); }}"
        ));
    }
}

impl<T> fmt::Debug for Map<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Map")
            .field(&self.expression)
            .finish_non_exhaustive()
    }
}

/// Stores `items`, which are usually a [`Map`]. In its expression `old` is what the result held.
///
/// ```
/// # use gpu_ops::{self as ops, Map};
/// # let stream = gpu_mock::Mock::builder().build().device(0)?.stream("main")?;
/// let (x, mut y) = (stream.upload(&[1.0f32, 2.0])?, stream.upload(&[10.0f32, 20.0])?);
/// ops::map(&stream, Map::new("a * x + old").value("a", 3.0f32).each("x", &x), &mut y)?;
/// assert_eq!(stream.download(&y)?.wait()?, [13.0, 26.0]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[track_caller]
pub fn map<T: Element>(
    stream: &Stream,
    items: impl Sequence<Item = T>,
    mut results: impl Output<T>,
) -> Result<()> {
    let results = results.as_slice_mut();
    let shape = items.shape(Some(results.len()))?.unsegmented("map")?;
    shape.matches("map", "results", results.len())?;
    store(stream, shape, &items, results)
}

/// Stores as many of `items` as `shape` has.
#[track_caller]
pub(super) fn store<T: Element>(
    stream: &Stream,
    shape: Shape<'_>,
    items: &impl Sequence<Item = T>,
    results: SliceMut<'_, T>,
) -> Result<()> {
    const RUN: usize = 4;
    let (ty, wide, widen) = (T::NAME, T::Wide::NAME, T::WIDEN);
    let mut launch = Launch::new("map", shape);
    launch.include([wgsl!("map")]);
    items.declare("item", &mut launch);
    launch.output("results", results);
    launch.declare(format_args!(
        "const RUN = {RUN}u; alias Item = {ty}; alias Wide = {wide};\n\
         fn widen(x: Item) -> Wide {{ return {widen}(x); }}"
    ));
    let tiles = shape.len.div_ceil(THREADS * RUN);
    launch.run(stream, groups(stream.device(), shape, tiles))
}
