// All of `cuda::std` would bring its math too, and make `sqrt` ambiguous after `using namespace std`.
#pragma once
#include <cuda/std/type_traits>

namespace std {
#define __NAMED(name) using ::cuda::std::name;
#define __TYPE(name) __NAMED(name) __NAMED(name##_t)
#define __VALUE(name) __NAMED(name) __NAMED(name##_v)

__NAMED(integral_constant) __NAMED(bool_constant) __NAMED(true_type) __NAMED(false_type) __NAMED(void_t)
__TYPE(add_const) __TYPE(add_pointer) __TYPE(common_type) __TYPE(conditional) __TYPE(decay) __TYPE(enable_if)
__TYPE(invoke_result) __TYPE(make_signed) __TYPE(make_unsigned) __TYPE(remove_const) __TYPE(remove_cv)
__TYPE(remove_extent) __TYPE(remove_pointer) __TYPE(remove_reference) __TYPE(underlying_type)
__VALUE(conjunction) __VALUE(disjunction) __VALUE(negation) __VALUE(is_arithmetic) __VALUE(is_array)
__VALUE(is_base_of) __VALUE(is_class) __VALUE(is_const) __VALUE(is_constructible) __VALUE(is_convertible)
__VALUE(is_empty) __VALUE(is_enum) __VALUE(is_floating_point) __VALUE(is_integral) __VALUE(is_invocable)
__VALUE(is_pointer) __VALUE(is_reference) __VALUE(is_same) __VALUE(is_scalar) __VALUE(is_signed)
__VALUE(is_standard_layout) __VALUE(is_trivially_copyable) __VALUE(is_unsigned) __VALUE(is_void)

#undef __NAMED
#undef __TYPE
#undef __VALUE
}
