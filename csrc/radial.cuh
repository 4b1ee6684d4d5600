// The kernel functions in CUDA. mmd_cuda/profiles.py and triton_kernels/radial.py are their twins.
#pragma once
#include "plan.cuh"

namespace mmd {

#ifdef __CUDA_ARCH__
#define MMD_APPROXIMATE(name, instruction, exact)                      \
  MMD_DEVICE float name(float x) {                                     \
    asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));     \
    return x;                                                          \
  }                                                                    \
  MMD_DEVICE double name(double x) { return exact; }
#else
#define MMD_APPROXIMATE(name, instruction, exact) \
  template <class T>                              \
  MMD_DEVICE T name(T x) { return T(exact); }
#endif
MMD_APPROXIMATE(power_of_two, "ex2", exp2(x))
MMD_APPROXIMATE(inverse_root, "rsqrt", rsqrt(x))
MMD_APPROXIMATE(inverse, "rcp", 1 / x)

template <class T>
MMD_DEVICE T decay(T x) { return power_of_two(x * T(-kLog2e)); }

// sqrt(t) and its inverse, which is taken as 0 at t = 0: coincident points get no gradient at a cusp.
template <class T>
MMD_DEVICE T root_of(T t, T& inverted) {
  inverted = t > T(sizeof(T) == 4 ? 1e-37 : 1e-300) ? inverse_root(t) : T(0);
  return t * inverted;
}

// One term's f(t), and minus its derivative.
template <Family kFamily, class T>
MMD_DEVICE void radial(T t, T alpha, T& value, T& fall) {
  T inverted;
  if constexpr (kFamily == Family::kGaussian) {
    value = fall = power_of_two(-t);
  } else if constexpr (kFamily == Family::kLaplace) {
    value = decay(root_of(t, inverted));
    fall = T(0.5) * value * inverted;
  } else if constexpr (kFamily == Family::kMatern32) {
    T root = root_of(3 * t, inverted), tail = decay(root);
    value = tail + root * tail;
    fall = T(1.5) * tail;
  } else if constexpr (kFamily == Family::kMatern52) {
    T root = root_of(5 * t, inverted), tail = decay(root), linear = tail + root * tail;
    value = linear + T(5.0 / 3) * t * tail;
    fall = T(5.0 / 6) * linear;
  } else if constexpr (kFamily == Family::kRationalQuadratic) {
    inverted = inverse(1 + t);
    value = alpha == 1 ? inverted : alpha == T(0.5) ? inverse_root(1 + t) : decay(alpha * log1p(t));
    fall = alpha * value * inverted;
  } else if constexpr (kFamily == Family::kEnergy) {
    value = -root_of(t, inverted);
    fall = T(0.5) * inverted;
  } else {
    value = t, fall = -1;
  }
}

// Five Gaussians at ratio 2, from the widest one's exponent. Squaring doubles an error, so p^4 gets its own exponential.
template <class T>
MMD_DEVICE void ladder(T distance, T widest_rate, T& value, T& fall) {
  T p1 = power_of_two(distance * -widest_rate), p4 = power_of_two(distance * (-4 * widest_rate));
  T p8 = p4 * p4, wide = fma(p1, p1, p1), narrow = fma(p8, p8, p8);
  value = wide + (p4 + narrow);
  fall = fma(T(8), fma(p8, p8, narrow), fma(T(4), p4, fma(p1, p1, wide)));
}

template <Family kFamily, class T, int N>
MMD_DEVICE void add_terms(const Profile& profile, const Plan<T>& plan, const T (&distance)[N], T (&value)[N], T (&fall)[N]) {
#pragma unroll
  for (int k = 0; k < N; ++k) value[k] = fall[k] = 0;
  T alpha = T(profile.parameter[0]), farthest = T(sizeof(T) == 4 ? 1e30 : 1e300);  // so that 0 * t stays 0
#pragma unroll 1
  for (int s = 0; s < profile.terms; ++s) {
    T rate = plan.rate[s], amplitude = plan.amplitude[s], steepness = plan.steepness[s];
#pragma unroll
    for (int k = 0; k < N; ++k) {
      T t = fmin(distance[k] * rate, farthest), term, term_fall;
      radial<kFamily>(t, alpha, term, term_fall);
      value[k] += amplitude * (profile.moment ? t * term_fall : term);
      fall[k] += steepness * term_fall;
    }
  }
}

// The kernel at N distances at once, so that they share the cost of the branches.
template <class T, int N>
MMD_DEVICE void evaluate(const Profile& profile, const Plan<T>& plan, const T (&distance)[N], T (&value)[N], T (&fall)[N]) {
  if (plan.is_ladder) {
#pragma unroll
    for (int k = 0; k < N; ++k) ladder(distance[k], plan.rate[4], value[k], fall[k]);
    return;
  }
#define MMD_FAMILY(name) \
  case Family::name: return add_terms<Family::name>(profile, plan, distance, value, fall)
  switch (profile.family) {
    MMD_FAMILY(kGaussian);
    MMD_FAMILY(kLaplace);
    MMD_FAMILY(kMatern32);
    MMD_FAMILY(kMatern52);
    MMD_FAMILY(kRationalQuadratic);
    MMD_FAMILY(kEnergy);
    default:
    MMD_FAMILY(kDistance);
  }
#undef MMD_FAMILY
}

}  // namespace mmd
