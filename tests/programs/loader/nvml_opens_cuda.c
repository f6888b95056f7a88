/* A libnvidia-ml.so.1 whose start opens the CUDA driver and calls it, as NVIDIA's does. */
#define _GNU_SOURCE
#include "mini_cuda.h"
#include <dlfcn.h>

static void use_cuda(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    __typeof__(&cuInit) init = dlsym(driver, "cuInit");
    __typeof__(&cuGetProcAddress_v2) resolve = dlsym(driver, "cuGetProcAddress_v2");
    void *found;
    CHECK(resolve("cuMemAlloc", &found, 12000, 0, NULL));
    CHECK(init(0));
    dlclose(driver);
}

int nvmlInit_v2(void) {
    int (*next)(void) = dlsym(RTLD_NEXT, "nvmlInit_v2");
    use_cuda();
    return next();
}

int nvmlInitWithFlags(unsigned flags) {
    int (*next)(unsigned) = dlsym(RTLD_NEXT, "nvmlInitWithFlags");
    use_cuda();
    return next(flags);
}
