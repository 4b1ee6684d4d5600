// Stands in for <cuda_fp16.h>: IEEE binary16, in arithmetic that any g++ has.
#pragma once
#include <math.h>

#include <cstdint>

struct __half {
  uint16_t bits;
};

inline float __half2float(__half half) {
  int exponent = half.bits >> 10 & 31, fraction = half.bits & 1023;
  float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return half.bits >> 15 ? -size : size;
}

inline __half __float2half(float value) {
  float size = fabsf(value);
  int sign = signbit(value) ? 0x8000 : 0;
  if (!(size < 65520)) return {uint16_t(sign | (isnan(size) ? 0x7e00 : 0x7c00))};
  int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
  return {uint16_t(sign | (((exponent + 14) << 10) + int(nearbyintf(ldexpf(size, 10 - exponent)))))};
}
