/* Obeys one line at a time, and handles SIGBUS in the ways that real programs do. */
#define _GNU_SOURCE
#include "compute/kernels.h"
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static struct sigaction earlier;
static char *bad_page;

static void say(const char *line) {
    if (write(1, line, strlen(line)) < 0) _exit(1);
}

/* As a JVM does: it recovers from its own faults, and takes any other for a crash. */
static void recover(int number, siginfo_t *info, void *context) {
    (void)context;
    if (info->si_addr != bad_page) _exit(number);
    mmap(bad_page, 1, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    say("recovered, ");
}

/* As Python's faulthandler does: it reports, and raises the signal again for the earlier handler. */
static void report(int number) {
    say("reported\n");
    sigaction(number, &earlier, NULL);
    raise(number);
}

static int touch_past_the_end_of_own_file(void) {
    bad_page = mmap(NULL, 1, PROT_READ, MAP_SHARED, memfd_create("empty", 0), 0);
    return *(volatile char *)bad_page;
}

int main(void) {
    char line[100];
    int number;
    setvbuf(stdout, NULL, _IOLBF, 0);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    while (fgets(line, sizeof line, stdin)) {
        int status = 0;
        CUcontext context;
        CUdeviceptr block;
        size_t free_bytes, total_bytes;
        sigset_t all;
        struct sigaction action = {0};
        if (sscanf(line, "open %d", &number) == 1) {
            if (!(status = cuInit(0))) status = cuDevicePrimaryCtxRetain(&context, number);
            if (!status) status = cuCtxSetCurrent(context);
        } else if (sscanf(line, "alloc %d", &number) == 1) {
            status = cuMemAlloc_v2(&block, number * MIB);
        } else if (!strcmp(line, "free-mib\n")) {
            CHECK(cuMemGetInfo_v2(&free_bytes, &total_bytes));
            status = free_bytes / MIB;
        } else if (!strcmp(line, "recover\n")) {
            action = (struct sigaction){.sa_sigaction = recover, .sa_flags = SA_SIGINFO};
            status = sigaction(SIGBUS, &action, &earlier);
        } else if (!strcmp(line, "report\n")) {
            action = (struct sigaction){.sa_handler = report, .sa_flags = SA_NODEFER};
            status = sigaction(SIGBUS, &action, &earlier);
        } else if (!strcmp(line, "block\n")) {
            sigfillset(&all);
            status = sigprocmask(SIG_BLOCK, &all, NULL);
        } else if (!strcmp(line, "handler\n")) {
            sigaction(SIGBUS, NULL, &action);
            int is_own = action.sa_handler == report || action.sa_sigaction == recover;
            puts(action.sa_handler == SIG_DFL ? "none" : is_own ? "own" : "other");
            continue;
        } else if (!strcmp(line, "fault\n")) {
            status = touch_past_the_end_of_own_file();
        } else if (!strcmp(line, "fork\n")) {
            /* The child takes over. */
            if (fork()) return wait(&status) < 0 || status;
        } else {
            return fprintf(stderr, "unknown request: %s", line);
        }
        printf("%d\n", status);
    }
    return 0;
}
