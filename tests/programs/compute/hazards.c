/* Things that programs do while they are being metered. Runs the case that is named. */
#include "kernels.h"
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

typedef struct graph *CUgraph;
typedef struct graph_exec *CUgraphExec;

int cuCtxCreate_v2(CUcontext *context, unsigned flags, int device);
int cuCtxDestroy_v2(CUcontext context);
int cuDevicePrimaryCtxReset_v2(int device);
int cuStreamDestroy_v2(CUstream stream);
int cuStreamBeginCapture_v2(CUstream stream, int mode);
int cuStreamEndCapture(CUstream stream, CUgraph *graph);
int cuGraphGetNodes(CUgraph graph, void **nodes, size_t *count);
int cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags);
int cuGraphLaunch(CUgraphExec executable, CUstream stream);

#define CU_STREAM_PER_THREAD ((CUstream)2)
enum { CU_STREAM_CAPTURE_MODE_GLOBAL = 0, CU_STREAM_CAPTURE_MODE_RELAXED = 2 };

static CUcontext context;
static Kernels kernels;
static atomic_bool is_over;

static int launch(CUfunction function, CUstream stream, void **parameters) {
    return cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, parameters, NULL);
}

static void spin(CUstream stream, int count, uint64_t ns) {
    while (count--) CHECK(launch(kernels.spin, stream, (void *[]){&ns}));
}

static void meet(CUstream stream, uint64_t id) {
    uint64_t parties = 2, ns = 100 * US;
    CHECK(launch(kernels.rendezvous, stream, (void *[]){&id, &parties, &ns}));
}

static void *keep_launching(void *stream) {
    CHECK(cuCtxSetCurrent(context));
    while (!is_over) spin(stream, 1, 200 * US);
    return NULL;
}

static void *launch_some(void *stream) {
    CHECK(cuCtxSetCurrent(context));
    spin(stream, 100, 50 * US);
    return NULL;
}

static pthread_t start(void *(*body)(void *), CUstream stream) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, stream));
    return thread;
}

static void capture(void) {
    CUstream stream = new_stream();
    pthread_t other = start(keep_launching, new_stream());
    CUgraph graph;
    CUgraphExec executable;
    size_t nodes;
    /* Leaves work in flight, for the meter to be curious about during the capture. */
    spin(stream, 300, 100 * US);
    CHECK(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    for (int part = 0; part < 100; part++) {
        spin(stream, 100, US);
        usleep(2000);
    }
    CHECK(cuStreamEndCapture(stream, &graph));
    is_over = 1;
    CHECK(pthread_join(other, NULL));
    CHECK(cuGraphGetNodes(graph, NULL, &nodes));
    CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(cuGraphLaunch(executable, stream));
    printf("%zu nodes\n", nodes);
}

/* Says when both captures are gone, and launches once its input has ended. */
static void abandoned_captures(void) {
    CUstream stream = new_stream();
    CUcontext own;
    CHECK(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    CHECK(cuStreamDestroy_v2(stream));
    CHECK(cuCtxCreate_v2(&own, 0, 0));
    CHECK(cuStreamBeginCapture_v2(new_stream(), CU_STREAM_CAPTURE_MODE_RELAXED));
    CHECK(cuCtxDestroy_v2(own));
    puts("abandoned");
    fflush(stdout);
    getchar();
    spin(new_stream(), 100, US);
}

static void fault(void) {
    CUstream stream = new_stream();
    uint64_t ns = MS;
    spin(stream, 50, ns);
    CHECK(launch(kernels.fault, stream, NULL));
    int waited = cuStreamSynchronize(stream);
    usleep(100000);
    printf("%d %d\n", waited, launch(kernels.spin, stream, (void *[]){&ns}));
    exit(0);
}

static void streams(void) {
    for (int round = 0; round < 200; round++) {
        CUstream stream = new_stream();
        spin(stream, 1 + round % 20, 100 * US);
        CHECK(cuStreamDestroy_v2(stream));
    }
}

static void contexts(void) {
    for (int round = 0; round < 30; round++) {
        CUcontext own;
        if (round % 2)
            CHECK(cuCtxCreate_v2(&own, 0, 0));
        else
            own = open_gpu(0);
        kernels = load_kernels();
        spin(new_stream(), 20, 200 * US);
        spin(NULL, 20, 200 * US);
        CHECK(round % 2 ? cuCtxDestroy_v2(own) : cuDevicePrimaryCtxReset_v2(0));
        usleep(5000);
    }
    open_gpu(0);
}

static void exit_in_flight(void) {
    start(keep_launching, new_stream());
    spin(new_stream(), 100, MS);
    exit(0);
}

static void threads(void) {
    CUstream shared = new_stream();
    for (int round = 0; round < 10; round++) {
        pthread_t running[] = {start(launch_some, shared), start(launch_some, shared),
                               start(launch_some, CU_STREAM_PER_THREAD)};
        for (int index = 0; index < 3; index++) CHECK(pthread_join(running[index], NULL));
    }
}

static void pairs(void) {
    CUstream first = new_stream(), second = new_stream();
    for (int step = 0; step < 2000; step++) {
        meet(first, step);
        meet(second, step);
    }
}

static void late_peer(void) {
    CUstream stuck = new_stream();
    meet(stuck, 1);
    spin(stuck, 900, 100 * US);
    meet(new_stream(), 1);
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {{"capture", capture},   {"fault", fault},         {"streams", streams},
                 {"contexts", contexts}, {"exit", exit_in_flight}, {"threads", threads},
                 {"pairs", pairs},       {"late_peer", late_peer}, {"abandoned", abandoned_captures}};
    EXPECT(argc, 2);
    context = open_gpu(0);
    kernels = load_kernels();
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++) {
        if (!strcmp(argv[1], cases[index].name)) {
            cases[index].run();
            CHECK(cuCtxSynchronize());
            return 0;
        }
    }
    return 2;
}
