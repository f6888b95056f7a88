/* A preload that says what the benchmark told it, and dies. */
#include <stdio.h>
#include <stdlib.h>

static const char *told(const char *name) { return getenv(name) ? getenv(name) : "unset"; }

__attribute__((constructor)) static void fail(void) {
    fprintf(stderr, "limit=%s policy=%s\n", told("CUDA_DEVICE_SM_LIMIT"), told("GPU_CORE_UTILIZATION_POLICY"));
    exit(1);
}
