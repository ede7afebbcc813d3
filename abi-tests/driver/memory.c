// Pools, pinned memory and virtual memory, all of it on the host.
#include "state.h"

static char *allocate(Kind kind, size_t size) {
  Object *memory = create(kind, NULL);
  memory->size = size;
  return memory->start = calloc(1, size);
}

static CUresult release_at(const char *call, Kind kind, uint64_t address) {
  Object *memory = memory_at(kind, address);
  if (!memory || (uint64_t)memory->start != address)
    return complain("%s: nothing starts at %s", call, address_name(address));
  return release(call, memory, kind);
}

CUresult cuMemGetInfo_v2(size_t *available, size_t *total) {
  ENTER;
  *available = *total = TOTAL_MEMORY;
  return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream handle) {
  USE(stream, handle, STREAM);
  ENTER;
  *address = (CUdeviceptr)allocate(MEMORY, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  USE(stream, handle, STREAM);
  return release_at(__func__, MEMORY, address);
}

CUresult cuMemFree_v2(CUdeviceptr address) { return release_at(__func__, MEMORY, address); }

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
  REQUIRE(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
  REQUIRE(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE && properties->location.id == 0);
  ENTER;
  *pool = (CUmemoryPool)create(POOL, NULL);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void *value) {
  USE(pool, handle, POOL);
  return fails(__func__) ? FAULT : CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool handle,
                                 CUstream stream) {
  USE(pool, handle, POOL);
  return cuMemAllocAsync(address, bytes, stream);
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) { return release(__func__, pool, POOL); }

CUresult cuMemHostAlloc(void **pointer, size_t bytes, unsigned flags) {
  ENTER;
  *pointer = allocate(HOST, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *pointer) { return release_at(__func__, HOST, (uint64_t)pointer); }

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *kind,
                                       CUmemAllocationGranularity_flags option) {
  ENTER;
  *bytes = 1 << 12;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment,
                             CUdeviceptr wanted, unsigned long long flags) {
  ENTER;
  *address = (CUdeviceptr)allocate(RESERVATION, size);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  EACH (mapping)
    if (mapping->kind == MAPPING && (uint64_t)mapping->start - address < size) {
      REQUIRE(!mapping->live || mapping->excused);
    }
  return release_at(__func__, RESERVATION, address);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *kind, unsigned long long flags) {
  REQUIRE(kind->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
          kind->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  ENTER;
  *handle = (CUmemGenericAllocationHandle)create(PHYSICAL, NULL);
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return release(__func__, (void *)handle, PHYSICAL);
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  USE(physical, (void *)handle, PHYSICAL);
  USE(reservation, memory_at(RESERVATION, address + size - 1), RESERVATION);
  Object *earlier = memory_at(MAPPING, address);
  REQUIRE(!earlier || !earlier->live || earlier->excused);
  ENTER;
  Object *mapping = create(MAPPING, NULL);
  mapping->start = (char *)address, mapping->size = size;
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                        size_t count) {
  USE(mapping, memory_at(MAPPING, address), MAPPING);
  REQUIRE(count == 1 && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  return fails(__func__) ? FAULT : CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return release_at(__func__, MAPPING, address);
}

// Knows no address, which the real driver also reports with zeros.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address) {
  return fails(__func__) ? FAULT : CUDA_SUCCESS;
}
