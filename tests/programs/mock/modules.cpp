#include <deque>
#include <fstream>
#include <iterator>
#include <map>
#include <mutex>
#include <set>

#include "binary/extent.h"
#include "binary/image.h"
#include "mock.h"

struct Module {
  std::string image;
  Module* as_module = nullptr;  // If this is a library.
  std::map<std::pair<std::string, bool>, Function*> functions;
  std::map<std::string, int> variables = {};
};

namespace {

// Never destroyed: programs call the driver while they exit.
struct Pool {
  std::mutex mutex;
  std::vector<Function*> free;
  std::set<Module*> loaded;  // A context owns its modules, so one that is never unloaded is no leak.
};
Pool& pool = *new Pool();

Module* add_module(std::string image) {
  const std::lock_guard lock(pool.mutex);
  return *pool.loaded.insert(new Module{std::move(image), nullptr, {}}).first;
}

// MOCK_REFUSES names the call that fails, and MOCK_REFUSES_WITH its error.
Result refusal_of(const char* call) {
  const char* refused = std::getenv("MOCK_REFUSES");
  return refused != nullptr && std::string_view(refused) == call ? std::stoi(std::getenv("MOCK_REFUSES_WITH"))
                                                                 : 0;
}

Result load(Module** module, const void* image) {
  if (std::memcmp(image, &kspy::binary::kWrapperMagic, 4) == 0) {
    image = static_cast<const kspy::binary::FatbinWrapper*>(image)->container;
  }
  const auto read = [image](std::uint64_t offset, void* destination, std::size_t size) {
    const char* source = static_cast<const char*>(image) + offset;
    if (size == 4096) size = std::min(size, strnlen(source, size) + 1);  // Text ends at its NUL.
    std::memcpy(destination, source, size);
    return size;
  };
  // Unlike the real driver, it accepts damage: kspy must survive an image that only the driver understands.
  const std::uint64_t size = kspy::binary::image_extent(read, 1 << 24).value_or(0);
  *module = add_module(std::string(static_cast<const char*>(image), size));
  return 0;
}

Result find(Function** function, Module* module, const char* name, bool is_kernel) {
  const std::lock_guard lock(pool.mutex);
  Function*& known = module->functions[{name, is_kernel}];
  if (known == nullptr) {
    // The real driver reuses the handles of an unloaded module too, if not always.
    if (pool.free.empty()) pool.free.push_back(new Function());
    known = pool.free.back();
    pool.free.pop_back();
    *known = {module, name, {}, is_kernel, true};
    try {
      known->params = kspy::binary::Image(kspy::binary::as_bytes(module->image)).params(name, 90);
    } catch (const kspy::binary::FormatError&) {
      known->has_layout = false;
    }
  }
  *function = known;
  return 0;
}

template <bool IsKernel>
Result get_name(const char** name, const Function* function) {
  if (function == nullptr || function->is_kernel != IsKernel) return kInvalidHandle;
  *name = function->name.c_str();
  return 0;
}

template <bool IsKernel>
Result get_param(const Function* function, std::size_t index, std::size_t* offset, std::size_t* size) {
  if (function == nullptr || function->is_kernel != IsKernel || !function->has_layout) return kInvalidHandle;
  if (index >= function->params.size()) return kInvalidValue;
  *offset = function->params[index].offset;
  *size = function->params[index].size;
  return 0;
}

}  // namespace

std::string_view image_of(const Module* module) { return module->image; }
void* variable_of(Module* module, const std::string& name) { return &module->variables[name]; }

extern "C" {

Result cuModuleGetGlobal_v2(void** address, std::size_t* size, Module* module, const char* name) {
  *address = variable_of(module, name);
  return *size = sizeof(int), 0;
}
Result cuFuncGetAttribute(int* value, int attribute, Function* function) {
  constexpr int kMostThreads = 0;
  *value = function->attributes[attribute];
  if (attribute == kMostThreads && *value == 0) *value = 1024;
  return 0;
}
Result cuKernelGetAttribute(int* value, int attribute, Function* kernel, int) {
  if (const Result refusal = refusal_of(__func__)) return refusal;
  return cuFuncGetAttribute(value, attribute, kernel);
}
Result cuFuncSetAttribute(Function* function, int attribute, int value) {
  return function->attributes[attribute] = value, 0;
}

Result cuModuleLoadData(Module** module, const void* image) {
  if (const Result refusal = refusal_of(__func__)) return refusal;
  return load(module, image);
}
Result cuModuleLoadDataEx(Module** module, const void* image) { return load(module, image); }
Result cuModuleLoadFatBinary(Module** module, const void* image) { return load(module, image); }
Result cuLibraryLoadData(Module** library, const void* image) {
  if (const Result refusal = refusal_of(__func__)) return refusal;
  return load(library, image);
}

Result cuModuleLoad(Module** module, const char* path) {
  if (const Result refusal = refusal_of(__func__)) return refusal;
  std::ifstream file(path);
  *module = add_module(std::string(std::istreambuf_iterator<char>(file), {}));
  return 0;
}
Result cuLibraryLoadFromFile(Module** library, const char* path) { return cuModuleLoad(library, path); }

Result cuModuleUnload(Module* module) {
  const std::lock_guard lock(pool.mutex);
  for (const auto& [name, function] : module->functions) pool.free.push_back(function);
  pool.loaded.erase(module);
  delete module;
  return 0;
}
Result cuLibraryUnload(Module* library) { return cuModuleUnload(library); }

Result cuLibraryGetModule(Module** module, Module* library) {
  if (const Result refusal = refusal_of(__func__)) return refusal;
  if (library->as_module == nullptr) library->as_module = add_module(library->image);
  *module = library->as_module;
  return 0;
}

Result cuModuleGetFunction(Function** function, Module* module, const char* name) {
  if (const Result refusal = refusal_of(__func__)) return refusal;
  return find(function, module, name, false);
}
Result cuLibraryGetKernel(Function** kernel, Module* library, const char* name) {
  if (const Result refusal = refusal_of(__func__)) return refusal;
  return find(kernel, library, name, true);
}

Result cuKernelGetFunction(Function** function, const Function* kernel) {
  if (const Result refusal = refusal_of(__func__)) return refusal;
  Module* module = nullptr;
  cuLibraryGetModule(&module, kernel->module);
  return find(function, module, kernel->name.c_str(), false);
}

Result cuFuncGetName(const char** name, const Function* function) { return get_name<false>(name, function); }
Result cuKernelGetName(const char** name, const Function* kernel) { return get_name<true>(name, kernel); }

Result cuFuncGetParamInfo(const Function* function, std::size_t index, std::size_t* offset,
                          std::size_t* size) {
  return get_param<false>(function, index, offset, size);
}
Result cuKernelGetParamInfo(const Function* kernel, std::size_t index, std::size_t* offset,
                            std::size_t* size) {
  return get_param<true>(kernel, index, offset, size);
}

Result cuFuncGetModule(Module** module, const Function* function) {
  *module = function->module;
  return 0;
}
Result cuKernelGetLibrary(Module** library, const Function* kernel) {
  return cuFuncGetModule(library, kernel);
}
}
