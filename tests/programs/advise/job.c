/* Opens a GPU and does what its arguments say, as pairs of a verb and a number. */
#include "compute/kernels.h"
#include <string.h>
#include <unistd.h>

int main(int count, char **words) {
    CUdeviceptr block = 0;
    size_t free_bytes, total_bytes;
    setvbuf(stdout, NULL, _IOLBF, 0);
    open_gpu(0);
    Kernels kernels = load_kernels();
    for (int i = 1; i + 1 < count; i += 2) {
        const char *verb = words[i];
        uint64_t number = strtoull(words[i + 1], NULL, 10), length_ns = 10 * MS;
        void *parameters[] = {&length_ns};
        if (!strcmp(verb, "hold") || !strcmp(verb, "spike")) {
            CHECK(cuMemAlloc_v2(&block, number * MIB));
            if (!strcmp(verb, "spike")) CHECK(cuMemFree_v2(block));
        } else if (!strcmp(verb, "try")) {
            cuMemAlloc_v2(&block, number * MIB);
        } else if (!strcmp(verb, "percent")) {
            CHECK(cuMemGetInfo_v2(&free_bytes, &total_bytes));
            CHECK(cuMemAlloc_v2(&block, total_bytes / 100 * number));
        } else if (!strcmp(verb, "work")) {
            for (uint64_t ms = 0; ms < number; ms += 10)
                CHECK(cuLaunchKernel(kernels.spin, 1, 1, 1, 1, 1, 1, 0, NULL, parameters, NULL));
            CHECK(cuCtxSynchronize());
        } else if (!strcmp(verb, "sleep")) {
            usleep(number * 1000);
        } else if (!strcmp(verb, "say")) {
            printf("%d\n", getpid());
        } else if (!strcmp(verb, "await")) {
            getchar();
        } else if (!strcmp(verb, "gpu")) {
            open_gpu(number);
        } else {
            return number;
        }
    }
}
