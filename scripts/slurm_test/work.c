/* A job's program: work GIB PERCENT SECONDS. It takes up to GIB of its first GPU, says what it got,
 * and then wants PERCENT of that GPU's time for SECONDS. */
#include "compute/kernels.h"

#include <time.h>
#include <unistd.h>

enum { BATCH = 10 };

int main(int count, char **words) {
    if (count != 4) return 2;
    int wanted = atoi(words[1]), percent = atoi(words[2]), got = 0, status;
    CUcontext context;
    if ((status = cuInit(0)) || (status = cuDevicePrimaryCtxRetain(&context, 0))) {
        printf("{\"error\": %d}\n", status);
        return 0;
    }
    CHECK(cuCtxSetCurrent(context));
    CUfunction spin = load_kernels().spin;
    size_t free_bytes, total_bytes;
    CUdeviceptr pointer;
    CHECK(cuMemGetInfo_v2(&free_bytes, &total_bytes));
    while (got < wanted && cuMemAlloc_v2(&pointer, 1024 * MIB) == 0) got++;
    printf("{\"pid\": %d, \"sees_mib\": %zu, \"got_gib\": %d}\n", getpid(), total_bytes / MIB, got);
    fflush(stdout);
    uint64_t length = 2 * MS;
    for (long ms = 0; ms < atoi(words[3]) * 1000L; ms += BATCH * 2 * 100 / percent) {
        for (int i = 0; i < BATCH; i++) {
            CHECK(cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&length}, NULL));
        }
        if (percent == 100) continue;
        CHECK(cuCtxSynchronize());
        usleep(BATCH * 2000 * (100 - percent) / percent);
    }
    return cuCtxSynchronize();
}
