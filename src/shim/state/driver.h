// The calls that kspy makes to the driver, and what each thread knows about its streams.
// Only a watched launch waits for the GPU or copies from it, and only the probes add work to it.
#pragma once

#include "shim/loader/objects.h"
#include "shim/state/locks.h"

namespace kspy::shim {

// Looks its function up when it is made. One that an older driver lacks answers CUDA_ERROR_NOT_SUPPORTED.
template <typename... Arguments>
struct Query {
  Query() = default;
  Query(const char* symbol) : function(next_definition<CUresult(Arguments...)>(symbol)) {}

  bool exists() const { return function != nullptr; }
  CUresult operator()(Arguments... arguments) const {
    return exists() ? function(arguments...) : CUDA_ERROR_NOT_SUPPORTED;
  }

  CUresult (*function)(Arguments...) = nullptr;
};

// A CUfunction and a CUkernel can both be launched, and each has its own set of queries.
struct KernelQueries {
  Query<const char**, const void*> name;
  Query<const void*, std::size_t, std::size_t*, std::size_t*> param;
  Query<void**, const void*> owner;
};

struct Driver {
  Query<int*> version{"cuDriverGetVersion"};
  Query<CUcontext*> current_context{"cuCtxGetCurrent"};
  Query<CUdevice*> current_device{"cuCtxGetDevice"};
  Query<int*, CUdevice_attribute, CUdevice> device_attribute{"cuDeviceGetAttribute"};

  Query<CUstream, CUstreamCaptureStatus*> capture_status{"cuStreamIsCapturing"};
  Query<CUstream, CUstreamCaptureStatus*, void*, void*, const CUgraphNode**, const void**, std::size_t*>
      capture_info{"cuStreamGetCaptureInfo_v3"};
  Query<CUstream, unsigned long long*> stream_id{"cuStreamGetId"};
  Query<CUstream, CUdevice*> stream_device{"cuStreamGetDevice"};
  Query<CUstream, unsigned*> stream_flags{"cuStreamGetFlags"};

  Query<CUcontext, unsigned long long*> context_id{"cuCtxGetId"};
  Query<CUstream*, unsigned> create_stream{"cuStreamCreate"};
  Query<CUevent*, unsigned> create_event{"cuEventCreate"};
  Query<CUevent, CUstream> record_event{"cuEventRecord"};
  Query<CUstream> stream_query{"cuStreamQuery"};
  Query<CUstreamCaptureMode*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  // Not cuMemcpyAsync, which would take a bad pointer for the host's, and crash on it.
  Query<void*, std::uint64_t, std::size_t, CUstream> copy{"cuMemcpyDtoHAsync_v2"};
  Query<CUdevice, unsigned*, int*> primary_context_state{"cuDevicePrimaryCtxGetState"};

  Query<void*, CUpointer_attribute, std::uint64_t> pointer_attribute{"cuPointerGetAttribute"};
  Query<std::uint64_t*, std::uint64_t*, std::uint64_t> address_range{"cuMemGetAddressRange_v2"};
  Query<std::uint64_t**, std::size_t> allocate_host{"cuMemAllocHost_v2"};
  Query<CUmodule*, const void*> load_module{"cuModuleLoadData"};
  Query<CUfunction*, CUmodule, const char*> module_function{"cuModuleGetFunction"};
  Query<std::uint64_t*, std::size_t*, void*, const char*> module_variable{"cuModuleGetGlobal_v2"};
  Query<const void**, const void*> kernel_function{"cuKernelGetFunction"};
  Query<int*, int, const void*> function_attribute{"cuFuncGetAttribute"};
  Query<int*, int, const void*, CUdevice> kernel_attribute{"cuKernelGetAttribute"};
  Query<int*, const void*, int, std::size_t> resident_blocks{"cuOccupancyMaxActiveBlocksPerMultiprocessor"};
  Query<int*, const void*, const CUlaunchConfig*> largest_cluster{"cuOccupancyMaxPotentialClusterSize"};
  Query<CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, void**,
        void**>
      launch{"cuLaunchKernel"};

  Query<CUstream, CUcontext*> stream_context{"cuStreamGetCtx"};
  Query<CUcontext> push_context{"cuCtxPushCurrent_v2"};
  Query<CUcontext*> pop_context{"cuCtxPopCurrent_v2"};
  Query<std::uint64_t*, std::size_t> allocate{"cuMemAlloc_v2"};
  Query<void*, std::size_t, unsigned> register_host{"cuMemHostRegister_v2"};
  Query<std::uint64_t*, void*, unsigned> device_pointer{"cuMemHostGetDevicePointer_v2"};
  Query<CUstream, std::uint64_t, std::uint64_t, unsigned> write_value{"cuStreamWriteValue64_v2"};
  Query<std::uint64_t, unsigned char, std::size_t, CUstream> fill{"cuMemsetD8Async"};
  Query<CUstream> synchronize_stream{"cuStreamSynchronize"};
  Query<CUevent> destroy_event{"cuEventDestroy_v2"};
  Query<CUresult, const char**> error_name{"cuGetErrorName"};
  Query<CUstream, CUevent, unsigned> wait_event{"cuStreamWaitEvent"};

  KernelQueries function{{"cuFuncGetName"}, {"cuFuncGetParamInfo"}, {"cuFuncGetModule"}};
  KernelQueries kernel{{"cuKernelGetName"}, {"cuKernelGetParamInfo"}, {"cuKernelGetLibrary"}};

  Query<CUgraph, CUgraphNode*, std::size_t*> graph_nodes{"cuGraphGetNodes"};
  Query<CUgraphNode, CUgraphNodeType*> node_type{"cuGraphNodeGetType"};
  Query<CUgraphNode, CUgraphNode*, std::size_t*> dependencies_v1{"cuGraphNodeGetDependencies"};
  Query<CUgraphNode, CUgraphNode*, void*, std::size_t*> dependencies{"cuGraphNodeGetDependencies_v2"};
  Query<CUgraphNode, CUDA_KERNEL_NODE_PARAMS_v2*> node_params{"cuGraphKernelNodeGetParams_v2"};
  Query<CUgraphNode, int, CUlaunchAttributeValue*> node_attribute{"cuGraphKernelNodeGetAttribute"};
  Query<CUgraphNode, CUDA_MEMCPY3D*> copy_params{"cuGraphMemcpyNodeGetParams"};
  Query<CUgraphNode, CUDA_MEMSET_NODE_PARAMS*> memset_params{"cuGraphMemsetNodeGetParams"};
  Query<CUgraphNode, CUgraph*> child_graph{"cuGraphChildGraphNodeGetGraph"};
  Query<CUgraphNode*, CUgraph, const CUgraphNode*, std::size_t, const CUDA_KERNEL_NODE_PARAMS_v2*>
      add_kernel_node{"cuGraphAddKernelNode_v2"};
  Query<CUgraph, const CUgraphNode*, const CUgraphNode*, std::size_t> add_edges{"cuGraphAddDependencies"};
  decltype(add_edges) remove_edges{"cuGraphRemoveDependencies"};
  Query<CUgraphNode> destroy_node{"cuGraphDestroyNode"};
  Query<CUgraphNode, int, const CUlaunchAttributeValue*> set_node_attribute{"cuGraphKernelNodeSetAttribute"};
  Query<CUgraphNode*, CUgraph, const CUgraphNode*, std::size_t, const CUDA_MEMCPY3D*, CUcontext>
      add_copy_node{"cuGraphAddMemcpyNode"};
  Query<CUgraphNode*, CUgraph, const CUgraphNode*, std::size_t, const CUDA_MEMSET_NODE_PARAMS*, CUcontext>
      add_memset_node{"cuGraphAddMemsetNode"};
  Query<CUgraphNode*, CUgraph, const CUgraphNode*, std::size_t> add_empty_node{"cuGraphAddEmptyNode"};
  Query<CUgraph*, unsigned> create_graph{"cuGraphCreate"};
  Query<CUgraph> destroy_graph{"cuGraphDestroy"};
  Query<CUgraphExec*, CUgraph, unsigned long long> instantiate{"cuGraphInstantiateWithFlags"};
  Query<CUgraphExec, CUstream> launch_graph{"cuGraphLaunch"};
  Query<CUgraphExec> destroy_executable{"cuGraphExecDestroy"};
};

namespace detail {
inline std::atomic<const Driver*> found_driver;
[[gnu::cold, gnu::noinline]] const Driver& find_driver();
}  // namespace detail

// For hooks on the driver, which know that it is loaded.
inline const Driver& driver() {
  const Driver* found = detail::found_driver.load(std::memory_order_acquire);
  return found != nullptr ? *found : detail::find_driver();
}

// For hooks on the runtime: true once a call has reached the driver.
inline bool has_driver() { return detail::found_driver.load(std::memory_order_acquire) != nullptr; }

// Null if there is none.
inline CUcontext current_context() {
  CUcontext context = nullptr;
  driver().current_context(&context);
  return context;
}

void forget_unloaded_driver();

// 90 for sm_90, or 0 if no device is current.
std::uint16_t query_architecture();

// Whether the current context's GPU may read there. A kernel that touched anything else, such as another
// GPU's memory, would end the program's context.
bool is_readable(std::uint64_t address);
bool is_managed(std::uint64_t address);

// Otherwise a wait, a copy or an allocation of kspy's would break a graph capture that another thread has
// under way.
class RelaxedCaptureMode : Scoped {
 public:
  RelaxedCaptureMode() { driver().exchange_capture_mode(&other_); }
  ~RelaxedCaptureMode() { driver().exchange_capture_mode(&other_); }

 private:
  CUstreamCaptureMode other_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

struct KnownStream {
  CUstream handle;
  CUcontext context;
  std::uint64_t id;
  std::uint32_t epoch;
  std::int16_t device;
  wire::StreamKind kind;
};

struct ThreadState {
  std::uint32_t id;
  bool in_driver;  // Another tool's hook may call ours again on its way to the driver.
  bool in_gemm;
  bool in_own_launch;      // Of one of kspy's kernels, marks or scans.
  std::uint8_t callbacks;  // Changes when the launch callback is due.
  struct RuntimeCall* runtime_call;
  std::array<KnownStream, 4> streams;
  const void* loader;  // The return address of the latest call that loads an image.
};

inline constinit thread_local ThreadState this_thread{};

inline std::uint32_t thread_id() {
  if (this_thread.id == 0) this_thread.id = static_cast<std::uint32_t>(syscall(SYS_gettid));
  return this_thread.id;
}

// Who is calling, when, and on which stream.
[[gnu::hot]] wire::Call describe_call(const wire::RingWriter& ring, wire::Api api, CUstream stream);

// Called before anything that lets the driver reuse a stream's handle.
void forget_streams();

}  // namespace kspy::shim
