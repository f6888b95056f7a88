/* Defines a driver function and loads the driver on first use, as frameworks' stubs do. */
#include <dlfcn.h>

int cuInit(unsigned flags) {
    int (*real)(unsigned) = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuInit");
    return real(flags);
}
