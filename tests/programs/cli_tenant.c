/* Opens the first GPU that it sees, prints its size and UUID, then allocates the MiB on each line
 * of its input and prints the result. */
#include "mini_cuda.h"

int cuDeviceGetUuid_v2(unsigned char (*uuid)[16], int device);

int main(void) {
    size_t free_bytes, total_bytes, mib;
    unsigned char uuid[16];
    setvbuf(stdout, NULL, _IOLBF, 0);
    open_gpu(0);
    CHECK(cuMemGetInfo_v2(&free_bytes, &total_bytes));
    CHECK(cuDeviceGetUuid_v2(&uuid, 0));
    printf("%zu ", total_bytes);
    for (int i = 0; i < 16; i++) printf("%02x", uuid[i]);
    printf("\n");
    while (scanf("%zu", &mib) == 1) {
        CUdeviceptr pointer;
        printf("%d\n", cuMemAlloc_v2(&pointer, mib * MIB));
    }
}
