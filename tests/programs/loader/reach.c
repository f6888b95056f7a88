/* Reaches the driver in the way that its arguments name, then asks for 1 GiB twice.
 * Prints the GPU's size in MiB and the two statuses. */
#define _GNU_SOURCE
#include "mini_cuda.h"
#include <dlfcn.h>
#include <string.h>

static const char *way;
static void *handle;

static void *find(const char *name, const char *export) {
    void *found = NULL;
    if (!strcmp(way, "resolver")) {
        /* As the CUDA runtime does: the resolver is itself looked up through the resolver. */
        __typeof__(&cuGetProcAddress_v2) resolve = dlsym(handle, "cuGetProcAddress_v2");
        CHECK(resolve("cuGetProcAddress", (void **)&resolve, 12000, 0, NULL));
        CHECK(resolve(name, &found, 12000, 0, NULL));
    } else if (!strcmp(way, "first-resolver")) {
        int (*resolve)(const char *, void **, int, uint64_t) = dlsym(handle, "cuGetProcAddress");
        CHECK(resolve(name, &found, 11030, 2));
    } else if (!strcmp(way, "next")) {
        void *(*next_symbol)(const char *) = dlsym(handle, "next_symbol");
        found = next_symbol(export);
    } else {
        found = dlsym(strcmp(way, "default") ? handle : RTLD_DEFAULT, export);
    }
    EXPECT(found != NULL && dlerror() == NULL, 1);
    return found;
}

#ifdef LINKED
#define FIND(name, suffix) ((void)find, name##suffix)
#else
#define FIND(name, suffix) ((__typeof__(&name##suffix))find(#name, #name #suffix))
#endif

/* Usage: reach [WAY LIBRARY [STUB]] */
int main(int count, char **arguments) {
    if (count > 3) {
        int (*stub_init)(unsigned) = dlsym(dlopen(arguments[3], RTLD_LAZY), "cuInit");
        CHECK(stub_init(0));
    }
    if (count > 2) {
        way = arguments[1];
        int flags = RTLD_NOW | (strcmp(way, "default") ? RTLD_LOCAL : RTLD_GLOBAL);
        handle = strcmp(way, "namespace") ? dlopen(arguments[2], flags)
                                          : dlmopen(LM_ID_NEWLM, arguments[2], flags);
        if (!handle) return fprintf(stderr, "%s\n", dlerror());
    }
    CUcontext context;
    CUdeviceptr block;
    size_t total;
    CHECK(FIND(cuInit, )(0));
    CHECK(FIND(cuDevicePrimaryCtxRetain, )(&context, 0));
    CHECK(FIND(cuCtxSetCurrent, )(context));
    CHECK(FIND(cuDeviceTotalMem, _v2)(&total, 0));
    int first = FIND(cuMemAlloc, _v2)(&block, 1024 * MIB);
    int second = FIND(cuMemAlloc, _v2)(&block, 1024 * MIB);
    printf("%zu %d %d\n", total / MIB, first, second);
    return 0;
}
