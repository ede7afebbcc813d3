// The device, its context, streams, events and modules.
#include <stdio.h>

#include "state.h"

// The whole of a call that gives one value, and of one that only needs a live handle.
#define WRITES(out, value) \
  ENTER;                   \
  *out = value;            \
  return CUDA_SUCCESS
#define TAKES(handle, kind)  \
  USE(object, handle, kind); \
  return fails(__func__) ? FAULT : CUDA_SUCCESS

CUresult cuInit(unsigned flags) {
  REQUIRE(flags == 0);
  return fails(__func__) ? FAULT : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) { WRITES(version, RELEASE); }
CUresult cuDeviceGetCount(int *count) { WRITES(count, 2); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { WRITES(device, ordinal); }
CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) { WRITES(bytes, TOTAL_MEMORY); }

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  ENTER;
  snprintf(name, length, "Test driver");
  return CUDA_SUCCESS;
}

// An sm_90, with enough of everything else.
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  bool is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  bool is_minor = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
  WRITES(value, is_major ? 9 : is_minor ? 0 : 1 << 16);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) {
  ENTER;
  Object *context = create(CONTEXT, NULL);
  context->excused = true;
  *out = (CUcontext)context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { TAKES(context, CONTEXT); }

// A context's size is how often it is pushed.
CUresult cuCtxPushCurrent_v2(CUcontext handle) {
  USE(context, handle, CONTEXT);
  ENTER;
  context->size++;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *out) {
  EACH (context)
    if (context->kind == CONTEXT && context->size) {
      context->size--;
      WRITES(out, (CUcontext)context);
    }
  return complain("%s: no context is pushed", __func__);
}

CUresult cuCtxSynchronize(void) {
  EACH (stream) REQUIRE(!(stream->kind == STREAM && stream->capture));
  return fails(__func__) ? FAULT : CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext handle, unsigned flags) {
  USE(peer, handle, CONTEXT);
  REQUIRE(flags == 0);
  ENTER;
  note("peer access to %s\n", peer->name);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *out, CUdevice device) {
  ENTER;
  Object *pool = create(POOL, NULL);
  pool->excused = true;
  pool->size = device;
  *out = (CUmemoryPool)pool;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAccess(CUmemoryPool handle, const CUmemAccessDesc *access, size_t count) {
  USE(pool, handle, POOL);
  REQUIRE(count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  REQUIRE(access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  ENTER;
  note("device %d may use the pool of device %zu\n", access->location.id, pool->size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_handle, CUdeviceptr from,
                           CUcontext from_handle, size_t bytes, CUstream stream) {
  USE(target, to_handle, CONTEXT);
  USE(source, from_handle, CONTEXT);
  note("copy from %s to %s\n", source->name, target->name);
  return cuMemcpyAsync(to, from, bytes, stream);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  WRITES(stream, (CUstream)create(STREAM, NULL));
}
CUresult cuStreamQuery(CUstream stream) { TAKES(stream, STREAM); }
CUresult cuStreamSynchronize(CUstream stream) { TAKES(stream, STREAM); }

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
  USE(stream, handle, STREAM);
  TAKES(event, EVENT);
}

CUresult cuStreamDestroy_v2(CUstream handle) {
  USE(stream, handle, STREAM);
  REQUIRE(!stream->capture);
  return release(__func__, stream, STREAM);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  WRITES(event, (CUevent)create(EVENT, NULL));
}
CUresult cuEventQuery(CUevent event) { TAKES(event, EVENT); }
CUresult cuEventSynchronize(CUevent event) { TAKES(event, EVENT); }
CUresult cuEventDestroy_v2(CUevent event) { return release(__func__, event, EVENT); }

CUresult cuEventRecord(CUevent handle, CUstream stream) {
  USE(event, handle, EVENT);
  TAKES(stream, STREAM);
}

CUresult cuModuleLoadDataEx(CUmodule *out, const void *ptx, unsigned count, CUjit_option *options,
                            void **values) {
  ENTER;
  Object *module = create(MODULE, NULL);
  module->start = strdup(ptx);
  // The library keeps the kernel that decides conditions for as long as the context.
  module->excused = strstr(ptx, ".entry decide(") != NULL;
  *out = (CUmodule)module;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { return release(__func__, module, MODULE); }

// Reads the parameters from `.entry name(.param .u64 a, .param .u32 b)`.
CUresult cuModuleGetFunction(CUfunction *out, CUmodule handle, const char *name) {
  USE(module, handle, MODULE);
  ENTER;
  char entry[64];
  snprintf(entry, sizeof entry, ".entry %s(", name);
  const char *at = strstr(module->start, entry);
  if (!at) return CUDA_ERROR_NOT_FOUND;
  Object *kernel = create(KERNEL, module);
  snprintf(kernel->name, sizeof kernel->name, "%s", name);
  for (const char *end = strchr(at, ')'); (at = strstr(at + 1, ".param .")) && at < end;) {
    REQUIRE(kernel->size < MAX_PARAMETERS);
    kernel->parameter_sizes[kernel->size++] = atoi(at + strlen(".param .u")) / 8;
  }
  *out = (CUfunction)kernel;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  USE(kernel, function, KERNEL);
  WRITES(value, 90);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
  USE(kernel, function, KERNEL);
  WRITES(blocks, 2048 / threads);
}

#if RELEASE >= 12030
CUresult cuFuncGetName(const char **name, CUfunction function) {
  USE(kernel, function, KERNEL);
  WRITES(name, kernel->name);
}
#endif

#if RELEASE >= 12040
CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
  USE(kernel, function, KERNEL);
  ENTER;
  if (index >= kernel->size) return CUDA_ERROR_INVALID_VALUE;
  *offset = 0;
  for (size_t before = 0; before < index; before++) *offset += kernel->parameter_sizes[before];
  *size = kernel->parameter_sizes[index];
  return CUDA_SUCCESS;
}
#endif

// A code that no header has, and one of several versions of a name.
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return (CUresult)31337; }

#undef cuDeviceTotalMem
CUresult cuDeviceTotalMem(unsigned *bytes, CUdevice device) {
  return complain("%s is retired", __func__);
}
