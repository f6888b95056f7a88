/* One process of the chaos run. It allocates, launches, captures and forks at random, and exits with
 * status 1 at any answer that neither its quota nor an injected failure explains.
 *
 * usage: worker BOARD_FILE SEED MODEL_MIB MAX_REST_MS
 *
 * A model is a block that it keeps for life, and checks and rewrites at every step. With rests, it
 * works in bursts and only polls between them.
 */
#define _GNU_SOURCE
#include "compute/kernels.h"
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { NOT_INITIALIZED = 3, INJECTED = 999 };

/* A call that failed by injection had no effect, so it is made again. */
#define TRY(call) ({ int status_; while ((status_ = (call)) == INJECTED) usleep(100); status_; })
#undef CHECK
#define CHECK(call) EXPECT(TRY(call), 0)
#include "memory_paths.h"

DRIVER(cu_graph_nodes, cuGraphGetNodes, Handle, void **, size_t *);
DRIVER(cu_copy_in, cuMemcpyHtoD_v2, CUdeviceptr, const void *, size_t);
DRIVER(cu_copy_out, cuMemcpyDtoH_v2, void *, CUdeviceptr, size_t);

/* tests/chaos/worker.rs has the same words. They are mapped, so they outlast every descriptor. */
enum order { ROAM, CLOSE_DESCRIPTORS, EXIT, SATURATE, FILL };
static struct {
    _Atomic uint64_t order, obeyed, steps, allocations, refusals, captures, forks, tried_bytes, finished_bytes;
} *board;

static Kernels kernels;
static CUstream stream;

static unsigned below(unsigned bound) { return (unsigned)random() % bound; }

/* Counts a request, and says whether it was granted. */
static int is_granted(int status) {
    if (status != CUDA_ERROR_OUT_OF_MEMORY) EXPECT(status, 0);
    ++*(status ? &board->refusals : &board->allocations);
    return !status;
}

/* What a pool, a graph or a module takes is known only afterwards, so a request for one may reach
 * the card before it is refused. The judge is told how much is being tried that way. */
static void try_unmeasured(size_t bytes) { board->tried_bytes += bytes + 32 * MIB; }
static void finish_unmeasured(void) { board->finished_bytes = board->tried_bytes; }

static void launch(unsigned count, uint64_t ns) {
    /* The grid tells the lengths apart, as it does for real kernels. */
    while (count--)
        CHECK(cuLaunchKernel(kernels.spin, ns / US, 1, 1, 32, 1, 1, 0, stream, (void *[]){&ns}, NULL));
}

static struct holding {
    const struct path *path;
    struct piece piece;
} holdings[8];

static void give_back(struct holding *it) {
    if (it->path) CHECK(it->path->give(&it->piece));
    it->path = NULL;
}

static void give_all_back(void) {
    for (size_t index = 0; index < sizeof holdings / sizeof *holdings; index++) give_back(&holdings[index]);
}

static void allocate(void) {
    static const char *const names[] = {"plain", "plain", "pitched", "array", "pool-default", "vmm"};
    struct holding *it = &holdings[below(sizeof holdings / sizeof *holdings)];
    const struct path *path = path_named(names[below(sizeof names / sizeof *names)]);
    give_back(it);
    it->piece.bytes = below(4) ? (1 + below(400)) * MIB : 1 + below(MIB);
    if (path->take == take_async) try_unmeasured(it->piece.bytes);
    /* Whether a small piece needs a new page is the same kind of question. */
    else if (it->piece.bytes <= MIB) board->tried_bytes += PAGE;
    if (is_granted(TRY(path->take(&it->piece)))) it->path = path;
    else if (path->take == take_async) CHECK(cuStreamSynchronize(stream));
    finish_unmeasured();
}

static void capture(void) {
    unsigned launches = 1 + below(10), allocates = below(2);
    Handle graph, executable, block;
    size_t nodes, bytes = (1 + below(200)) * MIB;
    CHECK(cu_begin_capture(stream, 0));
    allocates = allocates && is_granted(TRY(cu_alloc_async(&block, bytes, stream)));
    launch(launches, 50 * US);
    if (allocates) CHECK(cu_free_async(block, stream));
    CHECK(cu_end_capture(stream, &graph));
    CHECK(cu_graph_nodes(graph, NULL, &nodes));
    EXPECT(nodes, launches + 2 * allocates);
    board->captures++;
    try_unmeasured(allocates * bytes);
    if (is_granted(TRY(cu_instantiate(&executable, graph, 0)))) {
        is_granted(TRY(cu_graph_launch(executable, stream)));
        CHECK(cuStreamSynchronize(stream));
        CHECK(cu_exec_destroy(executable));
    }
    CHECK(cu_graph_destroy(graph));
    CHECK(cu_graph_trim(0));
    finish_unmeasured();
}

/* The child lingers, so that it often outlives its parent. Its end is checked before the next. */
static void fork_child(void) {
    static pid_t child;
    int status;
    if (child) {
        if (!waitpid(child, &status, WNOHANG)) return;
        EXPECT(status, 0);
    }
    board->forks++;
    if ((child = fork())) {
        EXPECT(child > 0, 1);
        return;
    }
    alarm(60);
    EXPECT(TRY(cuInit(0)), NOT_INITIALIZED);
    EXPECT(TRY(cuStreamSynchronize(stream)), NOT_INITIALIZED);
    usleep(below(200) * 1000);
    exit(0);
}

/* Opened since the descriptors were closed. Nobody else may close it. */
static int own_descriptor;

static void close_descriptors(void) {
    char log[PATH_MAX] = "";
    EXPECT(readlink("/proc/self/fd/2", log, sizeof log - 1) > 0, 1);
    EXPECT(syscall(SYS_close_range, 0, ~0U, 0), 0);
    usleep(below(2000));
    /* The lowest numbers may be in another thread's brief use, so these are asked for by number. */
    int reopened = fcntl(open(log, O_WRONLY | O_APPEND), F_DUPFD, 100);
    for (int standard = 0; standard < 3; standard++)
        if (fcntl(standard, F_GETFL) < 0 || standard == 2) dup2(reopened, standard);
    own_descriptor = open("/dev/null", O_RDONLY);
}

static CUdeviceptr model;
static size_t model_bytes;
static unsigned max_rest_ms;

static void use_model(void) {
    static uint64_t written[3];
    size_t offsets[] = {0, model_bytes / 2, model_bytes - sizeof *written};
    for (int place = 0; model && place < 3; place++) {
        uint64_t found;
        CHECK(cu_copy_out(&found, model + offsets[place], sizeof found));
        if (written[place]) EXPECT(found, written[place]);
        written[place] = 1 + random();
        CHECK(cu_copy_in(model + offsets[place], &written[place], sizeof *written));
    }
}

/* It may be swapped out meanwhile, so it forks, closes its descriptors and exits in that state too. */
static void rest(void) {
    size_t free_bytes, total_bytes;
    for (unsigned polls = below(max_rest_ms / 10); polls && board->order == ROAM; polls--) {
        usleep(10000);
        CHECK(cuMemGetInfo_v2(&free_bytes, &total_bytes));
        if (!below(20)) fork_child();
    }
}

static void roam(void) {
    unsigned dice = below(100);
    use_model();
    launch(1 + below(4), below(2) ? 100 * US : MS);
    if (dice < 40) allocate();
    else if (dice < 50) capture();
    else if (dice < 52) fork_child();
    else if (dice < 60) CHECK(cuStreamSynchronize(stream));
    else if (dice < 70) usleep(below(20000));
    else if (dice < 85 && max_rest_ms) rest();
}

/* Takes all that the tenant can still have, to the last page. */
static void fill(void) {
    static CUdeviceptr blocks[256];
    size_t count = 0;
    CHECK(cuCtxSynchronize());
    for (size_t bytes = 1024 * MIB; bytes >= PAGE; bytes /= 2)
        while (is_granted(TRY(cuMemAlloc_v2(&blocks[count], bytes)))) count++;
    for (board->obeyed = FILL; board->order == FILL; board->steps++) usleep(10000);
    while (count--) CHECK(cuMemFree_v2(blocks[count]));
}

/* Siblings may have taken the room for a context, or for its code, until they next free something. */
static void start(void) {
    CUcontext context;
    CUmodule module;
    CHECK(cuInit(0));
    for (; !is_granted(TRY(cuDevicePrimaryCtxRetain(&context, 0))); board->steps++) usleep(20000);
    CHECK(cuCtxSetCurrent(context));
    try_unmeasured(0);
    for (; !is_granted(TRY(cuModuleLoadData(&module, KERNELS_PTX))); board->steps++) usleep(20000);
    while (!is_granted(TRY(cuModuleGetFunction(&kernels.spin, module, "gpufrac_spin")))) usleep(20000);
    finish_unmeasured();
    stream = own_stream();
    for (; model_bytes && !is_granted(TRY(cuMemAlloc_v2(&model, model_bytes))); board->steps++) usleep(20000);
}

int main(int argc, char **argv) {
    EXPECT(argc, 5);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    int file = open(argv[1], O_RDWR);
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    EXPECT(board != MAP_FAILED && !close(file), 1);
    srandom(strtoul(argv[2], NULL, 10));
    model_bytes = strtoul(argv[3], NULL, 10) * MIB;
    max_rest_ms = strtoul(argv[4], NULL, 10);
    for (start();; board->steps++) {
        uint64_t order = board->order;
        EXPECT(fcntl(own_descriptor, F_GETFL) >= 0, 1);
        switch (order) {
        case CLOSE_DESCRIPTORS:
            close_descriptors();
            atomic_compare_exchange_strong(&board->order, &order, ROAM);
            break;
        case EXIT:
            if (!max_rest_ms) launch(20, MS);
            board->obeyed = EXIT;
            exit(0);
        case SATURATE:
            give_all_back();
            use_model();
            launch(1, MS);
            /* A full queue would hold up every swap-out for a second. */
            if (model) CHECK(cuStreamSynchronize(stream));
            break;
        case FILL:
            fill();
            break;
        default:
            roam();
        }
        board->obeyed = order;
    }
}
