// A library that is linked to the driver. It tells a test's script what its calls are bound to.
#include <map>
#include <string_view>

extern "C" {

void cuLaunchKernel();
void cuLaunchKernel_ptsz();
void cuLaunchKernelEx();
void cuLaunchKernelEx_ptsz();
void cuLaunchCooperativeKernel();
void cuLaunchCooperativeKernel_ptsz();
void cuGetProcAddress_v2();

void* linked_address(const char* name) {
  const std::map<std::string_view, void (*)()> functions = {
      {"cuLaunchKernel", cuLaunchKernel},
      {"cuLaunchKernel_ptsz", cuLaunchKernel_ptsz},
      {"cuLaunchKernelEx", cuLaunchKernelEx},
      {"cuLaunchKernelEx_ptsz", cuLaunchKernelEx_ptsz},
      {"cuLaunchCooperativeKernel", cuLaunchCooperativeKernel},
      {"cuLaunchCooperativeKernel_ptsz", cuLaunchCooperativeKernel_ptsz},
      {"cuGetProcAddress_v2", cuGetProcAddress_v2}};
  return reinterpret_cast<void*>(functions.at(name));
}
}

extern "C" int cuModuleLoadData(void** module, const void* image);

extern "C" int load_module(void** module, const void* image) {
  // Stored, so that this is no tail call: the hook must see this library as its caller.
  const volatile int result = cuModuleLoadData(module, image);
  return result;
}
