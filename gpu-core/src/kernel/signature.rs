//! Checks a launch's arguments against the kernel's parameters.

use gpu_wgsl::Layout;

use super::Kernel;
use super::argument::{Data, Passed, Type};
use crate::backend::{Access, ParameterKind};
use crate::error::error;
use crate::{NumberType, Result};

/// The type of one parameter: as a native kernel declares it, as WGSL does, or both.
pub(super) struct Expected {
    native: Option<Type>,
    wgsl: Option<Binding>,
}

/// What a launch needs to know of a WGSL type, laid out for a quick check.
struct Binding {
    layout: Layout,
    number: Option<NumberType>,
    /// The bytes before the runtime-sized array, or of the whole type if there is none.
    fixed: usize,
    stride: Option<usize>,
    alignment: usize,
    padded: bool,
}

impl Expected {
    pub fn new(native: Option<Type>, wgsl: Option<&Layout>) -> Self {
        let wgsl = wgsl.map(|layout| Binding {
            number: layout.only_scalar().and_then(|scalar| {
                NumberType::ALL
                    .iter()
                    .copied()
                    .find(|number| number.to_string() == scalar.name())
            }),
            fixed: layout.size() as usize,
            stride: layout.runtime_array().map(|array| array.stride() as usize),
            alignment: layout.scalar_alignment() as usize,
            padded: layout.has_padding(),
            layout: layout.clone(),
        });
        Self { native, wgsl }
    }

    /// Why the declared native type does not suit the twin's, if it does not.
    pub fn twin_mismatch(&self, kind: ParameterKind) -> Option<String> {
        let (native, binding) = self.native.as_ref().zip(self.wgsl.as_ref())?;
        (!binding.takes(native, kind)).then(|| binding.type_mismatch(native))
    }

    #[inline]
    fn mismatch(&self, kind: ParameterKind, passed: &Passed<'_>) -> Option<String> {
        let given = &passed.ty;
        match (kind, passed.data) {
            (ParameterKind::Value, Data::Buffer(..)) => {
                return Some("it is a value, but a buffer was given".into());
            }
            (ParameterKind::Buffer(_), Data::Value(_)) => {
                return Some(format!("it is a buffer, but a `{}` was given", given.name));
            }
            (ParameterKind::Buffer(Access::Write), Data::Buffer(_, Access::Read)) => {
                return Some("the kernel may write it, so pass it as `&mut`".into());
            }
            _ => {}
        }
        if let Some(native) = self.native.as_ref().filter(|native| native.id != given.id) {
            return Some(format!(
                "it is declared with `{}`, but was given `{}`",
                native.name, given.name
            ));
        }
        let binding = self.wgsl.as_ref()?;
        if !binding.takes(given, kind) {
            return Some(binding.type_mismatch(given));
        }
        let Data::Buffer(view, _) = passed.data else {
            return None;
        };
        binding.extent_mismatch(given, view.offset, view.len)
    }
}

impl Binding {
    #[inline]
    fn takes(&self, given: &Type, kind: ParameterKind) -> bool {
        let same_numbers = given.number.is_none() || given.number == self.number;
        if kind == ParameterKind::Value {
            return same_numbers && given.size == self.fixed;
        }
        let unit = match self.stride {
            Some(stride) if self.fixed == 0 => stride,
            // No one Rust type is both a header and the elements after it, so plain words do too.
            Some(_) => return same_numbers || self.number.is_none(),
            None => self.fixed,
        };
        same_numbers && (given.size == unit || (given.number.is_some() && !self.padded))
    }

    #[cold]
    fn type_mismatch(&self, given: &Type) -> String {
        let unit = self
            .stride
            .filter(|_| self.fixed == 0)
            .unwrap_or(self.fixed);
        let help = if given.size == unit {
            "use the same number type on both sides"
        } else {
            "WGSL's layout may have padding that the Rust type needs too"
        };
        format!(
            "it is `{}` ({unit} bytes each), but was given `{}` ({} bytes)\nhelp: {help}",
            self.layout, given.name, given.size
        )
    }

    #[inline]
    fn extent_mismatch(&self, given: &Type, offset: usize, bytes: usize) -> Option<String> {
        let layout = &self.layout;
        if offset & (self.alignment - 1) != 0 {
            return Some(format!(
                "`{layout}` must start at a multiple of {} bytes, but the slice starts at byte {offset}",
                self.alignment
            ));
        }
        let Some(rest) = bytes.checked_sub(self.fixed) else {
            return Some(format!(
                "`{layout}` needs {} bytes, but the buffer has {bytes}",
                self.fixed
            ));
        };
        let stride = self.stride?;
        let whole = (self.fixed == 0 && given.size == stride) || rest.is_multiple_of(stride);
        if !whole {
            return Some(format!(
                "`{layout}` has elements of {stride} bytes, and {bytes} bytes end inside one"
            ));
        }
        (rest as u64 > u64::from(u32::MAX) * stride as u64).then(|| {
            format!(
                "WGSL's limit is {} elements in one array; launch it over slices",
                u32::MAX
            )
        })
    }
}

impl Kernel {
    #[inline]
    pub(crate) fn check_arguments(&self, passed: &[Passed<'_>]) -> Result<()> {
        let parameters = &self.code().parameters;
        if passed.len() != parameters.len() {
            let names: Vec<_> = parameters
                .iter()
                .map(|parameter| parameter.name.as_str())
                .collect();
            return Err(error!(
                InvalidArgument,
                "{self} takes {} arguments ({}), but was given {}",
                names.len(),
                names.join(", "),
                passed.len()
            ));
        }
        for (at, ((parameter, expected), passed)) in parameters
            .iter()
            .zip(&self.0.expected)
            .zip(passed)
            .enumerate()
        {
            if let Some(why) = expected.mismatch(parameter.kind, passed) {
                return Err(error!(
                    InvalidArgument,
                    "argument {} (`{}`) of {self} does not fit: {why}",
                    at + 1,
                    parameter.name
                ));
            }
        }
        Ok(())
    }
}
