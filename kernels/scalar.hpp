// Arithmetic that every formula shares, in the C++ that all backends compile.
//
// Kernel headers are compiled once per instruction set. They keep internal linkage, or the linker
// could hand the AVX-512 copy of a function to the baseline loops.
//
// Metal compiles this header, formulas.hpp, the rules' formulas and formats/ (but for its sets). So
// they are C++14 with no double, lambda or base class. Every pointer and reference is RT_THREAD, or
// RT_UNIFORM for a kernel's arguments, and every variable outside a function is RT_CONSTANT.
#pragma once

#ifdef __METAL_VERSION__
#include <metal_stdlib>
#define RT_THREAD thread
#define RT_UNIFORM constant
#else
#include <float.h>
#include <math.h>
#include <string.h>
#define RT_THREAD
#define RT_UNIFORM
#endif
#define RT_CONSTANT RT_UNIFORM constexpr

#include "kernels/batch.h"

#ifdef __CUDACC__
#define RT_INLINE __device__ __forceinline__
#else
#define RT_INLINE inline __attribute__((always_inline))
#endif

namespace {

// The compiler may not fuse operations by itself, or a loop's tail could round unlike its body.
// multiply_add is the one place that fuses.
#ifdef __METAL_VERSION__
RT_INLINE float multiply_add(float a, float b, float c) { return metal::fma(a, b, c); }
RT_INLINE float square_root(float x) { return metal::precise::sqrt(x); }
RT_INLINE float absolute(float x) { return metal::fabs(x); }

template <class To, class From> RT_INLINE To same_bits(From from) { return as_type<To>(from); }
#else
#if defined(__CUDACC__) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
RT_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
RT_INLINE double multiply_add(double a, double b, double c) { return fma(a, b, c); }
#else
template <class T> RT_INLINE T multiply_add(T a, T b, T c) { return a * b + c; }
#endif

RT_INLINE float square_root(float x) { return sqrtf(x); }
RT_INLINE double square_root(double x) { return sqrt(x); }

RT_INLINE float absolute(float x) { return fabsf(x); }
RT_INLINE double absolute(double x) { return fabs(x); }

template <class To, class From> RT_INLINE To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <class T> constexpr rt_dtype dtype_of = sizeof(T) == 4 ? RT_FLOAT32 : RT_FLOAT64;
#endif

// Both keep a NaN in `x`.
template <class T> RT_INLINE T at_least(T x, T bound) { return bound > x ? bound : x; }
template <class T> RT_INLINE T at_most(T x, T bound) { return bound < x ? bound : x; }

// rt_constants in the type that a formula computes in.
template <class T> struct Constants {
#define RT_DECLARE(name) T name;
    RT_FOR_EACH_CONSTANT(RT_DECLARE)
#undef RT_DECLARE
    T own[RT_OWN_CONSTANT_LIMIT];
    T headroom, inverse_headroom;
    T keeps_second;    // 1 or 0: a factor that, unlike second_keep, cannot underflow
    T smallest_normal; // of the type that results are stored in
    T quotient_limit;  // what a rule's `tighten` found; only the proof reads it

    // `Exact` has the fields of rt_constants.
    template <class Exact> RT_INLINE Constants(const RT_UNIFORM Exact &exact, T least_stored) {
#define RT_ROUND(name) name = T(exact.name);
        RT_FOR_EACH_CONSTANT(RT_ROUND)
#undef RT_ROUND
        for (int i = 0; i < RT_OWN_CONSTANT_LIMIT; i++)
            own[i] = T(exact.own[i]);
        keeps_second = exact.second_keep != 0 ? T(1) : T(0);
        smallest_normal = least_stored;
        quotient_limit = T(INFINITY);
        headroom = inverse_headroom = T(1);
        const bool is_double = sizeof(T) == 8;
        if (!is_double && exact.root_headroom > 1) {
            const T root_headroom = T(exact.root_headroom);
            headroom = root_headroom * root_headroom;
            inverse_headroom = T(1) / headroom;
            second_keep = second_keep * headroom;
            second_gain = second_gain * headroom;
            root_correction = root_correction / root_headroom;
        }
    }
};

} // namespace
