/* A preload that wraps cuMemAlloc_v2 and `chain`, as tracers do. -DNAME says who it is. */
#define _GNU_SOURCE
#include "mini_cuda.h"
#include <dlfcn.h>

int cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes) {
    __typeof__(&cuMemAlloc_v2) next = dlsym(RTLD_NEXT, "cuMemAlloc_v2");
    printf("%s ", NAME);
    return next(pointer, bytes);
}

void chain(void) {
    void (*next)(void) = dlsym(RTLD_NEXT, "chain");
    printf("%s ", NAME);
    if (next) next();
}
