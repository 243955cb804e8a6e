// Prints what the API says of kernels of every kind, one JSON line each, and of the launches that it then
// makes.
#include <cstdio>
#include <fstream>
#include <kspy/kspy.hpp>

struct alignas(64) Aligned {
  int value;
};

namespace {
__global__ void hidden(int /*count*/) {}
}  // namespace

static __global__ void internal(double /*scale*/) {}
extern "C" __global__ void plain(char /*letter*/, float /*scale*/) {}
__global__ void aligned(char /*letter*/, Aligned /*aligned*/) {}
__global__ void empty() {}

template <typename Body>
__global__ void apply(int* out, Body body) {
  *out = body();
}

void print_hex(const void* bytes, std::size_t size) {
  for (std::size_t at = 0; at < size; ++at) std::printf("%02x", static_cast<const unsigned char*>(bytes)[at]);
}

template <typename... Params>
void show(const char* key, const kspy::TypedKernel<Params...>& kernel, Params... arguments) {
  std::printf(R"({"key":"%s","symbol":"%s","signature":"%s","params":[)", key, kernel->symbol,
              kernel->signature);
  for (std::size_t index = 0; index < kernel->param_count; ++index) {
    const kspy_param& param = kernel->params[index];
    std::printf(R"(%s[%u,%u,"%s"])", index > 0 ? "," : "", param.offset, param.size,
                param.type != nullptr ? param.type : "");
  }
  std::printf(R"(],"packed":")");
  print_hex(kernel.pack(arguments...).data(), kernel->packed_size);
  std::printf("\"}\n");
  std::ofstream(std::string(key) + ".fatbin")
      .write(static_cast<const char*>(kernel->image), static_cast<std::streamsize>(kernel->image_size));
}

void on_launch(const kspy_launch* launch, void* /*user_data*/) {
  std::printf(R"({"key":"launch","symbol":"%s","grid":%u,"status":%d,"packed":")", launch->kernel->symbol,
              launch->grid[0], launch->status);
  print_hex(launch->arguments, launch->kernel->packed_size);
  std::printf("\"}\n");
}

int main() {
  const int captured = 0x01020304;
  const auto lambda = [captured] __device__() { return captured; };
  const auto other_lambda = [captured] __device__() { return -captured; };
  int* out = nullptr;
  show("hidden", kspy::TypedKernel(&hidden), 7);
  show("internal", kspy::TypedKernel(&internal), 0.5);
  show("plain", kspy::TypedKernel(&plain), 'a', 2.0F);
  show("empty", kspy::TypedKernel(&empty));
  show("sm_90", kspy::TypedKernel(&aligned, 90), 'a', Aligned{});
  show("sm_100", kspy::TypedKernel(&aligned, 100), 'a', Aligned{});
  show("lambda", kspy::TypedKernel(&apply<std::decay_t<decltype(lambda)>>), out, lambda);
  show("other_lambda", kspy::TypedKernel(&apply<std::decay_t<decltype(other_lambda)>>), out, other_lambda);
  for (const auto& [function, architecture] :
       {std::pair(reinterpret_cast<void*>(&on_launch), 0U), {reinterpret_cast<void*>(&empty), 50}}) {
    try {
      kspy::Kernel::from_host_function(function, architecture);
    } catch (const kspy::Error& error) {
      std::printf("{\"key\":\"error %d\",\"message\":\"%s\"}\n", error.status, error.what());
    }
  }

  kspy_set_launch_callback(on_launch, nullptr);
  hidden<<<3, 1>>>(9);
  kspy_set_launch_callback(nullptr, nullptr);
  hidden<<<4, 1>>>(10);
}
