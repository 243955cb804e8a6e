// Every function that libkspy.so stands in for. Start here.
//
// A program reaches a hook in one of two ways. If it is linked to the function, the loader binds it
// to our export of that name, which finds the definition that the caller would otherwise have got.
// If it asks dlsym or cuGetProcAddress, it gets a wrapper bound to the real answer, and so does a
// library that is opened with RTLD_DEEPBIND (loader/loader_hooks.cpp).
//
// Either way the row's handler is called. It names as many of the program's arguments as it looks at, after a
// first parameter whose type says when it runs:
//
//   Before        before the real call
//   CUresult      after the real call, with its result
//   Succeeded     after the real call, if that has succeeded and the process is being traced
//   Real          around the real call, which it makes itself with the arguments already bound
//   the function  the same, but it passes the arguments on itself, as a launch does for speed
//
// Whatever the handler, a call that returns a kernel's error is reported (probes/faults.h).
//
// To follow one more call, add a KSPY_CALL row here and a decoder in src/collect/calls.cpp, as for cuMemMap.
//
// Rules for all code in this folder, which runs inside other people's jobs:
//   - Call the real function exactly once, with the same arguments, and return its result. Only an
//     instantiation that fails with kspy's probes in its graph is made again.
//   - Leave errno and dlerror as they were. Keep no descriptor open. Only --time and --locate start a thread.
//   - A warm launch takes no lock, allocates nothing and makes no system call.
//   - Never call CUDA or the loader while holding the ColdSection lock.
//   - Never destroy global state: programs launch from destructors and from threads that outlive main.
//   - Copy raw facts. Whatever can wait belongs in the collector.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

// clang-format off

// The macros take a symbol as a name and a suffix such as _v2. Pasting the two keeps cuda.h from renaming it.

// A driver call for the generic hook: its version, when to report it (see hooks/calls.h), and the types of its
// arguments.
#define KSPY_CALL(X, name, suffix, since, when, ...) \
  X(name##suffix, since, report_call<wire::call_id(#name), when, __VA_ARGS__>)

// A call and its twin for the per-thread default stream, which came with CUDA 7.
#define KSPY_TWINS(X, name, suffix, since, ...) \
  X(name##suffix,        since,                 __VA_ARGS__) \
  X(name##suffix##_ptsz, std::max(since, 7000), __VA_ARGS__)

// A copy or a memset. The last argument is the function that describes it.
#define KSPY_SYNC_TRANSFER(X, name, suffix, since, ...) \
  X(name##suffix,        since, TransferHook<&__VA_ARGS__>::call) \
  X(name##suffix##_ptds, 7000,  TransferHook<&__VA_ARGS__>::call)

// Most have an asynchronous form too.
#define KSPY_TRANSFER(X, name, suffix, async_suffix, since, ...) \
  KSPY_SYNC_TRANSFER(X, name##suffix, , since, __VA_ARGS__) \
  KSPY_TWINS(X, name##Async, async_suffix, since, TransferHook<&__VA_ARGS__, CUstream>::call)

// cuBLAS has each GEMM once with int sizes and once with 64-bit ones. The arguments are those of blas::Form.
#define KSPY_GEMM(X, symbol, batching, ...) \
  X(symbol,      0, blas::gemm_hook<blas::Form{false, wire::Batching::batching, blas::__VA_ARGS__}>) \
  X(symbol##_64, 0, blas::gemm_hook<blas::Form{true,  wire::Batching::batching, blas::__VA_ARGS__}>)

// X(exported symbol, the CUDA version that gave it this form or 0 if it is not the driver's, handler,
//   the types of the arguments that follow those which the handler names)
#define KSPY_HOOKS(X) \
  X(cudaLaunchKernel,                                  0, runtime_launch<Api::kCudaLaunchKernel, kLegacy>) \
  X(cudaLaunchKernel_ptsz,                             0, runtime_launch<Api::kCudaLaunchKernel, kPerThread>) \
  X(__cudaLaunchKernel,                                0, runtime_launch<Api::kCudaLaunchKernel, kLegacy>) \
  X(__cudaLaunchKernel_ptsz,                           0, runtime_launch<Api::kCudaLaunchKernel, kPerThread>) \
  X(cudaLaunchCooperativeKernel,                       0, runtime_launch<Api::kCudaLaunchCooperativeKernel, kLegacy>) \
  X(cudaLaunchCooperativeKernel_ptsz,                  0, runtime_launch<Api::kCudaLaunchCooperativeKernel, kPerThread>) \
  X(cudaLaunchKernelExC,                               0, runtime_launch_ex<kLegacy>) \
  X(cudaLaunchKernelExC_ptsz,                          0, runtime_launch_ex<kPerThread>) \
  X(__cudaRegisterFatBinary,                           0, register_fatbin) \
  X(__cudaUnregisterFatBinary,                         0, unregister_fatbin) \
  X(__cudaRegisterFunction,                            0, register_function, int, void*, void*, void*, void*, int*) \
  X(__cudaGetKernel,                                   0, get_runtime_kernel) \
  X(cudaGetKernel,                                     0, get_runtime_kernel) \
  \
  X(cuInit,                                         2000, init_driver, unsigned) \
  X(cuGetProcAddress,                              11030, get_proc_address<>) \
  X(cuGetProcAddress_v2,                           12000, get_proc_address<void*>) \
  \
  X(cuLaunchKernel,                                 4000, driver_launch<kLegacy, void**>) \
  X(cuLaunchKernel_ptsz,                            7000, driver_launch<kPerThread, void**>) \
  X(cuLaunchKernelEx,                              11060, driver_launch_ex<kLegacy>) \
  X(cuLaunchKernelEx_ptsz,                         11060, driver_launch_ex<kPerThread>) \
  X(cuLaunchCooperativeKernel,                      9000, driver_launch<kLegacy>) \
  X(cuLaunchCooperativeKernel_ptsz,                 9000, driver_launch<kPerThread>) \
  X(cuLaunch,                                       2000, obsolete_launch, void*) \
  X(cuLaunchGrid,                                   2000, obsolete_launch, void*, int, int) \
  X(cuLaunchGridAsync,                              2000, obsolete_launch, void*, int, int, void*) \
  X(cuLaunchCooperativeKernelMultiDevice,           9000, obsolete_launch, void*, unsigned, unsigned) \
  X(cuSubgridCreate,                               13030, create_subgrid) \
  X(cuSubgridWorkerGridCreate,                     13030, create_subgrid) \
  X(cuSubgridWorksetCreate,                        13030, create_subgrid) \
  \
  X(cuModuleLoad,                                   2000, load_file<kModule>) \
  X(cuModuleLoadData,                               2000, load_data<kModule>) \
  X(cuModuleLoadDataEx,                             2010, load_data<kModule>, unsigned, void*, void*) \
  X(cuModuleLoadFatBinary,                          2000, load_data<kModule>) \
  X(cuLibraryLoadData,                             12000, load_data<kLibrary>, void*, void*, unsigned, void*, void*, unsigned) \
  X(cuLibraryLoadFromFile,                         12000, load_file<kLibrary>, void*, void*, unsigned, void*, void*, unsigned) \
  X(cuModuleGetFunction,                            2000, get_named_member) \
  X(cuLibraryGetKernel,                            12000, get_named_member) \
  X(cuLibraryGetModule,                            12000, get_library_module) \
  X(cuKernelGetFunction,                           12000, get_kernel_function) \
  X(cuKernelGetAttribute,                          12000, use_kernel_attribute, CUdevice) \
  X(cuKernelSetAttribute,                          12000, use_kernel_attribute, CUdevice) \
  X(cuLibraryGetGlobal,                            12000, get_library_variable, const char*) \
  X(cuModuleUnload,                                 2000, unload) \
  X(cuLibraryUnload,                               12000, unload) \
  \
  X(cuStreamDestroy,                                2000, destroy_stream, CUstream) \
  X(cuStreamDestroy_v2,                             4000, destroy_stream, CUstream) \
  X(cuCtxDestroy,                                   2000, destroy_context) \
  X(cuCtxDestroy_v2,                                4000, destroy_context) \
  X(cuCtxDetach,                                    2000, end_unknown_context, void*) \
  X(cuGreenCtxDestroy,                             12040, end_unknown_context, void*) \
  X(cuDevicePrimaryCtxRetain,                       7000, retain_primary_context) \
  X(cuDevicePrimaryCtxRelease,                      7000, release_primary_context) \
  X(cuDevicePrimaryCtxRelease_v2,                  11000, release_primary_context) \
  X(cuDevicePrimaryCtxReset,                        7000, reset_primary_context) \
  X(cuDevicePrimaryCtxReset_v2,                    11000, reset_primary_context) \
  \
  X(cuCtxSynchronize,                               2000, synchronize_current_context) \
  X(cuCtxSynchronize_v2,                           13000, synchronize<Awaited::kContext>) \
  KSPY_TWINS(X, cuStreamSynchronize, ,              2000, synchronize<Awaited::kStream>) \
  X(cuEventSynchronize,                             2000, synchronize<Awaited::kEvent>) \
  KSPY_TWINS(X, cuStreamQuery, ,                    2000, query_stream) \
  X(cuEventQuery,                                   2000, query_event) \
  X(cuEventElapsedTime,                             2000, time_events) \
  X(cuEventElapsedTime_v2,                         12080, time_events) \
  \
  KSPY_TWINS(X, cuEventRecord, ,                    2000, record_event) \
  KSPY_TWINS(X, cuEventRecordWithFlags, ,          11010, record_event, unsigned) \
  X(cuCtxRecordEvent,                              12050, order_context<OrderCall::kRecordEvent>) \
  X(cuGreenCtxRecordEvent,                         12040, order_context<OrderCall::kRecordEvent>) \
  KSPY_TWINS(X, cuStreamWaitEvent, ,                3020, wait_event, unsigned) \
  X(cuCtxWaitEvent,                                12050, order_context<OrderCall::kWaitEvent>) \
  X(cuGreenCtxWaitEvent,                           12040, order_context<OrderCall::kWaitEvent>) \
  KSPY_TWINS(X, cuStreamWaitValue32, ,              8000, wait_value, Word, Word, unsigned) \
  KSPY_TWINS(X, cuStreamWaitValue32, _v2,          11070, wait_value, Word, Word, unsigned) \
  KSPY_TWINS(X, cuStreamWaitValue64, ,              9000, wait_value, Word, Word, unsigned) \
  KSPY_TWINS(X, cuStreamWaitValue64, _v2,          11070, wait_value, Word, Word, unsigned) \
  KSPY_TWINS(X, cuStreamWriteValue32, ,             8000, send_signal, Word, Word, unsigned) \
  KSPY_TWINS(X, cuStreamWriteValue32, _v2,         11070, send_signal, Word, Word, unsigned) \
  KSPY_TWINS(X, cuStreamWriteValue64, ,             9000, send_signal, Word, Word, unsigned) \
  KSPY_TWINS(X, cuStreamWriteValue64, _v2,         11070, send_signal, Word, Word, unsigned) \
  KSPY_TWINS(X, cuStreamBatchMemOp, ,               8000, batch_values, unsigned, void*, unsigned) \
  KSPY_TWINS(X, cuStreamBatchMemOp, _v2,           11070, batch_values, unsigned, void*, unsigned) \
  KSPY_TWINS(X, cuLaunchHostFunc, ,                10000, send_signal, void*, void*) \
  KSPY_TWINS(X, cuLaunchHostFunc, _v2,             13010, send_signal, void*, void*, unsigned) \
  KSPY_TWINS(X, cuStreamAddCallback, ,              5000, send_signal, void*, void*, unsigned) \
  KSPY_TWINS(X, cuWaitExternalSemaphoresAsync, ,   10000, wait_semaphores) \
  KSPY_TWINS(X, cuSignalExternalSemaphoresAsync, , 10000, signal_semaphores) \
  KSPY_TWINS(X, cuMemPrefetchAsync, ,               8000, hold_up_stream, Word, Word, int, void*) \
  KSPY_TWINS(X, cuMemPrefetchAsync, _v2,           12020, hold_up_stream, Word, Word, Word, unsigned, void*) \
  \
  KSPY_TWINS(X, cuStreamBeginCapture, ,            10000, begin_capture) \
  KSPY_TWINS(X, cuStreamBeginCapture, _v2,         10010, begin_capture, int) \
  KSPY_TWINS(X, cuStreamBeginCaptureToGraph, ,     12030, begin_capture, void*, void*, void*, std::size_t, int) \
  KSPY_TWINS(X, cuStreamBeginRecaptureToGraph, ,   13030, begin_capture, int, void*, void*, void*) \
  KSPY_TWINS(X, cuStreamBeginCaptureToCig, ,       13010, begin_cig_capture, CUstream, void*) \
  KSPY_TWINS(X, cuStreamEndCapture, ,              10000, end_capture) \
  X(cuGraphAddKernelNode,                          10000, note_new_node, void*, void*, std::size_t, void*) \
  X(cuGraphAddKernelNode_v2,                       12000, note_new_node, void*, void*, std::size_t, void*) \
  X(cuGraphAddChildGraphNode,                      10000, note_new_node, void*, void*, std::size_t, void*) \
  X(cuGraphAddNode,                                12020, note_new_node, void*, void*, std::size_t, void*) \
  X(cuGraphAddNode_v2,                             12030, note_new_node, void*, void*, void*, std::size_t, void*) \
  X(cuGraphAddNode_v3,                             13040, note_new_node, void*, void*, void*, std::size_t, void*) \
  X(cuGraphInstantiate,                            10000, instantiate_graph, void*, char*, std::size_t) \
  X(cuGraphInstantiate_v2,                         11000, instantiate_graph, void*, char*, std::size_t) \
  X(cuGraphInstantiateWithFlags,                   11040, instantiate_with_flags) \
  KSPY_TWINS(X, cuGraphInstantiateWithParams, ,    12000, instantiate_with_params) \
  X(cuGraphExecUpdate,                             10020, update_graph_v1, void*) \
  X(cuGraphExecUpdate_v2,                          12000, update_graph) \
  X(cuGraphExecKernelNodeSetParams,                10010, update_node<CUDA_KERNEL_NODE_PARAMS_v1*>) \
  X(cuGraphExecKernelNodeSetParams_v2,             12000, update_node<CUDA_KERNEL_NODE_PARAMS_v2*>) \
  X(cuGraphExecChildGraphNodeSetParams,            11010, update_child) \
  X(cuGraphExecMemcpyNodeSetParams,                10020, update_node<CUDA_MEMCPY3D*>, CUcontext) \
  X(cuGraphExecMemsetNodeSetParams,                10020, update_node<CUDA_MEMSET_NODE_PARAMS*>, CUcontext) \
  X(cuGraphExecNodeSetParams,                      12020, update_any_node) \
  X(cuGraphNodeSetEnabled,                         11060, enable_node) \
  X(cuGraphExecDestroy,                            10000, destroy_graph) \
  X(cuGraphLaunch,                                 10000, launch_graph<kLegacy>) \
  X(cuGraphLaunch_ptsz,                            10000, launch_graph<kPerThread>) \
  \
  X(cuMemAlloc_v2,                                  3020, allocate<kOnDevice>) \
  X(cuMemAllocPitch_v2,                             3020, allocate_pitched, unsigned) \
  X(cuMemAllocManaged,                              6000, allocate<kOnDevice>, unsigned) \
  KSPY_TWINS(X, cuMemAllocAsync, ,                 11020, allocate_async) \
  KSPY_TWINS(X, cuMemAllocFromPoolAsync, ,         11020, allocate_from_pool) \
  X(cuMemAllocHost_v2,                              3020, allocate<kOnHost>) \
  X(cuMemHostAlloc,                                 2020, allocate<kOnHost>, unsigned) \
  X(cuMemHostRegister,                              4000, add_memory<kOnHost>, unsigned) \
  X(cuMemHostRegister_v2,                           6050, add_memory<kOnHost>, unsigned) \
  X(cuMemFree_v2,                                   3020, release) \
  KSPY_TWINS(X, cuMemFreeAsync, ,                  11020, release_async) \
  X(cuMemFreeHost,                                  2000, release) \
  X(cuMemHostUnregister,                            4000, release) \
  X(cuIpcOpenMemHandle,                             4010, note_foreign_memory, StackWords<8>, unsigned) \
  X(cuIpcOpenMemHandle_v2,                         11000, note_foreign_memory, StackWords<8>, unsigned) \
  X(cuMemPoolImportPointer,                        11020, note_foreign_memory, void*, void*) \
  X(cuExternalMemoryGetMappedBuffer,               10000, note_foreign_memory, void*, void*) \
  X(cuGraphicsResourceGetMappedPointer_v2,          3020, note_foreign_memory, void*, void*) \
  X(cuModuleGetGlobal_v2,                           3020, note_foreign_memory, void*, void*, const char*) \
  X(cuMemUnmap,                                    10020, unmap) \
  X(cuMemAddressFree,                              10020, free_reservation) \
  X(_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE, 0, report_tensor) \
  \
  X(_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_, 0, await_backward, void*, void*, void*, void*, bool, bool, bool, void*) \
  X(_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_b, 0, await_backward, void*, void*, void*, void*, bool, bool, bool, void*, bool) \
  X(_ZN5torch8autograd6Engine11thread_initEiRKSt10shared_ptrINS0_10ReadyQueueEEb, 0, run_backward, void*, int, void*, bool) \
  \
  X(cuptiSubscribe,                                    0, claim_cupti, void*, void*, void*) \
  X(cuptiSubscribe_v2,                                 0, claim_cupti, void*, void*, void*, void*) \
  X(cuptiActivityRegisterCallbacks,                    0, claim_cupti, void*, void*) \
  X(cuptiActivityRegisterTimestampCallback,            0, claim_cupti, void*) \
  X(cuptiActivitySetAttribute,                         0, claim_cupti, int, void*, void*) \
  X(cuptiActivityEnable,                               0, claim_cupti, int) \
  X(cuptiProfilerInitialize,                           0, claim_cupti, void*) \
  X(cuptiFinalize,                                     0, claim_cupti) \
  \
  KSPY_CALL(X, cuMemMap,           , 10020, kAlways,    CUdeviceptr, std::size_t, std::size_t, Word, Word) \
  KSPY_CALL(X, cuMulticastAddDevice, , 12010, kAlways,  Word, CUdevice) \
  KSPY_CALL(X, cuIpcGetMemHandle,  ,  4010, kAlways,    void*, CUdeviceptr) \
  KSPY_CALL(X, cuTexObjectCreate,  ,  5000, kUnderHash, CUtexObject*, void*, void*, void*) \
  KSPY_CALL(X, cuSurfObjectCreate, ,  5000, kUnderHash, CUsurfObject*, void*) \
  \
  KSPY_TRANSFER(X, cuMemcpy,      ,    ,    4000, copy_linear<kAnywhere, kAnywhere>) \
  KSPY_TRANSFER(X, cuMemcpyHtoD,  _v2, _v2, 3020, copy_linear<kDevice, kHost>) \
  KSPY_TRANSFER(X, cuMemcpyDtoH,  _v2, _v2, 3020, copy_linear<kHost, kDevice>) \
  KSPY_TRANSFER(X, cuMemcpyDtoD,  _v2, _v2, 3020, copy_linear<kDevice, kDevice>) \
  KSPY_TRANSFER(X, cuMemcpyPeer,  ,    ,    4000, copy_peer) \
  KSPY_TRANSFER(X, cuMemcpy2D,    _v2, _v2, 3020, copy_2d) \
  KSPY_TRANSFER(X, cuMemcpy3D,    _v2, _v2, 3020, copy_3d<CUDA_MEMCPY3D>) \
  KSPY_TRANSFER(X, cuMemsetD8,    _v2, ,    3020, fill<std::uint8_t>) \
  KSPY_TRANSFER(X, cuMemsetD16,   _v2, ,    3020, fill<std::uint16_t>) \
  KSPY_TRANSFER(X, cuMemsetD32,   _v2, ,    3020, fill<std::uint32_t>) \
  KSPY_TRANSFER(X, cuMemsetD2D8,  _v2, ,    3020, fill_2d<std::uint8_t>) \
  KSPY_TRANSFER(X, cuMemsetD2D16, _v2, ,    3020, fill_2d<std::uint16_t>) \
  KSPY_TRANSFER(X, cuMemsetD2D32, _v2, ,    3020, fill_2d<std::uint32_t>) \
  KSPY_TRANSFER(X, cuMemcpy3DPeer, ,   ,    4000, copy_3d<CUDA_MEMCPY3D_PEER>) \
  KSPY_TRANSFER(X, cuMemcpyHtoA,  _v2, _v2, 3020, copy_to_array<kHost>) \
  KSPY_TRANSFER(X, cuMemcpyAtoH,  _v2, _v2, 3020, copy_from_array<kHost>) \
  KSPY_SYNC_TRANSFER(X, cuMemcpyDtoA,        _v2, 3020, copy_to_array<kDevice>) \
  KSPY_SYNC_TRANSFER(X, cuMemcpyAtoD,        _v2, 3020, copy_from_array<kDevice>) \
  KSPY_SYNC_TRANSFER(X, cuMemcpyAtoA,        _v2, 3020, copy_arrays) \
  KSPY_SYNC_TRANSFER(X, cuMemcpy2DUnaligned, _v2, 3020, copy_2d) \
  KSPY_TWINS(X, cuMemcpyBatchAsync,            ,    12080, copy_batch<std::size_t*, CUstream>) \
  KSPY_TWINS(X, cuMemcpyBatchAsync,            _v2, 13000, copy_batch<CUstream>) \
  KSPY_TWINS(X, cuMemcpy3DBatchAsync,          ,    12080, copy_3d_batch<std::size_t*, std::uint64_t, CUstream>) \
  KSPY_TWINS(X, cuMemcpy3DBatchAsync,          _v2, 13000, copy_3d_batch<std::uint64_t, CUstream>) \
  KSPY_TWINS(X, cuMemcpyWithAttributesAsync,   ,    13020, TransferHook<&copy_linear<kAnywhere, kAnywhere, void*>, CUstream>::call) \
  KSPY_TWINS(X, cuMemcpy3DWithAttributesAsync, ,    13020, TransferHook<&copy_operands, CUstream>::call) \
  KSPY_TWINS(X, cuMemBatchDecompressAsync, ,       12060, decompress_batch, void*, std::size_t, unsigned, void*, CUstream) \
  KSPY_TWINS(X, cuFabricCpyBatchAsync, ,           13050, copy_over_fabric, std::size_t, void*, std::uint64_t, CUstream) \
  \
  X(nvrtcCreateProgram,                                0, nvrtc::create_program) \
  X(nvrtcCompileProgram,                               0, nvrtc::compile_program) \
  X(nvrtcDestroyProgram,                               0, nvrtc::destroy_program) \
  \
  X(cublasSetWorkspace_v2,                             0, blas::set_workspace) \
  X(cublasLtMatmul,                                    0, blas::lt_matmul) \
  KSPY_GEMM(X, cublasHgemm,                  kNone, kNoTypes, CUDA_R_16F) \
  KSPY_GEMM(X, cublasSgemm_v2,               kNone, kNoTypes, CUDA_R_32F) \
  KSPY_GEMM(X, cublasDgemm_v2,               kNone, kNoTypes, CUDA_R_64F) \
  KSPY_GEMM(X, cublasCgemm_v2,               kNone, kNoTypes, CUDA_C_32F) \
  KSPY_GEMM(X, cublasZgemm_v2,               kNone, kNoTypes, CUDA_C_64F) \
  KSPY_GEMM(X, cublasCgemm3m,                kNone, kNoTypes, CUDA_C_32F) \
  KSPY_GEMM(X, cublasZgemm3m,                kNone, kNoTypes, CUDA_C_64F) \
  KSPY_GEMM(X, cublasHgemmBatched,           kPointerArrays, kNoTypes, CUDA_R_16F) \
  KSPY_GEMM(X, cublasSgemmBatched,           kPointerArrays, kNoTypes, CUDA_R_32F) \
  KSPY_GEMM(X, cublasDgemmBatched,           kPointerArrays, kNoTypes, CUDA_R_64F) \
  KSPY_GEMM(X, cublasCgemmBatched,           kPointerArrays, kNoTypes, CUDA_C_32F) \
  KSPY_GEMM(X, cublasZgemmBatched,           kPointerArrays, kNoTypes, CUDA_C_64F) \
  KSPY_GEMM(X, cublasCgemm3mBatched,         kPointerArrays, kNoTypes, CUDA_C_32F) \
  KSPY_GEMM(X, cublasHgemmStridedBatched,    kStrided, kNoTypes, CUDA_R_16F) \
  KSPY_GEMM(X, cublasSgemmStridedBatched,    kStrided, kNoTypes, CUDA_R_32F) \
  KSPY_GEMM(X, cublasDgemmStridedBatched,    kStrided, kNoTypes, CUDA_R_64F) \
  KSPY_GEMM(X, cublasCgemmStridedBatched,    kStrided, kNoTypes, CUDA_C_32F) \
  KSPY_GEMM(X, cublasZgemmStridedBatched,    kStrided, kNoTypes, CUDA_C_64F) \
  KSPY_GEMM(X, cublasCgemm3mStridedBatched,  kStrided, kNoTypes, CUDA_C_32F) \
  KSPY_GEMM(X, cublasSgemmEx,                kNone, kMatrixTypes, CUDA_R_32F) \
  KSPY_GEMM(X, cublasCgemmEx,                kNone, kMatrixTypes, CUDA_C_32F) \
  KSPY_GEMM(X, cublasCgemm3mEx,              kNone, kMatrixTypes, CUDA_C_32F) \
  KSPY_GEMM(X, cublasSgemmGroupedBatched,    kGrouped, kNoTypes, CUDA_R_32F) \
  KSPY_GEMM(X, cublasDgemmGroupedBatched,    kGrouped, kNoTypes, CUDA_R_64F) \
  KSPY_GEMM(X, cublasGemmGroupedBatchedEx,   kGrouped, kAllTypes) \
  KSPY_GEMM(X, cublasGemmEx,                 kNone, kAllTypes) \
  KSPY_GEMM(X, cublasGemmBatchedEx,          kPointerArrays, kAllTypes) \
  KSPY_GEMM(X, cublasGemmStridedBatchedEx,   kStrided, kAllTypes)

// clang-format on

namespace kspy::shim {

// Distinct real functions that one hook can wrap: copies of a library, or versions of a function.
constexpr std::size_t kWrappersPerHook = 8;

struct Hook {
  std::string_view symbol;  // NUL-terminated.
  int since;

  constexpr bool is_in_driver() const { return since != 0; }
  constexpr bool is_per_thread() const { return symbol.ends_with("_ptsz") || symbol.ends_with("_ptds"); }
  // Its name for cuGetProcAddress, which knows only the driver's functions.
  constexpr std::string_view proc_name() const {
    return is_in_driver() ? symbol.substr(0, symbol.find('_')) : "";
  }
};

#define KSPY_ROW(symbol, since, ...) Hook{#symbol, since},
inline constexpr auto kHooks = std::to_array<Hook>({KSPY_HOOKS(KSPY_ROW)});
#undef KSPY_ROW

// Null if no row has that symbol.
const Hook* hook_named(std::string_view symbol);

// The row for the function that cuGetProcAddress gives for this request, or null.
const Hook* hook_for_request(std::string_view name, int version, std::uint64_t flags);

// A function with the hook's signature that traces a call and forwards it to `real`. If the hook
// has no wrapper left, the log says so and `real` comes back.
void* wrap(const Hook& hook, void* real);
bool is_wrapper(const Hook& hook, const void* function);

// Called after a library has been unloaded, so that its functions' wrappers can serve others.
void forget_unloaded_wrappers();

}  // namespace kspy::shim
