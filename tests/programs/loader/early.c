/* A preload that calls dlsym before the shim is initialised: from malloc, and from a constructor. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>

void *malloc(size_t bytes) {
    static void *(*next)(size_t);
    if (!next) next = dlsym(RTLD_NEXT, "malloc");
    return next(bytes);
}

__attribute__((constructor)) static void start(void) {
    if (!dlsym(RTLD_DEFAULT, "puts") || dlsym(RTLD_DEFAULT, "cuMemAlloc_v2")) abort();
    dlerror();
}
