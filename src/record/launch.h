// A kernel launch and its parts. A field with no meaning shares that of the next.
//
// Text in a std::string_view belongs to whoever made the record, and is gone when the next record comes.
#pragma once

#include "record/fields.h"

namespace kspy::record {

// What every record has. It stands for the whole: `as` gives the struct that its `type` names.
struct Record {
  std::string_view type, process, host;
  std::int64_t pid = 0;
  std::optional<std::uint32_t> rank;
  std::optional<std::int64_t> time_us;

  template <typename T>
  const T* as() const {
    return type == T::kType ? static_cast<const T*>(this) : nullptr;
  }

  static constexpr std::string_view kName = "record";
  // A launch has fields of its own between these.
  static constexpr void fields(auto& field, auto before_rank, auto before_time) {
    field("type", &Record::type, kAlways, "One of the types below");
    field("process", &Record::process, kAlways, "A random id, new at each fork and exec");
    field("host", &Record::host, kAlways);
    field("pid", &Record::pid, kAlways, "Where it ran", kNotNegative);
    before_rank();
    field("rank", &Record::rank, kAlways,
          "The first of `RANK`, `OMPI_COMM_WORLD_RANK`, `PMIX_RANK`, `PMI_RANK` and `SLURM_PROCID` that is a "
          "number, "
          "else 0. Without `RANK`, [`NODE_RANK` and `LOCAL_RANK`](command-line.md#lightning) count if a "
          "launcher "
          "inside those has set them");
    before_time();
    field("time_us", &Record::time_us, kAlways,
          "Unix time in microseconds, from a monotonic clock that is set once for each process",
          kNotNegative);
  }
  static constexpr void fields(auto& field) {
    fields(field, [] {}, [] {});
  }
};

struct GraphPlace {
  std::uint32_t id = 0;
  std::uint64_t replay = 0;
  std::optional<std::uint32_t> node;

  static constexpr std::string_view kName = "graph";
  static constexpr void fields(auto& field) {
    field("id", &GraphPlace::id, kAlways, "Counts executable graphs from 1");
    field("replay", &GraphPlace::replay, kAlways, "Counts that graph's replays from 0");
    field("node", &GraphPlace::node, kIfSet, "Counts its kernels from 0");
  }
};

// What launches, copies and memsets share.
struct Call : Record {
  std::uint32_t tid = 0;
  std::optional<std::uint64_t> seq;
  std::optional<std::int32_t> device;
  std::optional<std::uint64_t> stream;
  std::optional<GraphPlace> graph;
};

struct Buffer {
  static constexpr std::string_view kTensor = "tensor", kAllocation = "allocation";

  std::uint64_t id = 0;
  std::string_view kind;
  std::uint64_t offset = 0, size = 0;
  bool freed = false;

  static constexpr std::string_view kName = "buffer";
  static constexpr void fields(auto& field) {
    field("id", &Buffer::id, kAlways,
          "Counts allocations, so it repeats in a rerun that allocates in the same order. Pinned memory "
          "counts from 10^12");
    field("kind", &Buffer::kind, kAlways,
          "`tensor` for a storage of PyTorch's caching allocator, else `allocation`. JAX's is its pool's "
          "allocation",
          Values{"tensor allocation"});
    field("offset", &Buffer::offset, kAlways);
    field("size", &Buffer::size, kAlways,
          "The pointer's place in it, and its size as the allocator rounded it");
    field("freed", &Buffer::freed, kIfSet,
          "A typed pointer into memory that has been freed or unmapped, or has gone with its context, and is "
          "not "
          "reused. Up to 100,000 freed buffers are remembered");
  }
};

struct Pointer {
  Address value{};
  std::optional<Buffer> buffer;

  std::uint64_t address() const { return static_cast<std::uint64_t>(value); }

  static constexpr void fields(auto& field, auto between, Presence of_buffer = kIfSet) {
    field("value", &Pointer::value, kAlways, "The address");
    between();
    field("buffer", &Pointer::buffer, of_buffer, "What it points into");
  }
  static constexpr void fields(auto& field) {
    fields(field, [] {});
  }
};

// Of the elements behind a pointer, at one moment.
struct Statistics {
  std::string file, skipped;
  std::optional<double> min, max, mean;
  std::optional<std::uint64_t> nonfinite;

  static constexpr std::string_view kName = "statistics";
  static constexpr void fields(auto& field, Presence of_nonfinite = kAlways) {
    field("file", &Statistics::file, kIfSet, "Under `--values`, the `.npy` file, from the log's folder");
    field("skipped", &Statistics::skipped, kIfSet, "Why something that was asked for is missing");
    field("min", &Statistics::min, kIfSet);
    field("max", &Statistics::max, kIfSet);
    field("mean", &Statistics::mean, kIfSet, "Of the finite values");
    field("nonfinite", &Statistics::nonfinite, of_nonfinite, "How many are NaN or infinite");
  }
};

// What a pointer points to. A pointer into the middle of a tensor has no shape.
struct Tensor {
  std::string dtype;
  std::optional<std::vector<std::uint64_t>> shape;
  std::optional<std::vector<std::int64_t>> strides;
  std::string name;
  bool inferred = false;

  friend bool operator==(const Tensor&, const Tensor&) = default;

  static constexpr std::string_view kName = "tensor";
  static constexpr void fields(auto& field) {
    field("dtype", &Tensor::dtype, kIfSet, "NumPy's name, or PyTorch's for a type that NumPy lacks");
    field("shape", &Tensor::shape, kIfSet);
    field("strides", &Tensor::strides, kIfSet,
          "Where known, if the pointer is to its first element. Strides count elements");
    field("name", &Tensor::name, kIfSet,
          "Of the weight or buffer whose memory it is, as in `named_parameters()`. A gradient's ends in "
          "`.grad`");
    field("inferred", &Tensor::inferred, kIfSet,
          "The type and the shape are remembered from an earlier use of that memory, or are a guess");
  }
};

// An argument of a PyTorch operator, or a constant of a Triton kernel.
struct NamedValue {
  std::string name;
  Value value;
  std::optional<std::vector<Value>> values;
  std::optional<Tensor> tensor;
  std::optional<std::vector<NamedValue>> members;
  bool truncated = false;

  static constexpr std::string_view kName = "named_value";
  static constexpr void fields(auto& field) {
    field("name", &NamedValue::name, kIfSet, "From the operator's schema, or the kernel's source");
    field("value", &NamedValue::value, kIfSet);
    field("values", &NamedValue::values, kIfSet);
    field("tensor", &NamedValue::tensor, kIfSet,
          "A number, a boolean or text; a list of those; or a tensor. `None` has none of them");
    field("fields", &NamedValue::members, kIfSet, "Any other list, such as one of tensors");
    field("truncated", &NamedValue::truncated, kIfSet, "The list was cut by `--args short`");
  }
};

struct Operand : Pointer, Statistics {
  std::string dtype;
  std::vector<std::uint64_t> shape;
  std::vector<std::int64_t> strides;
  bool pointer_array = false, conjugated = false;
  std::string name;

  static constexpr std::string_view kName = "operand";
  static constexpr void fields(auto& field) {
    Pointer::fields(field, [&] {
      field("dtype", &Operand::dtype, kIfSet);
      field("shape", &Operand::shape, kIfSet);
      field("strides", &Operand::strides, kIfSet, "As in NumPy, but strides count elements");
      field("name", &Operand::name, kIfSet, "Under `--tensors`, as in a `tensor`");
      field("pointer_array", &Operand::pointer_array, kIfSet, "The address lists the batch's matrices");
      field("conjugated", &Operand::conjugated, kIfSet, "Memory holds the conjugate");
    });
    Statistics::fields(field, kIfSet);
  }
};

struct Gemm {
  std::uint64_t id = 0;
  std::optional<std::int64_t> m, n, k;
  std::int64_t batch = 0;
  std::string compute, epilogue, skipped;
  Number alpha, alpha_imag, beta, beta_imag;
  std::optional<Operand> a, b, c, bias, aux, device_alpha, device_beta, b_scale, a_scale, c_scale,
      result_scale, result;

  static constexpr std::string_view kName = "gemm";
  static constexpr void fields(auto& field) {
    field("id", &Gemm::id, kAlways, "Shared by the kernels of one call");
    field("m", &Gemm::m, kIfSet);
    field("n", &Gemm::n, kIfSet);
    field("k", &Gemm::k, kIfSet);
    field("batch", &Gemm::batch, kAlways, "`a` is m × k and `b` is k × n. A grouped call has only `batch`");
    field("compute", &Gemm::compute, kIfSet,
          "The compute type, where the call names one: `32F`, `32F_FAST_TF32`");
    field("alpha", &Gemm::alpha, kIfSet);
    field("alpha_imag", &Gemm::alpha_imag, kIfSet);
    field("beta", &Gemm::beta, kIfSet);
    field("beta_imag", &Gemm::beta_imag, kIfSet,
          "Absent if they are on the device. Only complex ones have two parts");
    field("epilogue", &Gemm::epilogue, kAlways, "`none`, `bias`, `gelu_aux_bias` and so on");
    field("a", &Gemm::a, kAlways);
    field("b", &Gemm::b, kAlways);
    field("c", &Gemm::c, kIfSet);
    field("bias", &Gemm::bias, kIfSet);
    field("aux", &Gemm::aux, kIfSet,
          "Operands. `c` is absent when the host gives a `beta` of 0. `aux` is the input of a `drelu` or "
          "`dgelu` epilogue");
    field("device_alpha", &Gemm::device_alpha, kIfSet);
    field("device_beta", &Gemm::device_beta, kIfSet);
    field("b_scale", &Gemm::b_scale, kIfSet);
    field("a_scale", &Gemm::a_scale, kIfSet);
    field("c_scale", &Gemm::c_scale, kIfSet);
    field("result_scale", &Gemm::result_scale, kIfSet, "Operands too: factors on the device, and fp8 scales");
    field("result", &Gemm::result, kAlways, "The operand that it writes");
    field("skipped", &Gemm::skipped, kIfSet, "Why the operands were not read");
  }
};

// What a watched launch's pointer points to.
struct Data {
  std::string dtype, skipped;
  std::optional<std::vector<std::uint64_t>> shape;
  bool whole_range = false, inferred = false;
  std::optional<Statistics> before, after;
  std::optional<bool> changed;

  static constexpr std::string_view kName = "data";
  static constexpr void fields(auto& field) {
    field("dtype", &Data::dtype, kIfSet);
    field("shape", &Data::shape, kIfSet, "Of the elements that were read: the `tensor`'s, if it has a shape");
    field("whole_range", &Data::whole_range, kIfSet,
          "They run to the buffer's end, so padding and neighbours may count");
    field("inferred", &Data::inferred, kIfSet, "The element type or the shape is a guess");
    field("before", &Data::before, kIfSet);
    field("after", &Data::after, kIfSet, "Statistics, before and after the launch");
    field("changed", &Data::changed, kIfSet, "Whether the launch changed any");
    field("skipped", &Data::skipped, kIfSet, "Why they were not read");
  }
};

// A parameter, or a member of one.
struct Argument {
  static constexpr std::string_view kRead = "read", kWrite = "write", kReadWrite = "read_write";

  std::string_view name, type;
  std::uint32_t offset = 0, size = 0;
  Scalar value;
  std::optional<std::vector<Scalar>> values;
  std::optional<Buffer> buffer;
  std::string_view hash;
  std::shared_ptr<const Data> data;
  std::optional<std::vector<Argument>> members;
  bool inferred = false, truncated = false;
  std::optional<std::string_view> hex;
  std::string_view rest_hash;
  std::shared_ptr<const Tensor> tensor;
  std::string_view access;
  bool workspace = false;

  static constexpr std::string_view kName = "entry";
  static constexpr void fields(auto& field) {
    field("name", &Argument::name, kIfSet);
    field("type", &Argument::type, kIfSet,
          "Where known. PTX does not keep an integer's sign, so its types are `int8` to `int64`");
    field("offset", &Argument::offset, kAlways);
    field("size", &Argument::size, kAlways, "In bytes, from the start of all parameters");
    field("value", &Argument::value, kIfSet, "A scalar or a pointer");
    field("values", &Argument::values, kIfSet, "An array of scalars, or a vector type such as `float4`");
    field("buffer", &Argument::buffer, kIfSet, "What a pointer points into");
    field("tensor", &Argument::tensor, kIfSet, "The [tensor](tensors.md) that it points to");
    field("access", &Argument::access, kIfSet,
          "Under `--tensors`, what the launch does with that memory. Absent if unknown",
          Values{"read write read_write"});
    field("workspace", &Argument::workspace, kIfSet,
          "Under `--tensors`, that memory is cuBLAS's [workspace](tensors.md#workspaces) or the operator's");
    field("hash", &Argument::hash, kIfSet,
          "Under `--hash`, of the whole buffer after the launch, if that was watched and has at most 256 MiB",
          kHash);
    field("data", &Argument::data, kIfSet,
          "Under `--values` and `--stats`. See [saved values](tensors.md#save-the-values)");
    field("fields", &Argument::members, kIfSet,
          "Entries again, without padding and unused slots. An empty functor has `[]`");
    field("inferred", &Argument::inferred, kIfSet, "The type is a guess");
    field("hex", &Argument::hex, kIfSet, "The bytes of anything not decoded in full", kHex);
    field("truncated", &Argument::truncated, kIfSet, "`hex` or `values` was cut by `--args short`");
    field("rest_hash", &Argument::rest_hash, kIfSet, "Of the `values` after the first 16, if there are more",
          kHex);
  }
};

struct Undecoded {
  std::uint32_t offset = 0;
  std::string_view use, hex;

  static constexpr std::string_view kName = "undecoded";
  static constexpr void fields(auto& field) {
    field("offset", &Undecoded::offset, kAlways, "From the start of all parameters");
    field("use", &Undecoded::use, kAlways, "How [the code reads](diff.md#what-the-code-reads) them",
          Values{"loaded reachable unknown"});
    field("hex", &Undecoded::hex, kAlways, "The bytes", kHex);
  }
};

struct Write : Pointer {
  std::uint64_t size = 0;
  std::string hash, buffer_hash;
  std::optional<std::uint32_t> param;
  bool indirect = false, inferred = false;

  static constexpr std::string_view kName = "write";
  static constexpr void fields(auto& field) {
    Pointer::fields(field, [&] {
      field("size", &Write::size, kAlways, "In bytes");
      field("hash", &Write::hash, kAlways, "Of the range", kHash);
    });
    field("buffer_hash", &Write::buffer_hash, kIfSet,
          "Of the whole buffer, if all of it was watched and it has at most 256 MiB", kHash);
    field("param", &Write::param, kIfSet,
          "The `offset` of the pointer that it is nearest behind, if the launch has one into that buffer");
    field("indirect", &Write::indirect, kIfSet,
          "No argument points into that buffer: the write is stray, or went through a pointer in memory");
    field("inferred", &Write::inferred, kIfSet,
          "The host, or work that kspy did not wait for, may have made the change");
  }
};

struct InputWriter {
  std::string kind;
  std::uint64_t seq = 0;
  bool inferred = false;

  static constexpr std::string_view kName = "input_writer";
  static constexpr void fields(auto& field) {
    field("kind", &InputWriter::kind, kAlways, "What wrote the bad input", Values{"launch copy memset"});
    field("seq", &InputWriter::seq, kAlways, "Of that launch, or of the next one");
    field("inferred", &InputWriter::inferred, kIfSet, "Something else may have written it");
  }
};

// What the GPU has counted behind one pointer.
struct Scan {
  std::string name;
  Buffer buffer;
  Tensor tensor;
  bool is_output = false, whole_range = false;
  std::uint64_t nans = 0, infinities = 0, negative_infinities = 0;
  std::vector<std::uint64_t> first_index;
  std::optional<double> min, max;

  static constexpr std::string_view kName = "scan";
  static constexpr void fields(auto& field) {
    field("name", &Scan::name, kIfSet, "Of the parameter, or of the GEMM's operand");
    field("buffer", &Scan::buffer, kAlways);
    field("tensor", &Scan::tensor, kAlways, "What it points to");
    field("is_output", &Scan::is_output, kIfSet,
          "This is after the launch. The others are inputs, before it");
    field("whole_range", &Scan::whole_range, kIfSet,
          "What lies behind the tensor in its buffer may count too");
    field("nans", &Scan::nans, kIfSet);
    field("infinities", &Scan::infinities, kIfSet);
    field("negative_infinities", &Scan::negative_infinities, kIfSet, "How many there were");
    field("first_index", &Scan::first_index, kIfSet,
          "Of the NaN that is first in memory, or else of the infinity");
    field("min", &Scan::min, kIfSet);
    field("max", &Scan::max, kIfSet, "Of the finite values");
  }
};

// CUDA's launch attributes that have no field in the launch itself.
struct LaunchAttributes {
  std::string cluster_scheduling_policy, mem_sync_domain, portable_cluster_size_mode, shared_memory_mode;
  std::optional<Dim3> preferred_cluster;
  std::optional<std::uint32_t> shared_carveout, nvlink_util_centric_scheduling;

  static constexpr std::string_view kName = "launch_attributes";
  static constexpr void fields(auto& field) {
    field("cluster_scheduling_policy", &LaunchAttributes::cluster_scheduling_policy, kIfSet);
    field("mem_sync_domain", &LaunchAttributes::mem_sync_domain, kIfSet, "By CUDA's names for their values");
    field("preferred_cluster", &LaunchAttributes::preferred_cluster, kIfSet);
    field("shared_carveout", &LaunchAttributes::shared_carveout, kIfSet);
    field("nvlink_util_centric_scheduling", &LaunchAttributes::nvlink_util_centric_scheduling, kIfSet,
          "As given");
    field("portable_cluster_size_mode", &LaunchAttributes::portable_cluster_size_mode, kIfSet);
    field("shared_memory_mode", &LaunchAttributes::shared_memory_mode, kIfSet,
          "By CUDA's names for their values");
  }
};

// The image that holds a kernel's code.
struct Module {
  std::string path, loaded_by, architecture, status, label, cuda;
  std::optional<std::vector<std::string>> architectures;
  std::string code_error;

  static constexpr std::string_view kName = "image";
  static constexpr void fields(auto& field) {
    field("path", &Module::path, kIfSet);
    field("loaded_by", &Module::loaded_by, kIfSet,
          "Its file, or else the library that loaded it from memory");
    field("architecture", &Module::architecture, kIfSet, "The device's, as in `sm_90`");
    field("status", &Module::status, kIfSet,
          "The error, if the driver cannot load it. Only then does it have the fields below");
    field("label", &Module::label, kIfSet, "The kernel that was wanted");
    field("cuda", &Module::cuda, kIfSet, "The driver's version");
    field("architectures", &Module::architectures, kIfSet);
    field("code_error", &Module::code_error, kIfSet, "The code that it has, or why kspy cannot read that");
  }
};

// What the driver allowed when it refused a launch. A limit that it did not tell is absent.
struct Limits {
  std::optional<Dim3> max_grid, max_block, required_block, required_cluster;
  std::optional<std::uint32_t> max_threads, max_registers, max_shared_bytes, multiprocessors, registers,
      static_shared_bytes, kernel_max_threads, launch_bounds, max_dynamic_shared_bytes, max_cluster_blocks,
      blocks_per_multiprocessor;
  bool needs_cluster = false, non_portable_cluster = false;
  Module module;

  static constexpr std::string_view kName = "limits";
  static constexpr void fields(auto& field) {
    field("max_grid", &Limits::max_grid, kIfSet);
    field("max_block", &Limits::max_block, kIfSet, "The device's, for each dimension");
    field("max_threads", &Limits::max_threads, kIfSet);
    field("max_registers", &Limits::max_registers, kIfSet);
    field("max_shared_bytes", &Limits::max_shared_bytes, kIfSet, "The device's, for a block");
    field("multiprocessors", &Limits::multiprocessors, kIfSet, "How many the device has");
    field("registers", &Limits::registers, kIfSet);
    field("static_shared_bytes", &Limits::static_shared_bytes, kIfSet, "As in a `kernel` record");
    field("kernel_max_threads", &Limits::kernel_max_threads, kIfSet, "The largest block of this kernel");
    field("launch_bounds", &Limits::launch_bounds, kIfSet);
    field("required_block", &Limits::required_block, kIfSet,
          "What its code declares: the most threads (`.maxntid`), or the only block (`.reqntid`)");
    field("max_dynamic_shared_bytes", &Limits::max_dynamic_shared_bytes, kIfSet,
          "The kernel's at that moment, which `cudaFuncSetAttribute` raises");
    field("required_cluster", &Limits::required_cluster, kIfSet);
    field("needs_cluster", &Limits::needs_cluster, kIfSet);
    field("non_portable_size", &Limits::non_portable_cluster, kIfSet,
          "The kernel takes only that cluster, must be given some cluster, or may have one of over 8 blocks");
    field("max_cluster_blocks", &Limits::max_cluster_blocks, kIfSet);
    field("blocks_per_multiprocessor", &Limits::blocks_per_multiprocessor, kIfSet,
          "How many of this launch's blocks fit, if it has a cluster or is cooperative");
    field("image", &Limits::module, kIfSet, "Where the kernel's code is");
  }
};

// What watching a launch has shown.
struct Observation {
  std::string fault, writes_of, skipped;
  std::uint64_t wrote_nonfinite = 0;
  std::optional<bool> clean_inputs;
  std::optional<InputWriter> input_writer;
  std::vector<Scan> scans;
  std::optional<std::vector<Write>> writes;
  bool unhashed = false;

  static constexpr void fields(auto& field) {
    field("fault", &Observation::fault, kIfSet, "", Values{"kernel graph"});
    field("wrote_nonfinite", &Observation::wrote_nonfinite, kIfSet);
    field("clean_inputs", &Observation::clean_inputs, kIfSet);
    field("input_writer", &Observation::input_writer, kIfSet,
          "See [crashes](crash.md) and [NaNs](nan.md#in-the-log)");
    field("scans", &Observation::scans, kIfSet,
          "Under `--check-finite`, the tallies of a launch that made NaNs, or was among the first to pass "
          "them on");
    field("writes", &Observation::writes, kIfSet);
    field("writes_of", &Observation::writes_of, kIfSet, "Under `--hash`, what it changed. [Below](#hashes)",
          Values{"graph"});
    field("unhashed", &Observation::unhashed, kIfSet,
          "Under `--hash`, true if `writes` is absent or may lack something. `skipped` says why");
    field("skipped", &Observation::skipped, kIfSet, "Why a wait or data that was asked for is missing");
  }
};

// Among `op_parents`, where a checkpoint runs its forward pass again. PyTorch opens no operator for that.
inline constexpr std::string_view kRecomputed = "(recomputed)";

// The autograd engine opens one around each node of a backward pass.
inline bool is_autograd_step(std::string_view op) { return op.starts_with("autograd::engine::"); }

// torch.compile opens one around the code that it has made.
inline bool is_compiled_region(std::string_view op) {
  return op.starts_with("Torch-Compiled Region") || op.starts_with("CompiledFunction");
}

// What --sync waits for, before a launch and after it.
struct Awaited {
  static constexpr std::string_view kEarlierWork = "earlier_work", kKernel = "kernel";
};

struct KernelCall : Call, Observation {
  std::string_view api, status, label, name, demangled, mangled;
  std::optional<std::int64_t> gpu_start_us, gpu_delay_ns;
  std::optional<std::uint64_t> gpu_duration_ns;
  bool gpu_inferred = false;
  bool has_plain_views =
      false;  // No field: its members of type std::string_view are known to need no escapes.
  std::string_view untimed, awaited;
  std::optional<std::uint64_t> awaited_ns;
  std::optional<std::uint32_t> kernel_id, stack_id;
  Dim3 grid{}, block{};
  std::uint32_t shared_bytes = 0;
  std::optional<Dim3> cluster;
  std::optional<std::int32_t> priority;
  bool cooperative = false, programmatic = false, device_updatable = false, may_launch_from_device = false;
  std::shared_ptr<const LaunchAttributes> launch_attributes;
  std::shared_ptr<const Limits> limits;
  std::optional<std::string_view> caller, op, layer;
  std::shared_ptr<const std::vector<NamedValue>> op_args;
  std::shared_ptr<const std::vector<std::string>> ranges, op_parents;
  std::shared_ptr<const std::vector<std::vector<std::int64_t>>> op_shapes;
  std::shared_ptr<const Gemm> gemm;
  std::string_view code_hash, args_error;
  Prepared<std::vector<Undecoded>> undecoded;
  std::vector<std::uint64_t> first_uses;
  Prepared<std::vector<Argument>> args;

  // jq may have dropped `status`.
  bool has_failed() const { return !status.empty() && status != "ok"; }

  static constexpr void fields(auto& field, Presence of_seq, Presence of_status) {
    using Self = KernelCall;
    Record::fields(
        field, [&] { field("tid", &Call::tid, kAlways, "The launching thread"); },
        [&] {
          field("seq", &Call::seq, of_seq,
                "Counts the process's launches from 0, filtered ones included. A slow call's line can come "
                "after later ones");
        });
    field("api", &Self::api, kAlways,
          "The outermost call that kspy saw, without `_ptsz`. `<<<>>>` is `cudaLaunchKernel`, or "
          "`cuLaunchKernel` with "
          "a static runtime. A replay is `cuGraphLaunch`");
    field("status", &Self::status, of_status,
          "`ok` (queued, not finished), the error's name, or `unfinished` if the process died in the call");
    field("gpu_start_us", &Self::gpu_start_us, kIfSet,
          "Under [`--time`](slow-step.md#gpu-time): when it started on the GPU, on the clock of `time_us`",
          kNotNegative);
    field("gpu_delay_ns", &Self::gpu_delay_ns, kIfSet,
          "From `time_us` to that start, exactly. It can be slightly negative, since the GPU has its own "
          "clock");
    field("gpu_duration_ns", &Self::gpu_duration_ns, kIfSet, "How long it ran");
    field("gpu_inferred", &Self::gpu_inferred, kIfSet,
          "It is in a child graph, so its times were matched by name, shape and order");
    field("untimed", &Self::untimed, kIfSet, "Why it has no times under `--time`");
    field("label", &Self::label, kNeeded, "At most 60 characters for people, and the key to group by",
          Values{.rule = R"("maxLength": 60)"});
    field("name", &Self::name, kAlways, "Qualified, without template arguments, parameters or return type");
    field("demangled", &Self::demangled, kAlways);
    field("mangled", &Self::mangled, kAlways,
          "The signature and the symbol. All three names are empty if the handle was no kernel");
    field("kernel_id", &Self::kernel_id, kIfSet, "The `id` of its `kernel` record");
    field("grid", &Self::grid, kNeeded);
    field("block", &Self::block, kNeeded);
    field("shared_bytes", &Self::shared_bytes, kAlways, "As given");
    field("device", &Call::device, kOrNull);
    field("stream", &Call::stream, kOrNull,
          "The device's ordinal and the driver's stream id. `null` if there is no driver, or it cannot be "
          "asked");
    field("cluster", &Self::cluster, kIfSet);
    field("cooperative", &Self::cooperative, kIfSet);
    field("priority", &Self::priority, kIfSet);
    field("programmatic", &Self::programmatic, kIfSet, "Launch attributes, where given");
    field("device_updatable", &Self::device_updatable, kIfSet,
          "The GPU may have changed this graph node's arguments");
    field("launch_attributes", &Self::launch_attributes, kIfSet,
          "The others that are not at their default. Events and cache windows are left out");
    field("limits", &Self::limits, kIfSet,
          "If it was refused, [what was allowed](records.md#refused-launches)");
    field("may_launch_from_device", &Self::may_launch_from_device, kIfSet,
          "The kernel's module has code that launches from the GPU");
    field(
        "graph", &Call::graph, kIfSet,
        "Its place in a replay. Kernels come in dependency order, with the replay's status, time and stream");
    field("caller", &Self::caller, kIfSet);
    field("stack_id", &Self::stack_id, kIfSet,
          "Under [`--stack`](tensors.md#stacks), or `--tensors` for JAX: the innermost frame of the user's "
          "own code, and the `id` of its `stack` record");
    field("ranges", &Self::ranges, kIfSet,
          "The [NVTX ranges](tensors.md#nvtx-ranges) that it is in: started ones, and then pushed ones, "
          "outermost first");
    field("op", &Self::op, kIfSet);
    field("op_shapes", &Self::op_shapes, kIfSet);
    field("op_parents", &Self::op_parents, kIfSet,
          "Under [`--ops`](tensors.md#pytorch-operators): the innermost PyTorch operator or HLO operation, "
          "its inputs' shapes, and the operators around it, outermost first");
    field("layer", &Self::layer, kIfSet);
    field("op_args", &Self::op_args, kIfSet,
          "Under [`--tensors`](tensors.md): the innermost module's path, and that operator's arguments");
    Observation::fields(field);
    field("awaited", &Self::awaited, kIfSet,
          "Under `--sync`, if it is `unfinished`, what its thread was waiting for: the `kernel`, or its "
          "stream's `earlier_work`. Absent if it may have been loading code",
          Values{"earlier_work kernel"});
    field("awaited_ns", &Self::awaited_ns, kIfSet, "For how long, when the process was last seen to live");
    field("gemm", &Self::gemm, kIfSet, "The GEMM that it belongs to");
    field("code_hash", &Self::code_hash, kIfSet,
          "Its target and a hash of [its code](diff.md#what-counts), as in `sm_90:1f0c5e2ab7d94c31` or "
          "`ptx:...`. Absent if "
          "kspy "
          "[did not read the code](diff.md#what-the-code-reads)",
          Values{.rule = R"("pattern": "^(ptx|sm_[0-9]+):[0-9a-f]{16}$")"});
    field("undecoded", &Self::undecoded, kIfSet,
          "The bytes that `args` has only as `hex` and that the kernel may read, never cut");
    field("first_uses", &Self::first_uses, kIfSet,
          "For each entry of `args` that has a `buffer`, depth first: the `seq` of the first launch, "
          "selected or not, that was given a pointer into that buffer. Graphs are left out");
    // The reader skips it quickly because it comes last.
    field("args", &Self::args, kIfSet, "", Values{.may_be_null = true});
    field("args_error", &Self::args_error, kIfSet,
          "One entry for each parameter, or `null` and the reason. Absent under `--args none`");
  }
};

struct Launch : KernelCall {
  static constexpr std::string_view kType = "launch", kWhen = "Each kernel submitted to run";
  static constexpr void fields(auto& field) { KernelCall::fields(field, kAlways, kAlways); }
};

struct GraphNode : KernelCall {
  static constexpr std::string_view
      kType = "graph_node",
      kWhen =
          "A launch that a stream captured, which runs nothing. As `launch`, without `seq`. Left out when "
          "launches are selected by number";
  static constexpr void fields(auto& field) { KernelCall::fields(field, kIfSet, kAlways); }
};

struct Pending : KernelCall {
  static constexpr std::string_view
      kType = "pending",
      kWhen =
          "A call that has not returned after 100 ms. As the `launch` that follows, without `status`. For a "
          "replay, its first kernel";
  static constexpr void fields(auto& field) { KernelCall::fields(field, kAlways, kIfSet); }
};

}  // namespace kspy::record
