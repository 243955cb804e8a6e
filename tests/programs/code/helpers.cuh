#pragma once

__device__ __forceinline__ float squared(float value) { return value * value; }

__device__ __forceinline__ float cubed(float value) { return squared(value) * value; }
