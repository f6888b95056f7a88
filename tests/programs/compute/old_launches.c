/* Saturates the GPU for ever through the deprecated launch function that is named. */
#include "kernels.h"
#include <string.h>

typedef struct {
    CUfunction function;
    unsigned grid[3], block[3], shared_bytes;
    CUstream stream;
    void **parameters;
} LaunchParameters;

int cuFuncSetBlockShape(CUfunction function, int x, int y, int z);
int cuParamSetv(CUfunction function, int offset, void *value, unsigned bytes);
int cuParamSetSize(CUfunction function, unsigned bytes);
int cuLaunch(CUfunction function);
int cuLaunchGrid(CUfunction function, int width, int height);
int cuLaunchGridAsync(CUfunction function, int width, int height, CUstream stream);
int cuLaunchCooperativeKernelMultiDevice(LaunchParameters *launches, unsigned count, unsigned flags);

int main(int argc, char **argv) {
    EXPECT(argc, 2);
    open_gpu(0);
    CUfunction spin = load_kernels().spin;
    uint64_t ns = MS;
    LaunchParameters launch = {spin, {1, 1, 1}, {32, 1, 1}, 0, new_stream(), (void *[]){&ns}};
    CHECK(cuFuncSetBlockShape(spin, 32, 1, 1));
    CHECK(cuParamSetv(spin, 0, &ns, sizeof ns));
    CHECK(cuParamSetSize(spin, sizeof ns));
    puts("launching");
    fflush(stdout);
    for (;;) {
        if (!strcmp(argv[1], "cuLaunch"))
            CHECK(cuLaunch(spin));
        else if (!strcmp(argv[1], "cuLaunchGrid"))
            CHECK(cuLaunchGrid(spin, 2, 2));
        else if (!strcmp(argv[1], "cuLaunchGridAsync"))
            CHECK(cuLaunchGridAsync(spin, 2, 2, launch.stream));
        else
            CHECK(cuLaunchCooperativeKernelMultiDevice(&launch, 1, 0));
    }
}
