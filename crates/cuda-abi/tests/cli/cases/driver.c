// A driver of four functions, whose cuGetProcAddress disagrees about one of them.
#include <string.h>

int cuDriverGetVersion(int *version) { return *version = 12040, 0; }
int cuMemAlloc(void) { return 1; }
int cuMemAlloc_v2(void) { return 2; }
int cuMemFree(void) { return 3; }
int cuMemFree_v2(void) { return 4; }

int cuGetProcAddress_v2(const char *name, void **address, int version, unsigned long long flags,
                        int *status) {
  if (!strcmp(name, "cuDriverGetVersion")) *address = cuDriverGetVersion;
  if (!strcmp(name, "cuGetProcAddress")) *address = cuGetProcAddress_v2;
  if (!strcmp(name, "cuMemAlloc")) *address = version == 3020 ? cuMemAlloc_v2 : cuMemAlloc;
  if (!strcmp(name, "cuMemFree")) *address = cuMemFree;
  return 0;
}
