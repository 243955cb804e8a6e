// Hooks on cuBLAS's GEMMs, which know the shapes and types that their kernels' structs hide. The ABI of
// cuBLAS is spelled out here, so that kspy builds without its headers.
#pragma once

#include <library_types.h>

#include "shim/link/connection.h"
#include "shim/loader/objects.h"
#include "shim/state/driver.h"
#include "shim/watch/watch.h"
#include "wire/annotations.h"

namespace kspy::shim::blas {

enum class Status : int { kSuccess };

struct Gemm {
  wire::GemmEvent event;
  CUstream stream = nullptr;
  const void* alpha = nullptr;
  const void* beta = nullptr;
};

// cublasLtMatmulDescAttributes_t
constexpr int kComputeType = 0;
constexpr int kScaleType = 1;
constexpr int kPointerMode = 2;
constexpr int kTransposeA = 3;
constexpr int kTransposeB = 4;
constexpr int kEpilogue = 7;
constexpr int kBiasPointer = 8;
constexpr int kBiasBatchStride = 10;
constexpr int kAuxiliaryPointer = 11;
constexpr int kAlphaVectorBatchStride = 14;
constexpr int kFirstScalePointer = 17;
constexpr int kBiasType = 26;
constexpr int kFirstScaleMode = 31;
constexpr int kAlphaBatchStride = 39;
constexpr int kBetaBatchStride = 40;

// cublasLtMatrixLayoutAttribute_t
constexpr int kType = 0;
constexpr int kOrder = 1;
constexpr int kRows = 2;
constexpr int kColumns = 3;
constexpr int kLeading = 4;
constexpr int kBatchCount = 5;
constexpr int kBatchStride = 6;
constexpr int kPlaneOffset = 7;
constexpr int kBatchMode = 8;

constexpr std::int16_t kUnknownType = -1;

using GetAttribute = Status (*)(void*, int, void*, std::size_t, std::size_t*);

// The two queries that go with one hooked function. A process can hold several copies of cuBLAS.
struct Library {
  const void* handle;
  std::atomic<std::uint32_t> epoch = 0;
  std::array<std::atomic<void*>, 2> queries{};
};

inline constinit HandleMap<Library> libraries;
inline std::atomic<std::uint32_t> library_epoch = 1;

inline void forget_libraries() { library_epoch.fetch_add(1); }

using QueryNames = std::array<const char*, 2>;

[[gnu::cold, gnu::noinline]] inline const Library& add_library(const void* function, QueryNames names) {
  const ColdSection cold;
  Library& library = libraries.find_or_add(cold, function);
  const std::optional<LoadedObject> object = object_at(function);
  for (std::size_t index = 0; index < names.size(); ++index) {
    // The function may be another tool's hook, and then a sole definition is still the right one.
    const std::vector<void*> all = definitions_of(names[index]);
    void* own = object ? object->definition(names[index]) : nullptr;
    library.queries[index] = own != nullptr || all.size() != 1 ? own : all[0];
  }
  library.epoch = library_epoch.load();
  return library;
}

inline const Library& library_of(const void* function, QueryNames names) {
  const Library* known = libraries.find(function);
  return known != nullptr && known->epoch == library_epoch ? *known : add_library(function, names);
}

// One of cuBLASLt's descriptors, of an operation or of a matrix's layout.
struct Descriptor {
  GetAttribute get_attribute;
  void* handle;

  template <typename T>
  T get(int which, T otherwise = {}) const {
    T value{};
    std::size_t written = 0;
    return get_attribute(handle, which, &value, sizeof value, &written) == Status::kSuccess ? value
                                                                                            : otherwise;
  }
  std::uint8_t get_choice(int which) const { return static_cast<std::uint8_t>(get<int>(which)); }
  std::int16_t get_type(int which, int otherwise = kUnknownType) const {
    return static_cast<std::int16_t>(get(which, otherwise));
  }
};

inline std::size_t size_of_factor(int type) {
  switch (type) {
    case CUDA_R_16F: return 2;
    case CUDA_R_32F:
    case CUDA_R_32I: return 4;
    case CUDA_R_64F:
    case CUDA_C_32F: return 8;
    case CUDA_C_64F: return 16;
    default: return 0;
  }
}

inline wire::GemmFactor read_factor(const void* factor, wire::Factor place, int type) {
  wire::GemmFactor read;
  if (factor == nullptr || size_of_factor(type) == 0) return read;
  read.place = place;
  if (place == wire::Factor::kOnHost) {
    std::memcpy(read.bytes.data(), factor, size_of_factor(type));
  } else {
    std::memcpy(read.bytes.data(), static_cast<const void*>(&factor), sizeof factor);
  }
  return read;
}

// `mode` is a cublasLtPointerMode_t, whose first two values are cuBLAS's.
inline void read_factors(Gemm& gemm, int mode) {
  using enum wire::Factor;
  constexpr std::array kAlphaPlaces = {kOnHost, kOnDevice, kDeviceVector, kDeviceVector, kDeviceVector};
  constexpr std::array kBetaPlaces = {kOnHost, kOnDevice, kDeviceVector, kOnHost, kOnHost};
  constexpr std::size_t kBetaIsZero = 3;
  const auto index = static_cast<std::size_t>(mode);
  if (index >= kAlphaPlaces.size()) return;
  wire::GemmEvent& event = gemm.event;
  event.alpha = read_factor(gemm.alpha, kAlphaPlaces[index], event.factor_type);
  event.beta = index == kBetaIsZero ? wire::GemmFactor{.place = kOnHost}
                                    : read_factor(gemm.beta, kBetaPlaces[index], event.factor_type);
}

inline void read_factor_strides(const Descriptor& operation, wire::GemmEvent& event) {
  if (event.batch <= 1 || event.alpha.place == wire::Factor::kOnHost) return;
  const bool is_vector = event.alpha.place == wire::Factor::kDeviceVector;
  event.alpha.batch_stride =
      operation.get<std::int64_t>(is_vector ? kAlphaVectorBatchStride : kAlphaBatchStride);
  event.beta.batch_stride = operation.get<std::int64_t>(kBetaBatchStride);
}

inline wire::Batching batching_of(const Descriptor& layout, std::int64_t batch) {
  using enum wire::Batching;
  // A library that is older than cublasLtBatchMode_t has only strided batches.
  switch (layout.get<std::uint32_t>(kBatchMode)) {
    case 0: return batch > 1 ? kStrided : kNone;
    case 1: return kPointerArrays;
    case 2: return kGrouped;
    default: return kUnknown;
  }
}

inline void read_layout(const Descriptor& layout, wire::GemmMatrix& matrix, std::int64_t batch) {
  matrix.type = layout.get_type(kType);
  matrix.order = layout.get_choice(kOrder);
  matrix.leading = layout.get<std::int64_t>(kLeading);
  matrix.is_planar = layout.get<std::int64_t>(kPlaneOffset) != 0 ? 1 : 0;
  matrix.batching = batching_of(layout, batch);
  if (matrix.batching == wire::Batching::kStrided)
    matrix.batch_stride = layout.get<std::int64_t>(kBatchStride);
}

inline void read_epilogue(const Descriptor& operation, wire::GemmEvent& event) {
  const auto is_narrow = [](int type) { return type >= CUDA_R_8F_E4M3; };
  event.epilogue = operation.get<std::uint32_t>(kEpilogue, 1);
  if (event.epilogue != 1) {
    event.bias.address = operation.get<std::uint64_t>(kBiasPointer);
    event.bias.batch_stride = operation.get<std::int64_t>(kBiasBatchStride);
    event.auxiliary = operation.get<std::uint64_t>(kAuxiliaryPointer);
    // Unless it is named, a bias has the result's type, with the exceptions that cuBLASLt documents.
    int usual = event.d.type == CUDA_R_8I ? event.factor_type : event.d.type;
    if (is_narrow(event.a.type)) usual = event.c.type == CUDA_R_16F ? CUDA_R_16F : CUDA_R_16BF;
    const auto named = operation.get_type(kBiasType);
    event.bias.type = static_cast<std::int16_t>(named != kUnknownType ? named : usual);
  }
  if (!is_narrow(event.a.type) && !is_narrow(event.b.type) && !is_narrow(event.d.type)) return;
  for (int scale = 0; scale < wire::kScaleCount; ++scale) {
    event.scales[scale] = {operation.get<std::uint64_t>(kFirstScalePointer + scale),
                           operation.get<std::int32_t>(kFirstScaleMode + scale)};
  }
}

// The type of alpha and beta, for a cublasComputeType_t.
inline std::int16_t factor_type_for(int compute_type, int c_type) {
  const bool is_complex = c_type == CUDA_C_32F || c_type == CUDA_C_64F;
  const auto is_among = [&](std::initializer_list<int> types) {
    return std::ranges::count(types, compute_type) > 0;
  };
  if (is_among({64, 65})) return CUDA_R_16F;
  if (is_among({68, 69, 74, 75, 77, 78})) return is_complex ? CUDA_C_32F : CUDA_R_32F;
  if (is_among({70, 71, 79})) return is_complex ? CUDA_C_64F : CUDA_R_64F;
  return is_among({72, 73}) ? std::int16_t{CUDA_R_32I} : kUnknownType;
}

// These two complete `gemm`, by asking the copy of the library that `function` is in. They return false if
// the library refuses, as it will then refuse the call too.
inline bool read_handle(const void* function, void* handle, Gemm& gemm) {
  const Library& library = library_of(function, {"cublasGetStream_v2", "cublasGetPointerMode_v2"});
  auto* get_stream = reinterpret_cast<Status (*)(void*, CUstream*)>(library.queries[0].load());
  auto* get_mode = reinterpret_cast<Status (*)(void*, int*)>(library.queries[1].load());
  int mode = 0;
  if (handle == nullptr || get_stream == nullptr || get_mode == nullptr ||
      get_stream(handle, &gemm.stream) != Status::kSuccess || get_mode(handle, &mode) != Status::kSuccess) {
    return false;
  }
  gemm.event.d = gemm.event.c;
  read_factors(gemm, mode);
  return true;
}

inline bool read_descriptors(const void* function, void* operation_handle,
                             const std::array<void*, 4>& layouts, Gemm& gemm) {
  const Library& library =
      library_of(function, {"cublasLtMatmulDescGetAttribute", "cublasLtMatrixLayoutGetAttribute"});
  const auto of_operation = reinterpret_cast<GetAttribute>(library.queries[0].load());
  const auto of_layout = reinterpret_cast<GetAttribute>(library.queries[1].load());
  const auto& [a, b, c, d] = layouts;
  if (of_operation == nullptr || of_layout == nullptr || operation_handle == nullptr || a == nullptr ||
      b == nullptr || d == nullptr) {
    return false;
  }
  const Descriptor operation{of_operation, operation_handle};
  const Descriptor result{of_layout, d};
  wire::GemmEvent& event = gemm.event;
  event.a.operation = operation.get_choice(kTransposeA);
  event.b.operation = operation.get_choice(kTransposeB);
  event.m = result.get<std::int64_t>(kRows);
  event.n = result.get<std::int64_t>(kColumns);
  event.k = Descriptor{of_layout, a}.get<std::int64_t>(event.a.operation == 0 ? kColumns : kRows);
  event.batch = result.get<int>(kBatchCount, 1);
  read_layout({of_layout, a}, event.a, event.batch);
  read_layout({of_layout, b}, event.b, event.batch);
  read_layout({of_layout, c != nullptr ? c : d}, event.c, event.batch);
  read_layout(result, event.d, event.batch);
  event.compute_type = operation.get_type(kComputeType, 0);
  event.factor_type = operation.get_type(kScaleType);
  read_factors(gemm, operation.get<int>(kPointerMode, -1));
  read_factor_strides(operation, event);
  read_epilogue(operation, event);
  return true;
}

// `describe` completes `gemm`, or returns false.
inline Status trace(RealOf<Status> real, Gemm& gemm, FunctionRef<bool> describe) {
  // cuBLAS hands some of its GEMMs on to cuBLASLt.
  wire::RingWriter* ring = this_thread.in_gemm ? nullptr : active_ring();
  if (ring == nullptr || !describe()) return real();
  gemm.event.tid = thread_id();
  ring->send_small(wire::EventKind::kGemm, gemm.event);
  this_thread.in_gemm = true;
  const Status result =
      ring->collector().watches_gemms ? watch(*ring, wire::kWatchedGemm, gemm.stream, {}, real) : real();
  this_thread.in_gemm = false;
  if (ring->collector().scans_launches)
    ring->send_small(wire::EventKind::kGemmEnd, wire::GemmEndEvent{gemm.event.tid});
  return result;
}

inline void report_workspace(Word address, std::size_t size) {
  wire::RingWriter* ring = connected_ring();
  if (ring != nullptr && ring->collector().records_tensors && address != 0)
    ring->send_small(wire::EventKind::kWorkspace, wire::WorkspaceEvent{address, size});
}

inline Status set_workspace(RealOf<Status> real, void* /*handle*/, Word workspace, std::size_t size) {
  const Status result = real();
  if (result == Status::kSuccess) report_workspace(workspace, size);
  return result;
}

inline Status lt_matmul(RealOf<Status> real, void* /*handle*/, void* operation, const void* alpha, Word a,
                        void* layout_a, Word b, void* layout_b, const void* beta, Word c, void* layout_c,
                        Word d, void* layout_d, void* /*algorithm*/, Word workspace,
                        std::size_t workspace_size, CUstream stream) {
  Gemm gemm{{.a = {a}, .b = {b}, .c = {c}, .d = {d}}, stream, alpha, beta};
  report_workspace(workspace, workspace_size);
  return trace(real, gemm, [&] {
    return read_descriptors(real.address, operation, {layout_a, layout_b, layout_c, layout_d}, gemm);
  });
}

// Which types a function of cuBLAS takes as arguments. Its name gives the others.
enum Types : std::uint8_t { kNoTypes, kMatrixTypes, kAllTypes };

// Every other GEMM takes these arguments in this order, with those in brackets if its form has them:
//
//   handle, the operations on A and B, m, n, k,
//   alpha, A, B, beta, C      each matrix as: address, [type], leading dimension, [stride]
//   [batch count], or [group count, group sizes]
//   [compute type, [algorithm]]
//
// In a grouped call the operations, sizes and factors are arrays, and there is no algorithm.
struct Form {
  bool is_wide;  // Sizes have 64 bits.
  wire::Batching batching;
  Types types;
  int type;  // That of the function's name.

  constexpr bool is_strided() const { return batching == wire::Batching::kStrided; }
  constexpr bool is_grouped() const { return batching == wire::Batching::kGrouped; }
  constexpr std::int64_t size_in(Word word) const {
    return is_wide ? static_cast<std::int64_t>(word) : static_cast<int>(word);
  }

  // How many arguments there are from alpha on.
  constexpr std::size_t stack_words() const {
    const std::size_t per_matrix = 2 + (types != kNoTypes ? 1 : 0) + (is_strided() ? 1 : 0);
    const std::size_t for_batch = batching == wire::Batching::kNone ? 0 : is_grouped() ? 2 : 1;
    const std::size_t for_compute = types != kAllTypes ? 0 : is_grouped() ? 1 : 2;
    return 2 + 3 * per_matrix + for_batch + for_compute;
  }
};

// Reads one matrix, and moves `next` past it.
inline wire::GemmMatrix read_matrix(const Form& form, const Word*& next) {
  wire::GemmMatrix matrix{.address = *next++, .batching = form.batching};
  matrix.type = static_cast<std::int16_t>(form.types == kNoTypes ? form.type : *next++);
  const Word leading = *next++;
  if (!form.is_grouped()) matrix.leading = form.size_in(leading);
  if (form.is_strided()) matrix.batch_stride = static_cast<std::int64_t>(*next++);
  return matrix;
}

inline std::int64_t count_grouped(const Form& form, std::int64_t groups, Word sizes) {
  std::int64_t batch = 0;
  for (std::int64_t group = 0; sizes != 0 && group < groups; ++group)
    batch += form.is_wide ? reinterpret_cast<const std::int64_t*>(sizes)[group]
                          : reinterpret_cast<const int*>(sizes)[group];
  return batch;
}

// `head` is the arguments from the operations to k, and `next` points to alpha.
[[gnu::noinline, gnu::hot, gnu::flatten]] inline Status trace_on_handle(RealOf<Status> real, const Form& form,
                                                                        void* handle,
                                                                        const std::array<Word, 5>& head,
                                                                        const Word* next) {
  Gemm gemm;
  wire::GemmEvent& event = gemm.event;
  const Word alpha = *next++;
  event.a = read_matrix(form, next);
  event.b = read_matrix(form, next);
  const Word beta = *next++;
  event.c = read_matrix(form, next);
  if (form.batching != wire::Batching::kNone) event.batch = form.size_in(*next++);
  if (form.is_grouped()) event.batch = count_grouped(form, event.batch, *next++);
  if (form.types == kAllTypes) event.compute_type = static_cast<std::int16_t>(*next);
  // Each group has its own sizes and factors, so a grouped call has only its pointer arrays to show.
  if (!form.is_grouped()) {
    const auto [operation_a, operation_b, m, n, k] = head;
    event.a.operation = static_cast<std::uint8_t>(operation_a);
    event.b.operation = static_cast<std::uint8_t>(operation_b);
    event.m = form.size_in(m);
    event.n = form.size_in(n);
    event.k = form.size_in(k);
    gemm.alpha = reinterpret_cast<const void*>(alpha);
    gemm.beta = reinterpret_cast<const void*>(beta);
    event.factor_type = form.types == kAllTypes ? factor_type_for(event.compute_type, event.c.type)
                                                : static_cast<std::int16_t>(form.type);
  }
  return trace(real, gemm, [&] { return read_handle(real.address, handle, gemm); });
}

template <Form Its>
Status gemm_hook(RealOf<Status> real, void* handle, Word operation_a, Word operation_b, Word m, Word n,
                 Word k, StackWords<Its.stack_words()> rest) {
  return trace_on_handle(real, Its, handle, {operation_a, operation_b, m, n, k}, rest.data());
}

}  // namespace kspy::shim::blas
