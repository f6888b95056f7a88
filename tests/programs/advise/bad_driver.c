/* A libcuda.so.1 that starts and does little else, with the fault that FAULT names. */
#include <stdlib.h>
#include <string.h>

static int has(const char *fault) { return !strcmp(getenv("FAULT"), fault); }

int cuInit(unsigned flags) {
    if (has("crash")) abort();
    return flags;
}

int cuDriverGetVersion(int *version) { return *version = has("newer") ? 99000 : 13000, 0; }

int cuDeviceGetName(char *name, int length, int device) {
    return strncpy(name, "an odd\033[2J GPU", length), device;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return *value = (attribute == 133 && has("mps")) || (attribute == 18 && has("integrated")), device;
}

int cuMemAlloc_v9(void) { return 801; }

int cuGetProcAddress_v2(const char *name, void **found) {
    *found = has("unknown") && !strcmp(name, "cuMemAlloc") ? cuMemAlloc_v9 : NULL;
    return 0;
}
