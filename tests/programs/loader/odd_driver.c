/* A libcuda.so.1 that changes a few answers of the driver that it is linked to. */
#define _GNU_SOURCE
#include "mini_cuda.h"
#include <dlfcn.h>
#include <string.h>

#ifdef MPS
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int (*next)(int *, int, int) = dlsym(RTLD_NEXT, "cuDeviceGetAttribute");
    return attribute == 133 ? (*value = 1, 0) : next(value, attribute, device);
}
#else
/* As a profiler's does, it has no name, and it calls the export. */
static int wrapper(CUdeviceptr *pointer, size_t bytes) {
    printf("wrapper ");
    return cuMemAlloc_v2(pointer, bytes);
}

/* From a CUDA that is newer than the shim. */
int cuMemAlloc_v9(CUdeviceptr *pointer, size_t bytes) {
    (void)pointer, (void)bytes;
    return 801;
}

static int resolve(const char *name, void **found, int version, uint64_t flags, int *outcome) {
    __typeof__(&resolve) next = dlsym(RTLD_NEXT, "cuGetProcAddress_v2");
    int status = next(name, found, version, flags, outcome);
    if (!strcmp(name, "cuGetProcAddress")) *found = resolve;
    if (!strcmp(name, "cuMemAlloc")) *found = getenv("NEWER_DRIVER") ? cuMemAlloc_v9 : wrapper;
    return status;
}

int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *outcome) {
    return resolve(name, found, version, flags, outcome);
}
#endif
