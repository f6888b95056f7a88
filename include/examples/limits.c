/* Prints this process's limits on GPU 0.
 *
 *     cc -I include include/examples/limits.c -ldl -o limits
 *     gpufrac run --fraction 0.25 -- ./limits
 */
#include <gpufrac.h>
#include <inttypes.h>
#include <stdio.h>

/* A real program has done this by its first CUDA call. This one needs no toolkit to build. */
static int start_cuda(void) {
    int (*init)(unsigned);
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    void *found = driver ? dlsym(driver, "cuInit") : NULL;
    memcpy(&init, &found, sizeof init);
    return found && init(0) == 0;
}

int main(void) {
    struct gpufrac_info info;
    int status;
    if (!start_cuda()) {
        fputs("CUDA did not start\n", stderr);
        return 1;
    }
    status = gpufrac_query(0, &info);
    if (status == GPUFRAC_UNMANAGED) {
        puts("no limits: the whole GPU is ours");
        return 0;
    }
    if (status != GPUFRAC_OK) {
        fprintf(stderr, "gpufrac_query gave %d\n", status);
        return 1;
    }
    printf("%s: %" PRIu64 " of %" PRIu64 " MiB used, %.0f%% of the GPU's time\n", info.tenant,
           info.used_bytes >> 20, info.quota_bytes >> 20, info.share * 100);
    if (info.is_swappable)
        printf("swappable: %" PRIu64 " MiB swapped out, %" PRIu64 " swaps in %.1f s\n",
               info.swapped_out_bytes >> 20, info.swap_outs + info.swap_ins,
               (double)info.swap_time_ns / 1e9);
    return 0;
}
