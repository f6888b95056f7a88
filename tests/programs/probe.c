/* Makes one call for each line of its input, and answers with the status and any result. */
#define _GNU_SOURCE
#include "mini_cuda.h"
#include <dlfcn.h>
#include <gpufrac.h>
#include <inttypes.h>
#include <unistd.h>

int cuDevicePrimaryCtxRelease_v2(int device);

static void nvml_total(unsigned index) {
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW), *device;
    int (*init)(void) = dlsym(nvml, "nvmlInit_v2");
    int (*by_index)(unsigned, void **) = dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2");
    int (*memory)(void *, unsigned long long *) = dlsym(nvml, "nvmlDeviceGetMemoryInfo");
    unsigned long long bytes[3] = {0};
    int status = init();
    if (!status) status = by_index(index, &device);
    if (!status) status = memory(device, bytes);
    printf("%d %llu\n", status, bytes[0] / MIB);
}

static void query(int device) {
    struct gpufrac_info info;
    int status = gpufrac_query(device, &info);
    printf("status=%d card=%" PRIu64 " quota=%" PRIu64 " used=%" PRIu64 " process=%" PRIu64
           " refusals=%" PRIu64 " share=%g limit=%g priority=%d observing=%d"
           " swappable=%d is_out=%d out=%" PRIu64 " outs=%" PRIu64 " ins=%" PRIu64 " timed=%d"
           " refusal=%d,%d,%" PRIu64 ",%" PRIu64 ",%" PRIu64 " tenant=%s\n",
           status, info.card_bytes / MIB, info.quota_bytes / MIB, info.used_bytes / MIB,
           info.process_bytes / MIB, info.refusals, info.share, info.limit, info.priority,
           info.is_observing, info.is_swappable, info.is_swapped_out, info.swapped_out_bytes / MIB,
           info.swap_outs, info.swap_ins, info.swap_time_ns > 0, info.refusal_cause,
           info.refusal_source, info.refusal_bytes / MIB, info.refusal_used_bytes / MIB,
           info.refusal_limit_bytes / MIB, info.tenant);
}

/* As a program would that was built with a header whose struct has `size` bytes. */
static void query_sized(size_t size) {
    int (*sized)(int, void *, size_t) = dlsym(RTLD_DEFAULT, "gpufrac_query_sized");
    uint64_t words[100];
    memset(words, 0xff, sizeof words);
    int status = sized(0, words, size), written = 0;
    for (int word = 0; word < 100; word++) written += words[word] != UINT64_MAX;
    printf("%d known=%" PRId64 " written=%d ours=%zu\n", status, (int64_t)words[0], written * 8,
           sizeof(struct gpufrac_info));
}

int main(void) {
    char line[500], name[100], value[300];
    int number;
    setvbuf(stdout, NULL, _IOLBF, 0);
    while (fgets(line, sizeof line, stdin)) {
        CUcontext context;
        CUdeviceptr block;
        size_t bytes = 0;
        if (!strcmp(line, "init\n")) {
            printf("%d\n", cuInit(0));
        } else if (sscanf(line, "setenv %99s %299s", name, value) == 2) {
            printf("%d\n", setenv(name, value, 1));
        } else if (sscanf(line, "chdir %299s", value) == 1) {
            printf("%d\n", chdir(value));
        } else if (sscanf(line, "total %d", &number) == 1) {
            int status = cuDeviceTotalMem_v2(&bytes, number);
            printf("%d %zu\n", status, bytes / MIB);
        } else if (sscanf(line, "open %d", &number) == 1) {
            int status = cuDevicePrimaryCtxRetain(&context, number);
            printf("%d\n", status ? status : cuCtxSetCurrent(context));
        } else if (sscanf(line, "close %d", &number) == 1) {
            printf("%d\n", cuDevicePrimaryCtxRelease_v2(number));
        } else if (sscanf(line, "alloc %d", &number) == 1) {
            printf("%d\n", cuMemAlloc_v2(&block, number * MIB));
        } else if (sscanf(line, "nvml %d", &number) == 1) {
            nvml_total(number);
        } else if (sscanf(line, "query %d", &number) == 1) {
            query(number);
        } else if (sscanf(line, "query-sized %d", &number) == 1) {
            query_sized(number);
        } else {
            return fprintf(stderr, "unknown request: %s", line);
        }
    }
    return 0;
}
