/* Makes calls from other threads while the process is checkpointed. It prints a line once they have
 * all started. After a line of input it prints those that have returned, and then comes back. */
#include "mini_cuda.h"
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int cuCheckpointProcessLock(int pid, void *arguments);
int cuCheckpointProcessCheckpoint(int pid, void *arguments);
int cuCheckpointProcessRestore(int pid, void *arguments);
int cuCheckpointProcessUnlock(int pid, void *arguments);
int cuCtxGetDevice(int *device);
int cuDriverGetVersion(int *version);
int cuEventCreate(void **event, unsigned flags);
int cuEventQuery(void *event);
int cuStreamQuery(CUstream stream);
int nvmlInit_v2(void);
int nvmlDeviceGetCount_v2(unsigned *count);

static CUcontext context;
static CUfunction kernel;
static void *event;
static pthread_barrier_t ready, out;

static struct call { const char *name; pthread_t thread; _Atomic int has_returned; } calls[] = {
    {.name = "launch"}, {.name = "allocate"}, {.name = "synchronise"}, {.name = "memory"},
    {.name = "event"},  {.name = "stream"},   {.name = "nvml"},        {.name = "device"},
    {.name = "total"},  {.name = "version"},
};
enum { CALLS = sizeof calls / sizeof *calls };

static void *make(void *argument) {
    struct call *call = argument;
    CHECK(cuCtxSetCurrent(context));
    pthread_barrier_wait(&ready);
    pthread_barrier_wait(&out);
#define IS(wanted) !strcmp(call->name, wanted)
    if (IS("launch")) CHECK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
    if (IS("allocate")) CHECK(cuMemAlloc_v2(&(CUdeviceptr){0}, MIB));
    if (IS("synchronise")) CHECK(cuCtxSynchronize());
    if (IS("memory")) CHECK(cuMemGetInfo_v2(&(size_t){0}, &(size_t){0}));
    if (IS("event")) CHECK(cuEventQuery(event));
    if (IS("stream")) cuStreamQuery(NULL);
    if (IS("nvml")) CHECK(nvmlDeviceGetCount_v2(&(unsigned){0}));
    if (IS("device")) CHECK(cuCtxGetDevice(&(int){0}));
    if (IS("total")) CHECK(cuDeviceTotalMem_v2(&(size_t){0}, 0));
    if (IS("version")) CHECK(cuDriverGetVersion(&(int){0}));
    call->has_returned = 1;
    return NULL;
}

static int count_returned(void) {
    int count = 0;
    for (int index = 0; index < CALLS; index++) count += calls[index].has_returned;
    return count;
}

int main(void) {
    CUmodule module;
    int expected, status;
    setlinebuf(stdout);
    context = open_gpu(0);
    CHECK(nvmlInit_v2());
    CHECK(cuEventCreate(&event, 0));
    CHECK(cuModuleLoadData(&module, ".version 7.0\n.target sm_52\n.visible .entry empty() {\n  ret;\n}\n"));
    CHECK(cuModuleGetFunction(&kernel, module, "empty"));
    CHECK(pthread_barrier_init(&ready, NULL, CALLS + 1));
    CHECK(pthread_barrier_init(&out, NULL, CALLS + 1));
    for (int index = 0; index < CALLS; index++) CHECK(pthread_create(&calls[index].thread, NULL, make, &calls[index]));
    pthread_barrier_wait(&ready);
    CHECK(cuCheckpointProcessLock(getpid(), NULL));
    CHECK(cuCheckpointProcessCheckpoint(getpid(), NULL));

    pid_t child = fork();
    if (!child) {
        EXPECT(cuCtxSynchronize(), 3);
        _exit(nvmlDeviceGetCount_v2(&(unsigned){0}));
    }
    EXPECT(waitpid(child, &status, 0), child);
    CHECK(status);

    pthread_barrier_wait(&out);
    puts("out");
    /* How many aren't blocked, by the simulator's record. */
    EXPECT(scanf("%d", &expected), 1);
    while (count_returned() < expected) usleep(1000);
    CHECK(cuCheckpointProcessRestore(getpid(), NULL));
    for (int index = 0; index < CALLS; index++)
        if (calls[index].has_returned) printf("%s ", calls[index].name);
    CHECK(cuCheckpointProcessUnlock(getpid(), NULL));
    for (int index = 0; index < CALLS; index++) CHECK(pthread_join(calls[index].thread, NULL));
    puts("went on");
    return 0;
}
