// Linked into the API's users, with the linker's --wrap. No export can stand in for a function of a static
// runtime, which is nvcc's default. This needs nothing of C++ at run time.
#include "shim/package/static_runtime.h"

using RegisterFunction = void(void**, const void*, char*, const char*, int, void*, void*, void*, void*, int*);

#pragma GCC visibility push(default)
void** real_register_fatbin(void* wrapper) asm("__real___cudaRegisterFatBinary");
void real_unregister_fatbin(void** handle) asm("__real___cudaUnregisterFatBinary");
RegisterFunction real_register_function asm("__real___cudaRegisterFunction");
#pragma GCC visibility pop

void** register_fatbin(void* wrapper) asm("__wrap___cudaRegisterFatBinary");
void unregister_fatbin(void** handle) asm("__wrap___cudaUnregisterFatBinary");
RegisterFunction register_function asm("__wrap___cudaRegisterFunction");

void** register_fatbin(void* wrapper) {
  void** handle = real_register_fatbin(wrapper);
  kspy_note_fatbin(handle, wrapper);
  return handle;
}

void unregister_fatbin(void** handle) {
  kspy_forget_fatbin(handle);
  real_unregister_fatbin(handle);
}

void register_function(void** handle, const void* host_function, char* device_function, const char* name,
                       int thread_limit, void* thread, void* block, void* block_size, void* grid_size,
                       int* warp_size) {
  real_register_function(handle, host_function, device_function, name, thread_limit, thread, block,
                         block_size, grid_size, warp_size);
  kspy_note_function(handle, host_function, name);
}
