/* Stands in front of either simulated library, to make two cards unlike. The second is the faster,
 * so CUDA numbers it 0 unless CUDA_DEVICE_ORDER says otherwise. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int nvmlDeviceGetName(void *device, char *name, unsigned length) {
    int (*get_index)(void *, unsigned *) = dlsym(RTLD_NEXT, "nvmlDeviceGetIndex");
    unsigned index;
    int status = get_index(device, &index);
    if (!status) snprintf(name, length, index ? "a fast card" : "a slow card");
    return status;
}

int cuInit(unsigned flags) {
    int (*init)(unsigned) = dlsym(RTLD_NEXT, "cuInit");
    const char *order = getenv("CUDA_DEVICE_ORDER"), *given = getenv("CUDA_VISIBLE_DEVICES");
    if (!order || strcmp(order, "PCI_BUS_ID")) {
        char *list = strdup(given ? given : "0,1");
        for (char *at = list; *at && !strchr(list, '-'); at++)
            if (*at == '0' || *at == '1') *at ^= 1;
        setenv("CUDA_VISIBLE_DEVICES", list, 1);
    }
    return init(flags);
}
