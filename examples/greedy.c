/* A CUDA program that takes all the memory and all the time that it can get, and says how much.
 * It knows nothing of gpufrac, and opens the driver itself so that it builds with no toolkit.
 *
 *     cc examples/greedy.c -ldl -o greedy
 *     gpufrac run --simulate --fraction 0.2 -- ./greedy [SECONDS]
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { OUT_OF_MEMORY = 2, KERNELS_PER_BATCH = 20 };
static const size_t GIB = 1 << 30;

/* Spins for `ns`, leaving out the jumps in the timer while another process has the GPU. The
 * simulator runs no code, and knows the kernel by its name. */
static const char PTX[] = ".version 6.0\n.target sm_50\n.address_size 64\n"
                          ".visible .entry gpufrac_spin(.param .u64 ns) {\n"
                          "    .reg .pred %ran, %more;\n"
                          "    .reg .s64 %left, %before, %now, %step;\n"
                          "    ld.param.s64 %left, [ns];\n"
                          "    mov.u64 %before, %globaltimer;\n"
                          "SPIN:\n"
                          "    mov.u64 %now, %globaltimer;\n"
                          "    sub.s64 %step, %now, %before;\n"
                          "    mov.s64 %before, %now;\n"
                          "    setp.lt.s64 %ran, %step, 10000;\n"
                          "    @%ran sub.s64 %left, %left, %step;\n"
                          "    setp.gt.s64 %more, %left, 0;\n"
                          "    @%more bra SPIN;\n"
                          "    ret;\n"
                          "}\n";

static void *driver;

static void check(const char *name, int status) {
    if (!status) return;
    fprintf(stderr, "greedy: %s gave CUDA error %d\n", name, status);
    exit(1);
}

/* Calls a driver function, given its parameters' types in brackets. CALL exits if that fails. */
#define TRY(name, types, ...) ((int(*) types)dlsym(driver, #name))(__VA_ARGS__)
#define CALL(name, types, ...) check(#name, TRY(name, types, __VA_ARGS__))

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void take_memory(void) {
    size_t total_bytes, blocks = 0;
    uint64_t block;
    int status;
    CALL(cuDeviceTotalMem_v2, (size_t *, int), &total_bytes, 0);
    printf("My GPU has %.2f GiB.\n", (double)total_bytes / GIB);
    while (!(status = TRY(cuMemAlloc_v2, (uint64_t *, size_t), &block, GIB))) blocks++;
    if (status != OUT_OF_MEMORY) check("cuMemAlloc_v2", status);
    printf("Out of memory after %zu GiB.\n", blocks);
}

static void take_a_second(void *kernel) {
    uint64_t kernel_ns = 1000000, done_ns = 0;
    void *parameters[] = {&kernel_ns};
    double began_s = now_s();
    while (now_s() < began_s + 1) {
        for (int i = 0; i < KERNELS_PER_BATCH; i++, done_ns += kernel_ns)
            CALL(cuLaunchKernel,
                 (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                  void *, void **, void **),
                 kernel, 1, 1, 1, 1, 1, 1, 0, NULL, parameters, NULL);
        CALL(cuStreamSynchronize, (void *), NULL);
    }
    printf("I got %.0f%% of its time.\n", done_ns / 1e7 / (now_s() - began_s));
}

int main(int count, char **words) {
    char *rest = "";
    long seconds = count > 1 ? strtol(words[1], &rest, 10) : 2;
    void *context, *module, *kernel;
    if (count > 2 || *rest || seconds < 0) {
        fputs("usage: greedy [SECONDS]\n", stderr);
        return 2;
    }
    if (!(driver = dlopen("libcuda.so.1", RTLD_LAZY))) {
        fprintf(stderr, "greedy: %s\nWith no GPU, use `gpufrac run --simulate`.\n", dlerror());
        return 1;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    CALL(cuInit, (unsigned), 0);
    CALL(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
    CALL(cuCtxSetCurrent, (void *), context);
    CALL(cuModuleLoadData, (void **, const char *), &module, PTX);
    CALL(cuModuleGetFunction, (void **, void *, const char *), &kernel, module, "gpufrac_spin");
    take_memory();
    while (seconds--) take_a_second(kernel);
    return 0;
}
