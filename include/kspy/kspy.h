/* kspy's C API: a kernel's symbol, parameters and code at run time, and control of a trace from inside.
 *
 * Link with the CMake target kspy::kspy or `pkg-config --libs kspy`, ahead of CUDA's libraries. Linking alone
 * traces nothing and starts nothing. Every function may be called from any thread.
 *
 * Later versions may add members at the end of any struct here. Only the library makes them.
 */
#ifndef KSPY_KSPY_H
#define KSPY_KSPY_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum kspy_status {
  KSPY_OK = 0,
  KSPY_ERROR_INVALID_ARGUMENT = 1,
  KSPY_ERROR_UNKNOWN_KERNEL = 2, /* The pointer or handle is no kernel that kspy knows. */
  KSPY_ERROR_BAD_IMAGE = 3,      /* Its image is damaged, or has no code for that architecture. */
  KSPY_ERROR_NOT_TRACED = 4      /* There is no trace to steer. A program can ignore this. */
} kspy_status;

/* Why the calling thread's last failed call failed. Valid until its next one. */
const char* kspy_last_error(void);

typedef struct kspy_param {
  uint32_t offset; /* In the packed arguments. */
  uint32_t size;
  const char* type; /* "float const*". NULL for an extern "C" kernel. */
} kspy_param;

typedef struct kspy_kernel {
  const char* symbol;    /* "_Z4axpyIfEviT_PKS0_PS0_", as cuModuleGetFunction takes it. */
  const char* signature; /* "void axpy<float>(int, float, float const*, float*)" */
  const char* label;     /* "axpy<float>", as in a log. */
  const kspy_param* params;
  size_t param_count;
  size_t packed_size;
  /* A fatbin, a cubin or PTX, as cuModuleLoadData takes it, or NULL: see kspy_keep_images. One that is part
   * of a library is valid while that library is loaded. */
  const void* image;
  size_t image_size;
} kspy_kernel;

/* For the address of a __global__ function. It needs no GPU. Offsets can depend on the architecture: give 90
 * for sm_90, or 0 for the newest in the image. Release the result with kspy_free_kernel. */
kspy_status kspy_find_kernel(const void* host_function, unsigned architecture, const kspy_kernel** kernel);

/* The same for a valid CUfunction or CUkernel. */
kspy_status kspy_find_driver_kernel(const void* handle, const kspy_kernel** kernel);

void kspy_free_kernel(const kspy_kernel* kernel);

/* From now on, keeps a copy of each image that the driver loads from the heap or from a file, until it is
 * unloaded. Without this, their kernels have no `image`. */
void kspy_keep_images(void);

/* Copies what `arguments` points to, as for cudaLaunchKernel, into kernel->packed_size bytes with zeroed
 * gaps. */
kspy_status kspy_pack_arguments(const kspy_kernel* kernel, void* const* arguments, void* packed,
                                size_t capacity);

typedef struct kspy_launch {
  const kspy_kernel* kernel; /* NULL if the call named no kernel. */
  const void* arguments;     /* Packed. NULL if there is no kernel, or the call passed none. */
  uint32_t grid[3];
  uint32_t block[3];
  uint32_t shared_bytes;
  int status; /* The driver's CUresult, or the runtime's cudaError_t if the call got no further. */
  void* stream;
} kspy_launch;

/* Runs on the launching thread, before the launch call returns. It must not call CUDA, and `launch` is valid
 * only until it returns. A launch that a stream captures is reported then, and not when its graph is
 * replayed. */
typedef void (*kspy_launch_callback)(const kspy_launch* launch, void* user_data);

/* Replaces the process's one callback. NULL removes it. A call that another thread is making may still
 * finish. */
void kspy_set_launch_callback(kspy_launch_callback callback, void* user_data);

/* Both take effect for this process, between its earlier launches and its later ones. */
kspy_status kspy_pause(void);
kspy_status kspy_resume(void);

/* Adds a `mark` record to the log. The name may have up to 4,096 bytes. */
kspy_status kspy_mark(const char* name);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
