/* A greedy program for a pod: tenant PID [clear]. It takes all the memory that it can get on the
 * first GPU that it can open, says so, and keeps that GPU busy. */
#include "compute/kernels.h"

#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int cuDeviceGetCount(int *count);

/* The simulator's record knows a process by the PID that it has in its own container. */
static void become(pid_t pid) {
    while (getpid() != pid) {
        pid_t child = fork();
        if (child == 0 && getpid() != pid) _exit(0);
        if (child == 0) return;
        waitpid(child, NULL, 0);
        if (child < 0 || child >= pid) exit(1);
    }
}

static void leave(int signal_number) { _exit(signal_number != SIGTERM); }

int main(int count, char **words) {
    signal(SIGTERM, leave);
    become(atoi(words[1]));
    if (count > 2) {
        /* The simulator's variable stands for the device nodes, which no program can clear. */
        char machine[256];
        snprintf(machine, sizeof machine, "GPUFRAC_SIM_DIR=%s", getenv("GPUFRAC_SIM_DIR"));
        execve(words[0], (char *[]){words[0], words[1], NULL}, (char *[]){machine, NULL});
        return 1;
    }

    int devices, opened = 0;
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDeviceGetCount(&devices));
    for (int device = 0; device < devices; device++) {
        if (cuDevicePrimaryCtxRetain(&context, device) == 0 && !opened++) CHECK(cuCtxSetCurrent(context));
    }
    if (!opened) {
        fprintf(stderr, "no room for a context\n");
        pause();
    }
    CUfunction spin = load_kernels().spin;
    size_t free_bytes, total_bytes;
    CUdeviceptr pointer;
    CHECK(cuMemGetInfo_v2(&free_bytes, &total_bytes));
    while (cuMemAlloc_v2(&pointer, 512 * MIB) == 0) {}
    printf("opened %d of %d GPUs, with %zu MiB\n", opened, devices, total_bytes / MIB);
    fflush(stdout);
    for (uint64_t length = 5 * MS;;) {
        for (int i = 0; i < 20; i++) {
            CHECK(cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&length}, NULL));
        }
        CHECK(cuCtxSynchronize());
    }
}
