/* A preload that reports each allocation. With OWN_DLSYM it replaces dlsym too, as overlays do. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#ifdef OWN_DLSYM
void *dlsym(void *handle, const char *name) {
    void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    if (!real) real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
    return real(handle, name);
}
#else
int cuMemAlloc_v2(void *block, size_t bytes) {
    int (*next)(void *, size_t) = dlsym(RTLD_NEXT, "cuMemAlloc_v2");
    fputs("seen\n", stderr);
    return next(block, bytes);
}
#endif
