// Runs a plan with the driver API alone, in buffers that it allocates anywhere, and checks the results.
//
//   kspy export --format plan capture > plan.json && run_plan plan.json [FOLDER]
//
// FOLDER is the capture, if it has moved. A plan names code to run, so trust it as you would a program.
#include <cuda.h>
#include <dlfcn.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <vector>

namespace {

using Json = nlohmann::json;
using Dimensions = std::array<unsigned, 3>;

// The driver is found at run time, so that building this needs only cuda.h.
template <typename Function, typename... Arguments>
void call(const char* name, const Arguments&... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  auto* function = reinterpret_cast<Function*>(driver != nullptr ? dlsym(driver, name) : nullptr);
  if (function == nullptr) throw std::runtime_error(std::string("there is no CUDA driver with ") + name);
  if (const CUresult status = function(arguments...); status != CUDA_SUCCESS)
    throw std::runtime_error(std::string(name) + " returned error " + std::to_string(status));
}
#define NAME_OF(function) #function  // After cuda.h has added its _v2.
#define CALL(function, ...) call<decltype(function)>(NAME_OF(function), __VA_ARGS__)

class Runner {
 public:
  Runner(const Json& plan, std::filesystem::path folder)
      : plan_(plan), folder_(std::move(folder)), memory_(folder_ / plan.at("memory_file"), std::ios::binary) {
    for (const Json& buffer : plan.at("buffers")) bases_.push_back(allocate(buffer));
  }

  void run(const Json& step) {
    const std::string kind = step.at("kind");
    if (kind == "launch") launch(step);
    if (kind == "copy" || kind == "memset") transfer(step);
    if (kind == "load") {
      for (const Json& piece : step.at("pieces")) fill(address(piece), piece);
    }
    if (kind == "upload") {
      const Json& input = plan_.at("inputs").at(step.at("input").get<std::size_t>());
      for (const Json& piece : input.at("pieces"))
        fill(bases_.at(input.at("buffer")) + piece.at("offset").get<std::size_t>(), piece);
    }
  }

  bool matches(const Json& result) const {
    std::vector<char> bytes(result.at("size").get<std::size_t>());
    CALL(cuMemcpyDtoH, bytes.data(), address(result), bytes.size());
    const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
    std::array<char, 33> digits{};
    std::snprintf(digits.data(), digits.size(), "%016lx%016lx", hash.high64, hash.low64);
    return result.at("hash") == digits.data();
  }

 private:
  CUdeviceptr address(const Json& place) const {
    return bases_.at(place.at("buffer")) + place.at("offset").get<std::size_t>();
  }

  // The launches and variables of one module share one loaded image.
  CUmodule module_of(const Json& user) {
    CUmodule& module = modules_[{user.at("module"), user.at("image")}];
    if (module == nullptr) CALL(cuModuleLoad, &module, (folder_ / user.at("image")).c_str());
    return module;
  }

  CUdeviceptr allocate(const Json& buffer) {
    if (buffer.contains("within")) return address(buffer["within"]);
    CUdeviceptr base = 0;
    if (buffer.at("kind") == "variable") {
      std::size_t size = 0;
      CALL(cuModuleGetGlobal, &base, &size, module_of(buffer),
           buffer.at("symbol").get<std::string>().c_str());
    } else {
      CALL(cuMemAlloc, &base, buffer.at("size"));
      CALL(cuMemsetD8, base, 0, buffer.at("size"));
    }
    return base;
  }

  void fill(CUdeviceptr destination, const Json& piece) {
    const std::size_t size = piece.at("size");
    if (!piece.contains("at")) return CALL(cuMemsetD8, destination, 0, size);
    std::vector<char> bytes(size);
    if (!memory_.seekg(piece["at"].get<std::streamoff>())
             .read(bytes.data(), static_cast<std::streamsize>(size)))
      throw std::runtime_error("the memory file is missing or cut short");
    CALL(cuMemcpyHtoD, destination, bytes.data(), size);
  }

  void transfer(const Json& step) const {
    const std::size_t size = step.at("size");
    const std::size_t rows = step.at("rows");
    const unsigned element = step.value("element_size", 1U);
    for (std::size_t row = 0; row < rows * step.at("slices").get<std::size_t>(); ++row) {
      const auto start = [&](const Json& side) {
        return address(side) + row / rows * side.at("slice_pitch").get<std::size_t>() +
               row % rows * side.at("pitch").get<std::size_t>();
      };
      const CUdeviceptr to = start(step.at("destination"));
      if (step.contains("source")) {
        CALL(cuMemcpyDtoD, to, start(step["source"]), size);
      } else if (element == 4) {
        CALL(cuMemsetD2D32, to, size, step.at("value"), size / 4, 1);
      } else if (element == 2) {
        CALL(cuMemsetD2D16, to, size, step.at("value"), size / 2, 1);
      } else {
        CALL(cuMemsetD8, to, step.at("value"), size);
      }
    }
  }

  std::vector<unsigned char> parameters(const Json& step) const {
    const std::string hex = step.at("params");
    std::vector<unsigned char> bytes(hex.size() / 2);
    for (std::size_t at = 0; at < bytes.size(); ++at)
      bytes[at] = std::stoi(hex.substr(2 * at, 2), nullptr, 16);
    for (const Json& patch : step.at("patches")) {
      const CUdeviceptr pointer = address(patch);
      const std::size_t at = patch.at("param");
      if (at > bytes.size() || bytes.size() - at < sizeof pointer)
        throw std::runtime_error("a patch is outside the parameters");
      std::memcpy(&bytes[at], &pointer, sizeof pointer);
    }
    return bytes;
  }

  void launch(const Json& step) {
    CUfunction function = nullptr;
    CALL(cuModuleGetFunction, &function, module_of(step), step.at("symbol").get<std::string>().c_str());
    for (const Json& attribute : step.at("attributes")) {
      const CUfunction_attribute id = attribute.at("id");
      int value = 0;  // The driver refuses to set one that was compiled in.
      CALL(cuFuncGetAttribute, &value, id, function);
      if (value != attribute.at("value")) CALL(cuFuncSetAttribute, function, id, attribute["value"]);
    }
    std::vector<CUlaunchAttribute> attributes;
    if (step.contains("cluster")) {
      const Dimensions cluster = step["cluster"];
      attributes.push_back({CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION});
      attributes.back().value.clusterDim = {cluster[0], cluster[1], cluster[2]};
    }
    if (step.value("cooperative", false)) {
      attributes.push_back({CU_LAUNCH_ATTRIBUTE_COOPERATIVE});
      attributes.back().value.cooperative = 1;
    }
    const Dimensions grid = step.at("grid");
    const Dimensions block = step.at("block");
    const CUlaunchConfig config{grid[0],
                                grid[1],
                                grid[2],
                                block[0],
                                block[1],
                                block[2],
                                step.at("shared_bytes"),
                                nullptr,
                                attributes.data(),
                                static_cast<unsigned>(attributes.size())};
    std::vector<unsigned char> bytes = parameters(step);
    std::size_t size = bytes.size();
    std::array<void*, 5> extra = {CU_LAUNCH_PARAM_BUFFER_POINTER, bytes.data(), CU_LAUNCH_PARAM_BUFFER_SIZE,
                                  &size, CU_LAUNCH_PARAM_END};
    CALL(cuLaunchKernelEx, &config, function, nullptr, size > 0 ? extra.data() : nullptr);
  }

  const Json& plan_;
  std::filesystem::path folder_;
  std::ifstream memory_;
  std::vector<CUdeviceptr> bases_;
  std::map<std::pair<std::uint64_t, std::string>, CUmodule> modules_;
};

int run_plan(const Json& plan, const std::filesystem::path& folder) {
  if (plan.at("format") != 1) throw std::runtime_error("this sample reads plans of format 1");
  if (!plan.at("obstacles").empty())
    throw std::runtime_error("the plan cannot be run: " + plan["obstacles"][0].dump());
  CUcontext context = nullptr;
  CALL(cuInit, 0);
  CALL(cuDevicePrimaryCtxRetain, &context, CUdevice{0});
  CALL(cuCtxSetCurrent, context);

  Runner runner(plan, folder);
  int launches = 0;
  int results = 0;
  for (const Json& step : plan.at("steps")) {
    runner.run(step);
    launches += step["kind"] == "launch" ? 1 : 0;
    for (const Json& result : step.value("results", Json::array())) {
      ++results;
      if (runner.matches(result)) continue;
      std::printf("a result of launch %s, %s, differs\n", step.value("seq", Json()).dump().c_str(),
                  step.value("label", step["kind"]).dump().c_str());
      return 1;
    }
  }
  CALL(cuStreamSynchronize, nullptr);
  std::printf("%d launches ran, and all %d results match\n", launches, results);
  return 0;
}

}  // namespace

int main(int argc, char** argv) try {
  std::ifstream file(argc == 2 || argc == 3 ? argv[1] : "");
  if (!file) throw std::runtime_error("give it a plan that it can open: run_plan PLAN [FOLDER]");
  const Json plan = Json::parse(file);
  return run_plan(plan, argc == 3 ? argv[2] : plan.at("folder").get<std::string>());
} catch (const std::exception& error) {
  std::fprintf(stderr, "run_plan: %s\n", error.what());
  return 2;
}
