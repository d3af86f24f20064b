//! Checks a launch's arguments against the kernel's parameters.

use gpu_wgsl::Layout;

use super::Kernel;
use super::argument::{Data, Passed, Type};
use crate::backend::{Access, ParameterKind};
use crate::error::error;
use crate::{Error, NumberType, Result};

/// The type of one parameter: as a native kernel declares it, as WGSL does, or both.
pub(crate) struct Expected {
    kind: ParameterKind,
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
    pub(super) fn new(kind: ParameterKind, native: Option<Type>, wgsl: Option<&Layout>) -> Self {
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
        Self { kind, native, wgsl }
    }

    /// Why the declared native type does not suit the twin's, if it does not.
    pub(super) fn twin_mismatch(&self) -> Option<String> {
        let (native, binding) = self.native.as_ref().zip(self.wgsl.as_ref())?;
        (!binding.takes(native, self.kind)).then(|| binding.type_mismatch(native))
    }

    /// The access that the kernel has to `passed`, if that fits.
    #[inline(always)]
    pub fn check(&self, passed: &Passed<'_>) -> Result<Access, Misfit> {
        let access = match (self.kind, passed.data) {
            (ParameterKind::Value, Data::Value(_)) => Access::Read,
            (ParameterKind::Value, Data::Buffer(..)) => return Err(Misfit::NotAValue),
            (ParameterKind::Buffer(_), Data::Value(_)) => return Err(Misfit::NotABuffer),
            (ParameterKind::Buffer(Access::Write), Data::Buffer(_, Access::Read)) => {
                return Err(Misfit::NotMutable);
            }
            (ParameterKind::Buffer(access), Data::Buffer(..)) => access,
        };
        if let Some(native) = self
            .native
            .as_ref()
            .filter(|native| native.id != passed.ty.id)
        {
            return Err(Misfit::NotDeclared(native.name));
        }
        match (&self.wgsl, passed.data) {
            (Some(binding), _) if !binding.takes(&passed.ty, self.kind) => Err(Misfit::Layout),
            (Some(binding), Data::Buffer(view, _)) => binding
                .check_extent(&passed.ty, view.phase(), view.len)
                .map(|()| access),
            _ => Ok(access),
        }
    }
}

/// Why an argument does not fit. The words come later, so that a launch that fits stays short.
#[derive(Clone, Copy)]
pub(crate) enum Misfit {
    NotAValue,
    NotABuffer,
    NotMutable,
    NotDeclared(&'static str),
    Layout,
    Misaligned { offset: usize },
    TooShort { bytes: usize },
    EndsInside { bytes: usize },
    TooLong,
}

impl Binding {
    #[inline(always)]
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

    #[inline(always)]
    fn check_extent(&self, given: &Type, offset: usize, bytes: usize) -> Result<(), Misfit> {
        if offset & (self.alignment - 1) != 0 {
            return Err(Misfit::Misaligned { offset });
        }
        let rest = bytes
            .checked_sub(self.fixed)
            .ok_or(Misfit::TooShort { bytes })?;
        let Some(stride) = self.stride else {
            return Ok(());
        };
        if !((self.fixed == 0 && given.size == stride) || rest.is_multiple_of(stride)) {
            return Err(Misfit::EndsInside { bytes });
        }
        if rest as u64 > u64::from(u32::MAX) * stride as u64 {
            return Err(Misfit::TooLong);
        }
        Ok(())
    }

    fn explain(&self, given: &Type, misfit: Misfit) -> String {
        let Self {
            layout,
            alignment,
            fixed,
            ..
        } = self;
        match misfit {
            Misfit::Misaligned { offset } => format!(
                "`{layout}` must start at a multiple of {alignment} bytes, but the slice starts at byte {offset}"
            ),
            Misfit::TooShort { bytes } => {
                format!("`{layout}` needs {fixed} bytes, but the buffer has {bytes}")
            }
            Misfit::EndsInside { bytes } => format!(
                "`{layout}` has elements of {} bytes, and {bytes} bytes end inside one",
                self.stride.unwrap_or(0)
            ),
            Misfit::TooLong => format!(
                "WGSL's limit is {} elements in one array; launch it over slices",
                u32::MAX
            ),
            _ => self.type_mismatch(given),
        }
    }
}

impl Kernel {
    /// What each of `count` arguments must be.
    #[inline(always)]
    pub(crate) fn check_count(&self, count: usize) -> Result<&[Expected]> {
        #[cold]
        fn refuse(kernel: &Kernel, count: usize) -> Error {
            let names: Vec<_> = kernel
                .code()
                .parameters
                .iter()
                .map(|parameter| parameter.name.as_str())
                .collect();
            error!(
                InvalidArgument,
                "{kernel} takes {} arguments ({}), but was given {count}",
                names.len(),
                names.join(", ")
            )
        }
        if self.0.expected.len() == count {
            Ok(&self.0.expected)
        } else {
            Err(refuse(self, count))
        }
    }

    /// The error for the argument `at`.
    #[cold]
    pub(crate) fn refuse(&self, at: usize, given: Type, misfit: Misfit) -> Error {
        let why = match misfit {
            Misfit::NotAValue => "it is a value, but a buffer was given".into(),
            Misfit::NotABuffer => format!("it is a buffer, but a `{}` was given", given.name),
            Misfit::NotMutable => "the kernel may write it, so pass it as `&mut`".into(),
            Misfit::NotDeclared(name) => format!(
                "it is declared with `{name}`, but was given `{}`",
                given.name
            ),
            _ => self.0.expected[at]
                .wgsl
                .as_ref()
                .map(|binding| binding.explain(&given, misfit))
                .unwrap_or_default(),
        };
        let name = &self.code().parameters[at].name;
        error!(
            InvalidArgument,
            "argument {} (`{name}`) of {self} does not fit: {why}",
            at + 1
        )
    }
}
