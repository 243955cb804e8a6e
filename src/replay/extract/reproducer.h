// What main.cpp needs to run one launch with NVIDIA's driver: its buffers, its parameters, and the check.
#pragma once

#include <cuda.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

using Bytes = std::vector<unsigned char>;

[[noreturn]] inline void fail(const std::string& message) {
  std::fprintf(stderr, "%s\n", message.c_str());
  std::exit(2);
}

inline std::string name_of(CUresult result) {
  const char* name = nullptr;
  cuGetErrorName(result, &name);
  return name != nullptr ? name : "an unknown error";
}

#define CHECK(call) \
  if (const CUresult result = (call); result != CUDA_SUCCESS) fail(#call " failed with " + name_of(result))

template <typename T>
T load(const unsigned char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

// A float that is narrower than 32 bits, with `fraction` bits behind the point.
template <int Bits, int Fraction, int Bias, char Specials>
long double narrow_float(const unsigned char* bytes) {
  constexpr unsigned kSign = 1U << (Bits - 1), kOne = 1U << Fraction;
  const unsigned bits = Bits == 8 ? *bytes : load<uint16_t>(bytes), magnitude = bits & (kSign - 1);
  const int exponent = static_cast<int>(magnitude >> Fraction);
  long double value =
      std::ldexp(exponent > 0 ? magnitude % kOne + kOne : magnitude * 2, exponent - Bias - Fraction);
  if (Specials == 'i' && magnitude >= kSign - kOne)
    value = magnitude % kOne == 0 ? INFINITY : NAN;  // As IEEE.
  if ((Specials == 'n' && magnitude == kSign - 1) || (Specials == 'z' && bits == kSign)) value = NAN;
  return bits >= kSign ? -value : value;
}

template <typename T>
long double number(const unsigned char* bytes) {
  return load<T>(bytes);
}

// NumPy lacks some of these. A file has bfloat16 as float32, and the bits of an 8-bit float as uint8.
struct Type {
  size_t size;
  long double (*value)(const unsigned char*) = nullptr;  // Null for what must be equal to the bit.
  size_t parts = 1;                                      // A complex number has two.
  size_t padding = 0;                                    // The bytes before each element in a file.
};

namespace dtype {
constexpr Type raw{1}, bool8{1}, int8{1}, uint8{1}, int16{2}, uint16{2}, int32{4}, uint32{4}, int64{8},
    uint64{8};
constexpr Type float16{2, narrow_float<16, 10, 15, 'i'>}, bfloat16{2, narrow_float<16, 7, 127, 'i'>, 1, 2};
constexpr Type float32{4, number<float>}, float64{8, number<double>};
constexpr Type complex32{4, float16.value, 2}, complex64{8, float32.value, 2},
    complex128{16, float64.value, 2};
constexpr Type float8_e4m3fn{1, narrow_float<8, 3, 7, 'n'>}, float8_e5m2{1, narrow_float<8, 2, 15, 'i'>};
constexpr Type float8_e4m3fnuz{1, narrow_float<8, 3, 8, 'z'>},
    float8_e5m2fnuz{1, narrow_float<8, 2, 16, 'z'>};
constexpr Type float8_e8m0fnu{1};
}  // namespace dtype

// The elements of a .npy file, and where they lie in a buffer.
struct Tensor {
  std::string name;
  size_t offset;  // In bytes.
  Type type;
  std::vector<size_t> shape, strides;  // Strides count elements.

  size_t count() const {
    size_t product = 1;
    for (const size_t extent : shape) product *= extent;
    return product;
  }

  // Calls visit(index in the file, offset in the buffer) for each element.
  template <typename Visit>
  void for_each(Visit visit) const {
    std::vector<size_t> index(shape.size());
    for (size_t flat = 0, end = count(), at = offset; flat < end; ++flat) {
      visit(flat, at);
      for (size_t axis = shape.size(); axis-- > 0; index[axis] = 0) {
        at += strides[axis] * type.size;
        if (++index[axis] < shape[axis]) break;
        at -= shape[axis] * strides[axis] * type.size;
      }
    }
  }

  void read(const std::string& folder, Bytes& buffer) const {
    const std::string path = folder + "/" + name + ".npy";
    std::ifstream file(path, std::ios::binary);
    std::array<unsigned char, 10> start{};
    file.read(reinterpret_cast<char*>(start.data()), start.size());
    std::string header(load<uint16_t>(&start[8]), ' ');
    file.read(header.data(), static_cast<std::streamsize>(header.size()));
    const size_t step = type.padding + type.size;
    Bytes data(count() * step);
    file.read(reinterpret_cast<char*>(data.data()), static_cast<std::streamsize>(data.size()));
    if (!file || file.peek() != EOF || header.find("'fortran_order': False") == std::string::npos)
      fail(path + " is missing, or is not a row-major array of the shape and type in main.cpp");
    for_each([&](size_t flat, size_t at) {
      if (at + type.size > buffer.size()) fail(name + " does not fit its buffer");
      std::memcpy(&buffer[at], &data[flat * step + type.padding], type.size);
    });
  }
};

// Some memory on the GPU. What no input fills is zero.
struct Buffer {
  uint64_t captured_address;
  size_t size;
  std::string variable;         // Of the module, if it is one.
  size_t unsaved_size = 0;      // The idle rest of a pool.
  bool holds_pointers = false;  // Its files have the captured addresses, which are then translated.
  bool is_scratch = false;      // What the launch leaves in it is not compared.
  std::vector<Tensor> inputs = {}, outputs = {};
  CUdeviceptr address = 0;

  void input(const Tensor& tensor) { inputs.push_back(tensor); }
  void output(const Tensor& tensor) { outputs.push_back(tensor); }
  uint64_t captured_end() const { return captured_address + size + unsaved_size; }
};

class Launch {
 public:
  std::array<unsigned, 3> grid{}, block{};
  unsigned shared_bytes = 0;
  double rtol = -1, atol = -1;  // With neither, the bits must be equal.
  std::string captured_fault;   // The error, if it faulted when it was captured.

  Launch(const char* code, const char* kernel, size_t param_bytes) : params_(param_bytes) {
    std::filesystem::current_path(std::filesystem::read_symlink("/proc/self/exe").parent_path());
    CUcontext context = nullptr;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuModuleLoad(&module_, code));
    CHECK(cuModuleGetFunction(&function_, module_, kernel));
  }

  Buffer& buffer(uint64_t captured_address, size_t size, const char* variable = "") {
    return buffers_.emplace_back(Buffer{captured_address, size, variable});
  }

  // The parameters are set by their offsets, and are otherwise zero.
  template <typename T>
  void set(size_t offset, T value) {
    if (offset + sizeof value > params_.size()) fail("no parameter has the offset " + std::to_string(offset));
    std::memcpy(&params_[offset], &value, sizeof value);
  }
  void hex(size_t offset, const std::string& digits) {
    for (size_t at = 0; at < digits.size(); at += 2)
      set<uint8_t>(offset + at / 2, static_cast<uint8_t>(std::stoi(digits.substr(at, 2), nullptr, 16)));
  }
  void pointer(size_t offset, const Buffer& buffer, int64_t distance = 0) {
    pointers_.push_back({offset, &buffer, distance});
  }

  // By the numbers of CUfunction_attribute and CUlaunchAttributeID, since cuda.h may be older than they are.
  void function_attribute(int id, int wanted) {
    int value = 0;
    CHECK(cuFuncGetAttribute(&value, static_cast<CUfunction_attribute>(id), function_));
    if (value == wanted) return;  // What the compiler has fixed cannot be set.
    CHECK(cuFuncSetAttribute(function_, static_cast<CUfunction_attribute>(id), wanted));
  }
  void launch_attribute(int id, std::array<unsigned, 3> value) {
    CUlaunchAttribute& attribute = attributes_.emplace_back();
    std::memcpy(&attribute.id, &id, sizeof id);
    std::memcpy(&attribute.value, value.data(), sizeof value);
  }

  // Returns the exit status.
  int run(int argc, char** argv) {
    read_options({argv + 1, argv + argc});
    allocate();
    for (const Pointer& each : pointers_) set(each.offset, each.buffer->address + each.distance);
    if (const CUresult result = launch(); result != CUDA_SUCCESS) {
      const std::string earlier = name_of(result) == captured_fault ? ", as it did when it was captured"
                                  : captured_fault.empty()
                                      ? ""
                                      : ". When it was captured, it failed with " + captured_fault;
      std::printf("the launch failed with %s%s\n", name_of(result).c_str(), earlier.c_str());
      return 1;
    }
    const int status = check();
    if (status != 1 || rtol >= 0 || atol >= 0 || !varies()) return status;
    std::puts("but they also differ from run to run, as with atomics. Give --rtol or --atol");
    return 3;
  }

 private:
  struct Pointer {
    size_t offset;
    const Buffer* buffer;
    int64_t distance;
  };

  static constexpr uint64_t kAlignment = 256;

  CUresult launch() {
    for (const Buffer& buffer : buffers_) {
      CHECK(cuMemcpyHtoD(buffer.address, contents_of(buffer, false).data(), buffer.size));
    }
    size_t size = params_.size();
    std::array<void*, 5> extra = {CU_LAUNCH_PARAM_BUFFER_POINTER, params_.data(), CU_LAUNCH_PARAM_BUFFER_SIZE,
                                  &size, CU_LAUNCH_PARAM_END};
    const auto count = static_cast<unsigned>(attributes_.size());
    const CUlaunchConfig config{grid[0],  grid[1],      grid[2], block[0],           block[1],
                                block[2], shared_bytes, nullptr, attributes_.data(), count};
    const CUresult result = cuLaunchKernelEx(&config, function_, nullptr, size > 0 ? extra.data() : nullptr);
    return result == CUDA_SUCCESS ? cuStreamSynchronize(nullptr) : result;
  }

  // Empty for a scratch buffer.
  std::vector<Bytes> download() const {
    std::vector<Bytes> all;
    for (const Buffer& buffer : buffers_) {
      Bytes& bytes = all.emplace_back(buffer.is_scratch ? 0 : buffer.size);
      if (bytes.empty()) continue;
      CHECK(cuMemcpyDtoH(bytes.data(), buffer.address, bytes.size()));
    }
    return all;
  }

  bool varies() {
    const std::vector<Bytes> first = download();
    for (int rerun = 0; rerun < 3 && launch() == CUDA_SUCCESS; ++rerun) {
      if (download() != first) return true;
    }
    return false;
  }

  // With no memory behind its end or far around it, so that a bad access cannot land in a neighbour by luck.
  static CUdeviceptr allocate_alone(size_t size) {
    constexpr size_t kPage = size_t{2} << 20, kEmpty = size_t{16} << 30;
    const size_t mapped = (size + kPage - 1) / kPage * kPage;
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = access.location;
    CUdeviceptr reserved = 0;
    CUmemGenericAllocationHandle memory = 0;
    CHECK(cuMemAddressReserve(&reserved, kEmpty + mapped + kEmpty, kPage, 0, 0));
    CHECK(cuMemCreate(&memory, mapped, &properties, 0));
    CHECK(cuMemMap(reserved + kEmpty, mapped, 0, memory, 0));
    CHECK(cuMemSetAccess(reserved + kEmpty, mapped, &access, 1));
    return reserved + kEmpty + (mapped - size) / kAlignment * kAlignment;
  }

  void read_options(const std::vector<std::string>& words) {
    for (size_t at = 0; at < words.size(); ++at) {
      char* end = nullptr;
      double* tolerance = words[at] == "--rtol" ? &rtol : words[at] == "--atol" ? &atol : nullptr;
      if (tolerance != nullptr && at + 1 < words.size()) *tolerance = std::strtod(words[++at].c_str(), &end);
      is_together_ = is_together_ || words[at] == "--together";
      if (end != nullptr ? *end != '\0' || !(*tolerance >= 0) : words[at] != "--together")
        fail("usage: run.sh [--rtol X] [--atol X] [--together]");
    }
  }

  // Each buffer is an allocation, so that compute-sanitizer knows its bounds. Under --together, neighbours
  // keep their distances instead, for a kernel that reaches one from a pointer to another.
  void allocate() {
    constexpr uint64_t kNear = 32 << 20;
    std::vector<Buffer*> rest;
    for (Buffer& buffer : buffers_) {
      if (buffer.variable.empty()) {
        rest.push_back(&buffer);
      } else {
        CHECK(cuModuleGetGlobal(&buffer.address, &buffer.size, module_, buffer.variable.c_str()));
      }
    }
    std::sort(rest.begin(), rest.end(),
              [](auto* a, auto* b) { return a->captured_address < b->captured_address; });
    for (size_t first = 0, last = 0; first < rest.size(); last = first) {
      while (is_together_ && last + 1 < rest.size() &&
             rest[last + 1]->captured_address < rest[last]->captured_end() + kNear)
        ++last;
      const uint64_t start = rest[first]->captured_address / kAlignment * kAlignment;
      const size_t size = rest[last]->captured_end() - start;
      CUdeviceptr base = 0;
      if (captured_fault.empty()) {
        CHECK(cuMemAlloc(&base, size));
      } else {
        base = allocate_alone(size);
      }
      CHECK(cuMemsetD8(base, 0, size));
      for (; first <= last; ++first) rest[first]->address = base + (rest[first]->captured_address - start);
    }
  }

  // A pointer may be one past the end.
  uint64_t translate(uint64_t word) const {
    for (const uint64_t inside : {word, word - 1}) {
      for (const Buffer& buffer : buffers_) {
        if (inside >= buffer.captured_address && inside < buffer.captured_end())
          return buffer.address + (word - buffer.captured_address);
      }
    }
    return word;
  }

  Bytes contents_of(const Buffer& buffer, bool is_after) const {
    Bytes bytes(buffer.size);
    for (const Tensor& tensor : buffer.inputs) tensor.read("inputs", bytes);
    for (size_t at = 0; is_after && at < buffer.outputs.size(); ++at)
      buffer.outputs[at].read("expected", bytes);
    for (size_t at = -buffer.captured_address % 8; buffer.holds_pointers && at + 8 <= bytes.size(); at += 8) {
      const uint64_t word = translate(load<uint64_t>(&bytes[at]));
      std::memcpy(&bytes[at], &word, sizeof word);
    }
    return bytes;
  }

  // Returns how many elements differ. It takes them out of `actual`, so that none is counted again.
  size_t compare(const Tensor& tensor, const Bytes& expected, Bytes& actual) const {
    const Type& type = tensor.type;
    size_t differing = 0;
    long double greatest = 0;
    tensor.for_each([&](size_t, size_t at) {
      if (std::memcmp(&expected[at], &actual[at], type.size) == 0) return;
      bool differs = type.value == nullptr || (rtol < 0 && atol < 0);
      for (size_t part = at; type.value != nullptr && part < at + type.size; part += type.size / type.parts) {
        const long double wanted = type.value(&expected[part]), got = type.value(&actual[part]);
        if (wanted == got || (std::isnan(wanted) && std::isnan(got))) continue;
        const long double error = std::isfinite(got - wanted) ? std::abs(got - wanted) : INFINITY;
        differs = differs || std::isinf(error) ||
                  error > std::max(atol, 0.0) + std::max(rtol, 0.0) * std::abs(wanted);
        greatest = std::max(greatest, error);
      }
      differing += differs ? 1 : 0;
      std::memcpy(&actual[at], &expected[at], type.size);
    });
    std::printf("%s: %zu of %zu differ", tensor.name.c_str(), differing, tensor.count());
    std::printf(greatest > 0 ? ", greatest error %.3Lg\n" : "\n", greatest);
    return differing;
  }

  int check() const {
    if (!captured_fault.empty()) {
      std::printf(
          "the launch did not fail with %s, as it did when it was captured. compute-sanitizer may "
          "still find a bad access. There are no results to compare\n",
          captured_fault.c_str());
      return 3;
    }
    size_t differing = 0, outputs = 0;
    std::vector<Bytes> results = download();
    for (size_t index = 0; index < buffers_.size(); ++index) {
      const Buffer& buffer = buffers_[index];
      if (buffer.is_scratch) continue;
      const Bytes expected = contents_of(buffer, true);
      Bytes& actual = results[index];
      for (size_t at = buffer.outputs.size(); at-- > 0; ++outputs)
        differing += compare(buffer.outputs[at], expected, actual);
      if (actual == expected) continue;
      ++differing;
      std::printf("byte %td of the buffer from %#lx was to stay as it was\n",
                  std::mismatch(actual.begin(), actual.end(), expected.begin()).first - actual.begin(),
                  buffer.captured_address);
    }
    std::puts(differing > 0 ? "the results differ"
              : outputs > 0 ? "the results match"
                            : "there are no results to compare");
    return differing > 0 ? 1 : outputs > 0 ? 0 : 3;
  }

  CUmodule module_ = nullptr;
  CUfunction function_ = nullptr;
  Bytes params_;
  std::deque<Buffer> buffers_;
  std::vector<Pointer> pointers_;
  std::vector<CUlaunchAttribute> attributes_;
  bool is_together_ = false;
};
