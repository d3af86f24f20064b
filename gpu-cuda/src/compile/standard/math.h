// NVRTC declares the functions, with their overloads for `float`, but not in `std`.
#pragma once
#undef INFINITY
#undef NAN
#define INFINITY (1.0f / 0.0f)
#define NAN (0.0f / 0.0f)
#define HUGE_VAL (1.0 / 0.0)
#define HUGE_VALF INFINITY

#define M_E 2.71828182845904523536
#define M_LOG2E 1.44269504088896340736
#define M_LOG10E 0.434294481903251827651
#define M_LN2 0.693147180559945309417
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.785398163397448309616
#define M_1_PI 0.318309886183790671538
#define M_2_PI 0.636619772367581343076
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.707106781186547524401

namespace std {
using ::abs; using ::isfinite; using ::isinf; using ::isnan; using ::signbit;

// An integer counts as a `double`, and so does a `float` beside another type.
template <class T> __device__ auto __as_double(T x) -> decltype(x % 2, 0.0);
__device__ double __as_double(float);
__device__ double __as_double(double);

#define __NAMED(name) using ::name; using ::name##f;
#define __UNARY(name) __NAMED(name) template <class T> \
    __device__ auto name(T x) -> decltype(__as_double(x)) { return ::name(double(x)); }
#define __BINARY(name) __NAMED(name) template <class T, class U> \
    __device__ auto name(T x, U y) -> decltype(__as_double(x) + __as_double(y)) { return ::name(double(x), double(y)); }

__UNARY(acos) __UNARY(acosh) __UNARY(asin) __UNARY(asinh) __UNARY(atan) __UNARY(atanh) __UNARY(cbrt) __UNARY(ceil)
__UNARY(cos) __UNARY(cosh) __UNARY(erf) __UNARY(erfc) __UNARY(exp) __UNARY(exp2) __UNARY(expm1) __UNARY(fabs)
__UNARY(floor) __UNARY(lgamma) __UNARY(log) __UNARY(log10) __UNARY(log1p) __UNARY(log2) __UNARY(logb)
__UNARY(nearbyint) __UNARY(rint) __UNARY(round) __UNARY(sin) __UNARY(sinh) __UNARY(sqrt) __UNARY(tan) __UNARY(tanh)
__UNARY(tgamma) __UNARY(trunc)
__BINARY(atan2) __BINARY(copysign) __BINARY(fdim) __BINARY(fmax) __BINARY(fmin) __BINARY(fmod) __BINARY(hypot)
__BINARY(nextafter) __BINARY(pow) __BINARY(remainder)
__NAMED(fma) __NAMED(frexp) __NAMED(ilogb) __NAMED(ldexp) __NAMED(llrint) __NAMED(llround) __NAMED(lrint)
__NAMED(lround) __NAMED(modf) __NAMED(remquo) __NAMED(scalbln) __NAMED(scalbn)

#undef __NAMED
#undef __UNARY
#undef __BINARY
}
