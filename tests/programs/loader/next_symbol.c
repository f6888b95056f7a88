/* A library that asks RTLD_NEXT on its caller's behalf. */
#define _GNU_SOURCE
#include <dlfcn.h>

void *next_symbol(const char *name) {
    void *volatile found = dlsym(RTLD_NEXT, name);
    return found;
}
