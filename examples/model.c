/* A stand-in for a model server. It holds GIB of GPU memory, and answers a request whenever a line
 * is written to the named pipe PIPE. It knows nothing of gpufrac.
 *
 *     cc examples/model.c -ldl -o model && mkfifo chat
 *     gpufrac run --simulate --swap --memory 16GiB -- ./model 15 chat &
 *     echo >chat
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static void *driver;

static void check(const char *name, int status) {
    if (!status) return;
    fprintf(stderr, "model: %s gave CUDA error %d\n", name, status);
    exit(1);
}

/* Calls a driver function, given its parameters' types in brackets, and exits if that fails. */
#define CALL(name, types, ...) check(#name, ((int(*) types)dlsym(driver, #name))(__VA_ARGS__))

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int count, char **words) {
    char *rest = "", line[256];
    long gib = count == 3 ? strtol(words[1], &rest, 10) : 0;
    uint64_t block, answers = 0;
    void *context;
    FILE *requests;
    if (gib <= 0 || gib > 1 << 20 || *rest) {
        fputs("usage: model GIB PIPE\n", stderr);
        return 2;
    }
    /* Open for writing too, so that the pipe doesn't end with its first writer. */
    if (!(requests = fopen(words[2], "r+"))) {
        perror(words[2]);
        return 1;
    }
    if (!(driver = dlopen("libcuda.so.1", RTLD_LAZY))) {
        fprintf(stderr, "model: %s\nWith no GPU, use `gpufrac run --simulate`.\n", dlerror());
        return 1;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    CALL(cuInit, (unsigned), 0);
    CALL(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
    CALL(cuCtxSetCurrent, (void *), context);
    CALL(cuMemAlloc_v2, (uint64_t *, size_t), &block, (size_t)gib << 30);
    CALL(cuMemcpyHtoD_v2, (uint64_t, const void *, size_t), block, &answers, sizeof answers);
    printf("%s has loaded %ld GiB.\n", words[2], gib);
    /* The count of answers is kept on the GPU, so a wrong one would show that memory was lost. */
    while (fgets(line, sizeof line, requests)) {
        double began_s = now_s();
        CALL(cuMemcpyDtoH_v2, (void *, uint64_t, size_t), &answers, block, sizeof answers);
        answers++;
        CALL(cuMemcpyHtoD_v2, (uint64_t, const void *, size_t), block, &answers, sizeof answers);
        printf("%s gave answer %llu after %.1f s.\n", words[2], (unsigned long long)answers,
               now_s() - began_s);
    }
    return 0;
}
