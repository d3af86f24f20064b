//! Cooperative matrices: what a kernel may do with them, and what that needs of a device.
//!
//! naga checks little more than the scalar types.

use std::collections::BTreeSet;

use naga::valid::{FunctionInfo, ModuleInfo};
use naga::{
    AddressSpace, BinaryOperator, CooperativeData, CooperativeRole, Expression, Function, Handle,
    Module, Scalar, Span, Statement, TypeInner,
};

use crate::{Error, ErrorKind, WgslFeature, walk};

type Value = Handle<Expression>;

/// Vulkan and `ldmatrix` want each row of a matrix to start at a multiple of this many bytes.
const ROW_ALIGNMENT: u32 = 16;

/// Where a load or a store finds its matrix. All counts are in elements of the array.
#[derive(Debug)]
pub struct Tile {
    /// The pointer to the array.
    pub array: Value,
    /// `None` if it is runtime-sized.
    pub length: Option<u32>,
    /// The rows of the matrix, and its columns.
    pub side: u32,
    /// The length of a row.
    pub run: u32,
    /// What the first index and the stride must be multiples of.
    pub alignment: u32,
}

/// The side, the scalar and the role of a matrix.
fn shape(ty: &TypeInner) -> Option<(u32, Scalar, CooperativeRole)> {
    match *ty {
        TypeInner::CooperativeMatrix {
            rows, scalar, role, ..
        } => Some((rows as u32, scalar, role)),
        _ => None,
    }
}

impl Tile {
    /// `None` unless the pointer is to an element of an array that starts at an aligned byte.
    pub fn of(
        module: &Module,
        function: &Function,
        info: &FunctionInfo,
        data: &CooperativeData,
        matrix: Value,
    ) -> Option<Self> {
        let ty = |value: Value| info[value].ty.inner_with(&module.types);
        let target = |pointer| match *ty(pointer) {
            TypeInner::Pointer { base, space } => Some((&module.types[base].inner, space)),
            _ => None,
        };
        let outer = |pointer: Value| match function.expressions[pointer] {
            Expression::Access { base, .. } => Some((base, 0)),
            Expression::AccessIndex { base, index } => Some((base, index as usize)),
            _ => None,
        };
        let (array, _) = outer(data.pointer)?;
        let (&TypeInner::Array { base, size, stride }, space) = target(array)? else {
            return None;
        };
        let (components, scalar) = module.types[base].inner.vector_size_and_scalar()?;
        let is_storage = matches!(space, AddressSpace::Storage { .. });
        let mut path = std::iter::successors(outer(array), |&(base, _)| outer(base));
        let is_aligned = path.all(|(base, index)| match target(base) {
            Some((TypeInner::Array { stride, .. }, _)) => stride % ROW_ALIGNMENT == 0,
            // Only a binding's structs have WGSL's offsets on every backend.
            Some((TypeInner::Struct { members, .. }, _)) => {
                is_storage && members[index].offset % ROW_ALIGNMENT == 0
            }
            _ => false,
        });
        let (side, ..) = shape(ty(matrix))?;
        let length = match size.resolve(module.to_ctx()).ok()? {
            naga::proc::IndexableLength::Known(length) => Some(length),
            naga::proc::IndexableLength::Dynamic => None,
        };
        let run = side * u32::from(scalar.width) / stride;
        let is_fit = (is_storage || space == AddressSpace::WorkGroup)
            && components != Some(naga::VectorSize::Tri)
            && length.is_none_or(|length| length >= run);
        (is_aligned && is_fit).then_some(Self {
            array,
            length,
            side,
            run,
            alignment: ROW_ALIGNMENT / stride,
        })
    }
}

/// The products that a device may have: the side, the type of the factors and that of the sums.
const PRODUCTS: [(u32, Scalar, Scalar, WgslFeature); 6] = [
    (8, Scalar::F16, Scalar::F32, WgslFeature::Matrix8F16F32),
    (8, Scalar::F16, Scalar::F16, WgslFeature::Matrix8F16),
    (8, Scalar::F32, Scalar::F32, WgslFeature::Matrix8F32),
    (16, Scalar::F16, Scalar::F32, WgslFeature::Matrix16F16F32),
    (16, Scalar::F16, Scalar::F16, WgslFeature::Matrix16F16),
    (16, Scalar::F32, Scalar::F32, WgslFeature::Matrix16F32),
];

/// Whether `ty` is a matrix, or arrays of them.
pub(super) fn is_all_matrices(module: &Module, ty: &TypeInner) -> bool {
    match *ty {
        TypeInner::Array { base, .. } => is_all_matrices(module, &module.types[base].inner),
        _ => shape(ty).is_some(),
    }
}

fn holds_matrix(module: &Module, ty: &TypeInner) -> bool {
    let holds = |part: Handle<naga::Type>| holds_matrix(module, &module.types[part].inner);
    match ty {
        TypeInner::Array { base, .. } => holds(*base),
        TypeInner::Struct { members, .. } => members.iter().any(|member| holds(member.ty)),
        other => shape(other).is_some(),
    }
}

/// Refuses what some backend could not do, and gives the products that the kernel needs.
pub(super) fn check(
    source: &str,
    module: &Module,
    info: &ModuleInfo,
) -> Result<BTreeSet<WgslFeature>, Error> {
    let refuse =
        |message: &str, span: Span| Error::new(ErrorKind::Invalid, message).at(source, span);
    let (mut features, mut shapes) = (BTreeSet::new(), Vec::new());
    for (function, info) in walk::functions(module, info) {
        let ty = |value: Value| info[value].ty.inner_with(&module.types);
        let mut tiles = Vec::new();
        for (value, expression) in function.expressions.iter() {
            let span = function.expressions.get_span(value);
            let operands = walk::operands(expression).into_iter();
            let operands = Vec::from_iter(operands.map(|operand| shape(ty(operand))));
            shapes.extend(shape(ty(value)).filter(|new| !shapes.contains(new)));
            match (expression, &operands[..]) {
                (Expression::CooperativeLoad { data, .. }, _) => tiles.push((*data, value)),
                (Expression::CooperativeMultiplyAdd { .. }, &[Some(a), Some(b), Some(c)]) => {
                    let is_it = |it: &&(_, _, _, _)| {
                        [(it.0, it.1), (it.0, it.1), (it.0, it.2)]
                            == [a, b, c].map(|it| (it.0, it.1))
                    };
                    let product = PRODUCTS.iter().find(is_it).ok_or_else(|| {
                        refuse("no device multiplies matrices of these types", span).help(
                            "give all three one size, both factors one type, and the sums that type or `f32`",
                        )
                    })?;
                    features.insert(product.3);
                }
                (
                    Expression::Binary {
                        op: BinaryOperator::Add | BinaryOperator::Subtract,
                        ..
                    },
                    _,
                )
                | (
                    Expression::Binary {
                        op: BinaryOperator::Multiply,
                        ..
                    },
                    [None, _] | [_, None],
                ) => {}
                (Expression::Compose { .. }, _) if shape(ty(value)).is_none() => {}
                _ if operands.iter().all(Option::is_none) => {}
                _ => {
                    let help = "they have `+`, `-`, `*` with a number, and `coopMultiplyAdd`; \
                                for anything else, store the matrix and work on its elements";
                    return Err(
                        refuse("cooperative matrices do not have this operation", span).help(help),
                    );
                }
            }
        }
        walk::each(&function.body, &mut |statement| {
            if let Statement::CooperativeStore { target, data } = *statement {
                tiles.push((data, target));
            }
        });
        for (data, matrix) in tiles {
            let span = |value| function.expressions.get_span(value);
            if Tile::of(module, function, info, &data, matrix).is_none() {
                let message =
                    "a cooperative matrix cannot be loaded or stored through this pointer";
                return Err(refuse(message, span(data.pointer)).help(
                    "pass `&x[i]`, where `x` is an array of numbers, `vec2` or `vec4` in storage or workgroup \
                     memory that starts at a multiple of 16 bytes and holds a row or more",
                ));
            }
        }
    }
    if shapes.is_empty() {
        return Ok(features);
    }

    for (handle, variable) in module.global_variables.iter() {
        if variable.space != AddressSpace::Private
            && holds_matrix(module, &module.types[variable.ty].inner)
        {
            let span = module.global_variables.get_span(handle);
            let error = refuse(
                "a cooperative matrix can only be in a function or private variable",
                span,
            );
            return Err(error.help("share its elements with `coopStore` and `coopLoad`"));
        }
    }
    let [width, ..] = module.entry_points[0].workgroup_size;
    if width % 32 != 0 {
        let message =
            format!("cooperative matrices take whole subgroups, but the workgroup is {width} wide");
        let error = Error::new(ErrorKind::Invalid, message);
        return Err(error.help("make the first number of `@workgroup_size` a multiple of 32"));
    }
    // A device has only the types of its products, also for a matrix that is in none.
    for (side, scalar, role) in shapes {
        let has_it = |it: &&(u32, Scalar, Scalar, _)| {
            (
                it.0,
                if role == CooperativeRole::C {
                    it.2
                } else {
                    it.1
                },
            ) == (side, scalar)
        };
        let products = Vec::from_iter(PRODUCTS.iter().filter(has_it).map(|it| it.3));
        if !products.iter().any(|it| features.contains(it)) {
            features.extend(products.first());
        }
    }
    Ok(features)
}
