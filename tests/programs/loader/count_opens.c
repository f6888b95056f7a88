/* A preload that reports each dlopen that fails. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

void *dlopen(const char *path, int flags) {
    void *(*next)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    void *handle = next(path, flags);
    if (!handle) fprintf(stderr, "failed %s\n", path);
    return handle;
}
