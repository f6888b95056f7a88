/* For each line of input, makes one call that the shim has no hook for, found in the way that the
 * line names, and then checks its memory and runs its graph. */
#define _GNU_SOURCE
#include "compute/kernels.h"
#include <dlfcn.h>
#include <string.h>

typedef int Create(void **event, unsigned flags);
Create cuEventCreate;
int cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t bytes);
int cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes);
int cuStreamBeginCapture_v2(CUstream stream, int mode);
int cuStreamEndCapture(CUstream stream, void **graph);
int cuGraphInstantiateWithFlags(void **exec, void *graph, unsigned long long flags);
int cuGraphLaunch(void *exec, CUstream stream);
int cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream);

int main(void) {
    Create *by_handle = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuEventCreate");
    Create *by_default = dlsym(RTLD_DEFAULT, "cuEventCreate"), *by_resolver;
    CHECK(cuGetProcAddress_v2("cuEventCreate", (void **)&by_resolver, 12000, 0, NULL));
    open_gpu(0);
    CUstream stream = new_stream();
    CUdeviceptr block;
    void *graph, *exec, *event;
    char line[16], copy[8];
    CHECK(cuMemAlloc_v2(&block, 64 * MIB));
    CHECK(cuMemcpyHtoD_v2(block, "intact", 7));
    CHECK(cuStreamBeginCapture_v2(stream, 0));
    CHECK(cuMemcpyDtoDAsync_v2(block + MIB, block, 7, stream));
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiateWithFlags(&exec, graph, 0));
    setlinebuf(stdout);
    puts("ready");
    while (scanf("%15s", line) == 1) {
        if (!strcmp(line, "linked")) CHECK(cuEventCreate(&event, 0));
        if (!strcmp(line, "dlsym")) CHECK(by_handle(&event, 0));
        if (!strcmp(line, "default")) CHECK(by_default(&event, 0));
        if (!strcmp(line, "resolver")) CHECK(by_resolver(&event, 0));
        CHECK(cuMemcpyHtoD_v2(block + MIB, "spoilt", 7));
        CHECK(cuGraphLaunch(exec, stream));
        CHECK(cuStreamSynchronize(stream));
        CHECK(cuMemcpyDtoH_v2(copy, block + MIB, 7));
        puts(copy);
    }
    return 0;
}
