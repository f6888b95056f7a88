/* Until its input closes, threads launch, allocate and poll without a pause. Each ends after a while
 * and is replaced. */
#include "compute/kernels.h"
#include <pthread.h>
#include <stdatomic.h>

int cuStreamQuery(CUstream stream);
int cuStreamGetFlags(CUstream stream, unsigned *flags);

enum { THREADS = 4, CUDA_ERROR_NOT_READY = 600 };

static CUcontext context;
static Kernels kernels;
static atomic_int is_done;

static void *work(void *stream) {
    uint64_t ns = 1000;
    CUdeviceptr block;
    size_t free_bytes, total_bytes;
    unsigned flags;
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuMemAlloc_v2(&block, MIB));
    for (int round = 0; round < 200; round++) {
        CHECK(cuLaunchKernel(kernels.spin, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&ns}, NULL));
        CHECK(cuStreamGetFlags(stream, &flags));
        CHECK(cuStreamQuery(stream) % CUDA_ERROR_NOT_READY);
    }
    CHECK(cuMemGetInfo_v2(&free_bytes, &total_bytes));
    CHECK(cuStreamSynchronize(stream));
    CHECK(cuMemFree_v2(block));
    return NULL;
}

static void *replace_workers(void *stream) {
    for (pthread_t worker; !is_done;) {
        CHECK(pthread_create(&worker, NULL, work, stream));
        CHECK(pthread_join(worker, NULL));
    }
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    context = open_gpu(0);
    kernels = load_kernels();
    for (int index = 0; index < THREADS; index++)
        CHECK(pthread_create(&threads[index], NULL, replace_workers, new_stream()));
    puts("ready");
    fflush(stdout);
    getchar();
    is_done = 1;
    for (int index = 0; index < THREADS; index++) CHECK(pthread_join(threads[index], NULL));
    return 0;
}
