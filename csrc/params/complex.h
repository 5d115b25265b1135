// Complex numbers, over floats, doubles or vectors of floats. The functions on real numbers let a
// kernel be written once for both.
#pragma once

#include "params/inline.h"

namespace ssm {

template <typename T>
struct Complex {
  T re, im;

  friend SSM_IN_KERNEL Complex operator+(Complex a, Complex b) {
    return {a.re + b.re, a.im + b.im};
  }
  friend SSM_IN_KERNEL Complex operator-(Complex a, Complex b) {
    return {a.re - b.re, a.im - b.im};
  }
  friend SSM_IN_KERNEL Complex operator*(Complex a, Complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
};

// With a real number, or a vector of them.
template <typename T, typename Real>
SSM_IN_KERNEL Complex<T> scaled(Complex<T> a, Real factor) {
  return {a.re * factor, a.im * factor};
}

template <typename T, typename Real>
SSM_IN_KERNEL Complex<T> shifted(Complex<T> a, Real term) {
  return {a.re + term, a.im};
}

template <typename T>
SSM_IN_KERNEL T conjugate(T a) {
  return a;
}

template <typename T>
SSM_IN_KERNEL Complex<T> conjugate(Complex<T> a) {
  return {a.re, -a.im};
}

// a * b + c
template <typename T>
SSM_IN_KERNEL T multiply_add(T a, T b, T c) {
  return a * b + c;
}

template <typename T>
SSM_IN_KERNEL Complex<T> multiply_add(Complex<T> a, Complex<T> b, Complex<T> c) {
  return {a.re * b.re + (c.re - a.im * b.im), a.re * b.im + (c.im + a.im * b.re)};
}

// The real part of conjugate(a) * b.
template <typename T>
SSM_IN_KERNEL T inner(Complex<T> a, Complex<T> b) {
  return a.re * b.re + a.im * b.im;
}

template <typename Mask, typename T>
SSM_IN_KERNEL Complex<T> choose(Mask mask, Complex<T> yes, Complex<T> no) {
  return {mask ? yes.re : no.re, mask ? yes.im : no.im};
}

SSM_IN_KERNEL double in_double(float a) { return a; }
SSM_IN_KERNEL Complex<double> in_double(Complex<float> a) { return {a.re, a.im}; }

SSM_IN_KERNEL float in_float(double a) { return static_cast<float>(a); }
SSM_IN_KERNEL Complex<float> in_float(Complex<double> a) {
  return {in_float(a.re), in_float(a.im)};
}

}  // namespace ssm
