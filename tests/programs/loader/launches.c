/* Launches 2,000 kernels of 20 µs on a stream of its own. */
#include "compute/kernels.h"

int main(void) {
    open_gpu(0);
    CUfunction spin = load_kernels().spin;
    CUstream stream = new_stream();
    uint64_t ns = 20000;
    for (int round = 0; round < 2000; round++)
        CHECK(cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&ns}, NULL));
    CHECK(cuStreamSynchronize(stream));
    return 0;
}
