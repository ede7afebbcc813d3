// Launches, copies and fills: run on a stream, captured from one, or held by a node.
#include "state.h"

// Whether the bytes may be touched. Addresses that the driver never gave are the caller's own.
static bool is_accessible(uint64_t address, size_t bytes) {
  for (Kind kind = MEMORY; kind <= RESERVATION; kind++) {
    Object *first = memory_at(kind, address), *last = memory_at(kind, address + bytes - 1);
    if (!first) continue;
    Object *mapping = kind == RESERVATION ? memory_at(MAPPING, address + bytes - 1) : last;
    if (first == last && first->live && mapping && mapping->live) return true;
    complain("%zu bytes at %s are freed or out of bounds", bytes, address_name(address));
    return false;
  }
  return true;
}

// Copies what the parameters point to, as the driver does.
CUresult read_work(const char *call, const CUgraphNodeParams *params, Work *work) {
  static const int zeros[3];
  REQUIRE(!memcmp(params->reserved0, zeros, sizeof zeros) && !params->reserved2);
  *work = (Work){.params = *params};
  if (params->type != CU_GRAPH_NODE_TYPE_KERNEL) return CUDA_SUCCESS;
  Object *kernel = use(call, params->kernel.func, KERNEL);
  REQUIRE(kernel && params->kernel.kernelParams && !params->kernel.extra && !params->kernel.kern);
  for (size_t i = 0; i < kernel->size; i++) {
    memcpy(&work->arguments[i], params->kernel.kernelParams[i], kernel->parameter_sizes[i]);
  }
  return CUDA_SUCCESS;
}

static const char *context_name(CUcontext handle) {
  Object *context = use("a node", handle, CONTEXT);
  return context ? context->name : "no context";
}

void note_work(const Work *work) {
  const CUDA_KERNEL_NODE_PARAMS_v3 *launch = &work->params.kernel;
  const CUDA_MEMCPY3D *copy = &work->params.memcpy.copyParams;
  const CUDA_MEMSET_NODE_PARAMS_v2 *fill = &work->params.memset;
  const CUDA_CONDITIONAL_NODE_PARAMS *conditional = &work->params.conditional;
  const Object *kernel = (Object *)launch->func;
  switch (work->params.type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
      note("%s<<<%ux%ux%u, %ux%ux%u, %u>>>(", kernel->name, launch->gridDimX, launch->gridDimY,
           launch->gridDimZ, launch->blockDimX, launch->blockDimY, launch->blockDimZ,
           launch->sharedMemBytes);
      for (size_t i = 0; i < kernel->size; i++) {
        const char *name = address_name(work->arguments[i]);
        EACH (condition)
          if ((uint64_t)condition == work->arguments[i]) name = condition->name;
        note("%s%s", i ? ", " : "", name);
      }
      return note(")");
    case CU_GRAPH_NODE_TYPE_MEMCPY:
      note("copy %zux%zux%zu bytes from %s", copy->WidthInBytes, copy->Height, copy->Depth,
           address_name(copy->srcDevice));
      if (copy->srcMemoryType != CU_MEMORYTYPE_UNIFIED ||
          copy->dstMemoryType != CU_MEMORYTYPE_UNIFIED)
        note(" (not unified)");
      return note(" to %s in %s", address_name(copy->dstDevice),
                  context_name(work->params.memcpy.copyCtx));
    case CU_GRAPH_NODE_TYPE_MEMSET:
      return note("fill %zux%zu of %u bytes at %s with %u in %s", fill->width, fill->height,
                  fill->elementSize, address_name(fill->dst), fill->value, context_name(fill->ctx));
    case CU_GRAPH_NODE_TYPE_CONDITIONAL:
      return note("%s %s, size %u, in %s",
                  conditional->type == CU_GRAPH_COND_TYPE_IF      ? "if"
                  : conditional->type == CU_GRAPH_COND_TYPE_WHILE ? "while"
                                                                  : "switch",
                  ((Object *)conditional->handle)->name, conditional->size,
                  context_name(conditional->ctx));
    case CU_GRAPH_NODE_TYPE_GRAPH:
      return note("child %s", ((Object *)work->params.graph.graph)->name);
    default:
      return note("type %d", work->params.type);
  }
}

// The one kernel that does anything is `add(from, to, n)`: a thread to a word, to[i] = from[i] + n.
void run(const Work *work) {
  const CUgraphNodeParams *params = &work->params;
  if (params->type == CU_GRAPH_NODE_TYPE_KERNEL) {
    Object *kernel = use("a launch", params->kernel.func, KERNEL);
    if (!kernel || strcmp(kernel->name, "add")) return;
    size_t count = params->kernel.gridDimX * params->kernel.blockDimX;
    if (!is_accessible(work->arguments[0], 4 * count) ||
        !is_accessible(work->arguments[1], 4 * count))
      return;
    uint32_t *from = (uint32_t *)work->arguments[0], *to = (uint32_t *)work->arguments[1];
    for (size_t i = 0; i < count; i++) to[i] = from[i] + work->arguments[2];
  } else if (params->type == CU_GRAPH_NODE_TYPE_MEMCPY) {
    const CUDA_MEMCPY3D *copy = &params->memcpy.copyParams;
    if (!is_accessible(copy->srcDevice, copy->WidthInBytes) ||
        !is_accessible(copy->dstDevice, copy->WidthInBytes))
      return;
    memmove((void *)copy->dstDevice, (void *)copy->srcDevice, copy->WidthInBytes);
  } else if (params->type == CU_GRAPH_NODE_TYPE_MEMSET) {
    const CUDA_MEMSET_NODE_PARAMS_v2 *fill = &params->memset;
    if (!is_accessible(fill->dst, fill->width * fill->elementSize)) return;
    for (size_t i = 0; i < fill->width; i++)
      memcpy((char *)fill->dst + i * fill->elementSize, &fill->value, fill->elementSize);
  }
}

static CUresult submit(const char *call, CUstream handle, CUgraphNodeParams params) {
  USE(stream, handle, STREAM);
  if (fails(call)) return FAULT;
  Work work;
  CUresult result = read_work(call, &params, &work);
  if (result) return result;
  if (!stream->capture) return run(&work), CUDA_SUCCESS;
  Object *previous = NULL;
  EACH (node)
    if (node->kind == NODE && node->owner == stream->capture) previous = node;
  Object *node = add_node(stream->capture, &work);
  if (previous) node->after[node->size++] = previous;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra) {
  CUDA_KERNEL_NODE_PARAMS_v3 kernel = {
      .func = function,
      .sharedMemBytes = config->sharedMemBytes,
      .kernelParams = arguments,
      .extra = extra,
      .gridDimX = config->gridDimX,
      .gridDimY = config->gridDimY,
      .gridDimZ = config->gridDimZ,
      .blockDimX = config->blockDimX,
      .blockDimY = config->blockDimY,
      .blockDimZ = config->blockDimZ,
  };
  return submit(__func__, config->hStream,
                (CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_KERNEL, .kernel = kernel});
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  CUDA_MEMCPY3D copy = {.srcDevice = from, .dstDevice = to, .WidthInBytes = bytes};
  return submit(__func__, stream,
                (CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_MEMCPY, .memcpy.copyParams = copy});
}

#define FILL(name, Unit)                                                                   \
  CUresult name(CUdeviceptr to, Unit value, size_t count, CUstream stream) {               \
    CUDA_MEMSET_NODE_PARAMS_v2 fill = {                                                    \
        .dst = to, .value = value, .elementSize = sizeof value, .width = count};           \
    return submit(__func__, stream,                                                        \
                  (CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_MEMSET, .memset = fill}); \
  }
FILL(cuMemsetD8Async, unsigned char)
FILL(cuMemsetD16Async, unsigned short)
FILL(cuMemsetD32Async, unsigned)
