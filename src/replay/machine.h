// Carries out a capture's events on the GPU, with NVIDIA's driver alone.
#pragma once

#include <cstring>
#include <functional>

#include "binary/bytes.h"
#include "log/content_store.h"
#include "record/attributes.h"
#include "replay/address_space.h"

namespace kspy::replay {

inline std::vector<record::CudaAttribute> all_attributes_of(const Operation& launch) {
  std::vector<record::CudaAttribute> listed;
  if (launch.launch_attributes) listed = cuda_attributes_of(*launch.launch_attributes);
  if (launch.cooperative) listed.insert(listed.begin(), {CU_LAUNCH_ATTRIBUTE_COOPERATIVE, {1}});
  if (launch.cluster && launch.cluster->front() != 0)
    listed.insert(listed.begin(), {CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, *launch.cluster});
  return listed;
}

// It works in one stream, and takes and gives the capture's addresses. The members throw DriverError.
class Machine {
 public:
  // Loads all the code and finds its variables, so that what the driver refuses is known before anything
  // runs.
  Machine(const Captured& capture, binary::Bytes memory_file, const AddressSpace& space,
          std::uint32_t timeout_seconds)
      : memory_file_(memory_file), timeout_seconds_(timeout_seconds), gpu_name_(open_gpu(capture)) {
    space.map();
    for (const Operation* launch : capture.launches()) load(*launch, capture.kernels.at(*launch->kernel_id));
    for (const record::Region* region : capture.all<record::Region>()) {
      if (!region->symbol.empty() && modules_.contains(region->module.value_or(0))) find_variable(*region);
    }
  }

  const std::string& gpu_name() const { return gpu_name_; }

  static CUdeviceptr allocate(std::uint64_t size) {
    CUdeviceptr place = 0;
    KSPY_CUDA(cuMemAlloc, &place, size);
    return place;
  }

  static int device_attribute(CUdevice_attribute attribute) {
    int value = 0;
    KSPY_CUDA(cuDeviceGetAttribute, &value, attribute, 0);
    return value;
  }

  int attribute_of(const Operation& launch, CUfunction_attribute attribute) const {
    int value = 0;
    KSPY_CUDA(cuFuncGetAttribute, &value, attribute, functions_.at(*launch.kernel_id));
    return value;
  }

  // Returns a kernel id that the capture does not use.
  std::uint32_t add_kernel(CUfunction function) {
    std::uint32_t id = 0;
    while (!functions_.try_emplace(id, function).second) ++id;
    return id;
  }

  void add(const record::Region& region) {
    const ByteRange range = region.bytes();
    if (const auto gone = moved_by_.overlapping(range.address, range.end()); !gone.empty())
      moved_by_.erase(gone.front().first, gone.back().second.end);
    if (!region.symbol.empty()) {
      // A variable has no module if that module's only launch was refused, or cut off.
      const auto found = symbols_.find({region.module.value_or(0), region.symbol});
      const CUdeviceptr place = found != symbols_.end() ? found->second : allocate(range.size);
      moved_by_.assign(range.address, range.end(), place - range.address);
    }
    write(record::Piece{region});
  }

  void write(std::uint64_t address, binary::Bytes bytes) {
    for (const auto& [place, size] : places_of({address, bytes.size()})) {
      KSPY_CUDA(cuMemcpyHtoD, place, bytes.data(), size);
      bytes = bytes.subspan(size);
    }
  }

  void write(const record::Piece& piece) {
    if (piece.at) return write(piece.bytes().address, memory_file_.subspan(*piece.at, piece.size));
    for (const auto& [place, size] : places_of(piece.bytes())) KSPY_CUDA(cuMemsetD8, place, 0, size);
  }

  void write(const std::vector<record::Piece>& pieces) {
    for (const record::Piece& piece : pieces) write(piece);
  }

  // Those whose bytes the capture has.
  void write_results(const Step& step) {
    for (const Result& result : step.results) {
      if (result.pieces) write(*result.pieces);
    }
  }

  void run(const Operation& operation) { run(std::span(&operation, 1)); }

  void run(std::span<const Operation> operations) {
    for (const Operation& operation : operations) {
      std::vector<std::uint64_t> params = params_for(operation);
      start(operation, params);
    }
    await_stream(timeout_seconds_);
  }

  // Runs them, and returns the nanoseconds that each took on the GPU. `prepare` can queue work before them.
  std::vector<double> time(
      std::span<const Operation> operations, const std::function<void()>& prepare = [] {}) {
    const std::size_t count = operations.size();
    // The parameters are decoded first, or an idle GPU would count that time too.
    std::vector<std::vector<std::uint64_t>> params(count);
    for (std::size_t index = 0; index < count; ++index) params[index] = params_for(operations[index]);
    while (events_.size() <= count) KSPY_CUDA(cuEventCreate, &events_.emplace_back(), 0);
    prepare();
    KSPY_CUDA(cuEventRecord, events_[0], nullptr);
    for (std::size_t index = 0; index < count; ++index) {
      start(operations[index], params[index]);
      KSPY_CUDA(cuEventRecord, events_[index + 1], nullptr);
    }
    await_stream(timeout_seconds_);
    std::vector<double> nanoseconds;
    for (std::size_t index = 0; index < count; ++index) {
      float milliseconds = 0;
      // By its old symbol, which CUDA 12's drivers have too.
      KSPY_CUDA_AS(cuEventElapsedTime, cuEventElapsedTime, &milliseconds, events_[index], events_[index + 1]);
      nanoseconds.push_back(milliseconds * 1e6);
    }
    return nanoseconds;
  }

  // A large memset comes first. It empties the L2 cache, and it keeps the GPU busy while the launch is
  // queued, so that the time of queueing does not count.
  double time_cold(const Operation& launch) {
    const auto size = 4 * static_cast<std::uint64_t>(device_attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE));
    if (flushed_ == 0 && size > 0) flushed_ = allocate(size);
    return time(std::span(&launch, 1), [&] { KSPY_CUDA(cuMemsetD8, flushed_, 0, size); }).front();
  }

  // Calls `use` with the range's bytes, a piece at a time.
  void read(const ByteRange& range, auto use) {
    constexpr std::uint64_t kAtOnce = std::uint64_t{8} << 20;
    std::vector<std::byte> bytes(std::min(range.size, kAtOnce));
    for (const auto& [place, size] : places_of(range)) {
      for (std::uint64_t done = 0; done < size; done += kAtOnce) {
        const auto piece = std::span(bytes).first(std::min(size - done, kAtOnce));
        KSPY_CUDA(cuMemcpyDtoH, piece.data(), place + done, piece.size());
        use(piece);
      }
    }
  }

  std::vector<std::byte> read(const ByteRange& range) {
    std::vector<std::byte> all;
    all.reserve(range.size);
    read(range, [&](binary::Bytes bytes) { all.insert(all.end(), bytes.begin(), bytes.end()); });
    return all;
  }

  std::string hash_of(const ByteRange& range) {
    log::ContentHasher hasher;
    read(range, [&](binary::Bytes bytes) { hasher.add(bytes); });
    return hasher.hash();
  }

  // A captured variable, and the one of its name in another build.
  struct Twin {
    ByteRange captured;
    CUdeviceptr place = 0;
    // Their initial values, if those differ. The twin keeps its own while the program has left the other
    // alone.
    std::string own_value = {}, captured_value = {};
  };

  // While it lives, each twin has the captured variable's value and stands at its address.
  class Loan {
   public:
    Loan(Machine& machine, const std::vector<Twin>& twins) : machine_(machine), moved_by_(machine.moved_by_) {
      for (const auto& [captured, place, own_value, initial] : twins) {
        if (!own_value.empty() && binary::as_text(machine.read(captured)) == initial) {
          KSPY_CUDA(cuMemcpyHtoD, place, own_value.data(), captured.size);
          continue;
        }
        KSPY_CUDA(cuMemcpyDtoD, place, machine.place_of(captured.address), captured.size);
        machine.moved_by_.assign(captured.address, captured.end(), place - captured.address);
      }
    }
    Loan(const Loan&) = delete;
    ~Loan() { machine_.moved_by_ = std::move(moved_by_); }

   private:
    Machine& machine_;
    RangeMap<std::uint64_t> moved_by_;
  };

  // What some ranges held, so that a step can be run again from the same state.
  struct Snapshot {
    ByteRange room;  // On the GPU.
    std::vector<ByteRange> places;
  };

  void save(const std::vector<Result>& ranges, Snapshot& snapshot) {
    std::uint64_t total = 0;
    snapshot.places.clear();
    for (const Result& range : ranges) {
      total += range.size;
      std::ranges::copy(places_of(range.bytes()), std::back_inserter(snapshot.places));
    }
    if (total > snapshot.room.size) {
      if (snapshot.room.size > 0) KSPY_CUDA(cuMemFree, snapshot.room.address);
      snapshot.room = {allocate(total), total};
    }
    CUdeviceptr next = snapshot.room.address;
    for (const auto& [place, size] : snapshot.places)
      KSPY_CUDA(cuMemcpyDtoD, std::exchange(next, next + size), place, size);
  }

  static void restore(const Snapshot& snapshot) {
    CUdeviceptr next = snapshot.room.address;
    for (const auto& [place, size] : snapshot.places)
      KSPY_CUDA(cuMemcpyDtoD, place, std::exchange(next, next + size), size);
  }

 private:
  // Makes the first GPU's context current, and returns the GPU's name.
  static std::string open_gpu(const Captured& capture) {
    KSPY_CUDA(cuInit, 0);
    CUcontext context = nullptr;
    KSPY_CUDA(cuDevicePrimaryCtxRetain, &context, 0);
    KSPY_CUDA(cuCtxSetCurrent, context);

    std::array<char, 256> name{};
    KSPY_CUDA(cuDeviceGetName, name.data(), name.size() - 1, 0);
    const int major = device_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    const int minor = device_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    // Machine code of another architecture would not load, and code compiled anew would round differently.
    const std::string architecture = fmt::format("sm_{}{}", major, minor);
    for (const auto& [id, code] : capture.kernels) {
      if (code.architecture.empty() || code.architecture == architecture) continue;
      throw std::runtime_error(fmt::format("the capture was made on {}, and this {} is {}", code.architecture,
                                           name.data(), architecture));
    }
    return name.data();
  }

  static std::vector<CUlaunchAttribute> launch_attributes_of(const Operation& launch) {
    std::vector<CUlaunchAttribute> attributes;
    for (const auto& [id, value] : all_attributes_of(launch)) {
      // As bytes, since the headers may be older than the attribute.
      CUlaunchAttribute& attribute = attributes.emplace_back();
      std::memcpy(&attribute.id, &id, sizeof id);
      std::memcpy(&attribute.value, value.data(), sizeof value);
    }
    return attributes;
  }

  void load(const Operation& launch, const Captured::Code& code) try {
    CUmodule& module = modules_[*launch.module];
    if (module == nullptr) KSPY_CUDA(cuModuleLoad, &module, code.image.c_str());
    CUfunction& function = functions_[*launch.kernel_id];
    if (function == nullptr) KSPY_CUDA(cuModuleGetFunction, &function, module, code.symbol.c_str());
  } catch (const DriverError& error) {
    throw std::runtime_error("cannot load " + code.symbol + " from " + code.image.string() + ": " +
                             error.what());
  }

  void find_variable(const record::Region& region) try {
    const std::uint32_t module = region.module.value_or(0);
    CUdeviceptr& place = symbols_[{module, region.symbol}];
    std::size_t size = 0;
    KSPY_CUDA(cuModuleGetGlobal, &place, &size, modules_[module], region.symbol.c_str());
    if (size != region.size)
      throw std::runtime_error("the capture is damaged: " + region.symbol + " has another size in its cubin");
  } catch (const DriverError& error) {
    throw std::runtime_error("cannot find the variable " + region.symbol + " in its cubin: " + error.what());
  }

  CUdeviceptr place_of(std::uint64_t address) const {
    const std::uint64_t* distance = moved_by_.find(address);
    return distance != nullptr ? address + *distance : address;
  }

  // Where the range's bytes are now, in order.
  std::vector<ByteRange> places_of(const ByteRange& range) {
    std::vector<ByteRange> places;
    for (const auto& [piece, distance] : moved_by_.pieces(range))
      places.push_back({piece.address + distance, piece.size});
    return places;
  }

  // A launch's parameters, with the pointers to modules' variables corrected.
  std::vector<std::uint64_t> params_for(const Operation& operation) const {
    if (!operation.is_launch()) return {};
    const std::vector<std::byte> bytes = params_of(operation);
    std::vector<std::uint64_t> words(bytes.size() / sizeof(std::uint64_t) + 1);
    std::ranges::copy(bytes, reinterpret_cast<std::byte*>(words.data()));
    for (std::uint64_t& word : words) word = place_of(word);
    return words;
  }

  void start_launch(const Operation& launch, std::vector<std::uint64_t>& params) {
    CUfunction function = functions_.at(*launch.kernel_id);
    for (const auto& wanted : launch.attributes->settings()) {
      // An attribute that the compiler has fixed cannot be set, even to the same value.
      const auto attribute = static_cast<CUfunction_attribute>(wanted.id);
      if (attribute_of(launch, attribute) != wanted.value)
        KSPY_CUDA(cuFuncSetAttribute, function, attribute, wanted.value);
    }
    std::vector<CUlaunchAttribute> attributes = launch_attributes_of(launch);
    const record::Dim3 grid = *launch.grid;
    const record::Dim3 block = *launch.block;
    const auto count = static_cast<unsigned>(attributes.size());
    const CUlaunchConfig config{
        grid[0], grid[1],           grid[2], block[0], block[1], block[2], *launch.shared_bytes,
        nullptr, attributes.data(), count};
    std::size_t size = launch.hex->size() / 2;
    std::array<void*, 5> extra = {CU_LAUNCH_PARAM_BUFFER_POINTER, params.data(), CU_LAUNCH_PARAM_BUFFER_SIZE,
                                  &size, CU_LAUNCH_PARAM_END};
    KSPY_CUDA(cuLaunchKernelEx, &config, function, nullptr, size > 0 ? extra.data() : nullptr);
  }

  void start_transfer(const Operation& transfer) {
    const std::uint64_t size = *transfer.size;
    const std::uint64_t rows = *transfer.rows;
    const std::uint64_t pitch = rows > 1 ? *transfer.destination->pitch : size;
    for (std::uint64_t slice = 0; slice < *transfer.slices; ++slice) {
      const auto slice_of = [&](const record::Side& side) {
        return place_of(side.address()) + slice * *side.slice_pitch;
      };
      const CUdeviceptr to = slice_of(*transfer.destination);
      if (transfer.source && rows > 1) {
        const CUDA_MEMCPY2D copy{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                 .srcDevice = slice_of(*transfer.source),
                                 .srcPitch = *transfer.source->pitch,
                                 .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                 .dstDevice = to,
                                 .dstPitch = pitch,
                                 .WidthInBytes = size,
                                 .Height = rows};
        KSPY_CUDA(cuMemcpy2DUnaligned, &copy);
      } else if (transfer.source) {
        KSPY_CUDA(cuMemcpyDtoD, to, slice_of(*transfer.source), size);
      } else if (transfer.element_size == 4U) {
        KSPY_CUDA(cuMemsetD2D32, to, pitch, *transfer.value, size / 4, rows);
      } else if (transfer.element_size == 2U) {
        KSPY_CUDA(cuMemsetD2D16, to, pitch, static_cast<std::uint16_t>(*transfer.value), size / 2, rows);
      } else {
        KSPY_CUDA(cuMemsetD2D8, to, pitch, static_cast<std::uint8_t>(*transfer.value), size, rows);
      }
    }
  }

  void start(const Operation& operation, std::vector<std::uint64_t>& params) {
    if (operation.is_launch()) return start_launch(operation, params);
    if (!operation.is_upload()) return start_transfer(operation);
    write(*operation.pieces);
  }

  binary::Bytes memory_file_;
  std::uint32_t timeout_seconds_;
  std::string gpu_name_;
  std::map<std::uint32_t, CUmodule> modules_;
  std::map<std::uint32_t, CUfunction> functions_;                         // By kernel id.
  std::map<std::pair<std::uint32_t, std::string>, CUdeviceptr> symbols_;  // By module and name.
  RangeMap<std::uint64_t> moved_by_;  // A module's variable is wherever the driver has put it this time.
  std::vector<CUevent> events_;
  CUdeviceptr flushed_ = 0;
};

}  // namespace kspy::replay
