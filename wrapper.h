// The whole driver API, and a function-pointer type for each version of each call.
#include <cuda.h>
#include <cudaTypedefs.h>
