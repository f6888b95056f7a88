/* Makes the driver calls that a test asks for, a line at a time. Each answer is a line of numbers,
 * the first of them a status.
 *
 *   cuNAME ARG... | nvmlNAME ARG...   Any function of integers and pointers. An argument is a number,
 *                                     'text, or [a,b,c]: a buffer of 64-bit words, printed afterwards.
 *   take PATH BYTES, give PIECE       See memory_paths.h.
 *   deep BYTES                        Launches a new kernel with that much local memory a thread.
 *   launch FUNCTION STREAM            cuLaunchKernel, which has too many arguments for a plain call.
 *   together THREADS FUNCTION         Threads launch it at once. Counts those that fail.
 *   churn PATH THREADS ROUNDS         Threads take and give back memory of mixed sizes.
 *   race PATH BYTES ROUNDS FILE       With one other process: both ask at once. Counts wrong rounds.
 *   repeat COUNT COMMAND              Answers as the last run does.
 *   apart COMMAND                     Runs it in a new thread, which has no context.
 *   spin NANOSECONDS                  Launches a kernel that runs for that long.
 *   open_ipc WORD...                  Opens the IPC handle that those eight words make.
 *   setenv NAME VALUE, close DESCRIPTOR
 *   fork exit | stay | serve          The child exits; or lives until input closes; or takes over
 *                                     the input until `quit`.
 */
#define _GNU_SOURCE
#include "memory_paths.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_ARGUMENTS = 10, BUFFER_WORDS = 64, MAX_PIECES = 1 << 16, LIVE_PER_THREAD = 64 };

struct ipc_handle { Handle words[8]; };
DRIVER(cu_open_ipc, cuIpcOpenMemHandle_v2, Handle *, struct ipc_handle, unsigned);
DRIVER(cu_current, cuCtxGetCurrent, CUcontext *);

static char answer[4096];
#define SAY(...) snprintf(answer + strlen(answer), sizeof answer - strlen(answer), __VA_ARGS__)

static Handle number(const char *word) { return strtoull(word, NULL, 0); }

static void call(char **words) {
    typedef int Function(Handle, Handle, Handle, Handle, Handle, Handle, Handle, Handle, Handle, Handle);
    void *library = dlopen(*words[0] == 'n' ? "libnvidia-ml.so.1" : "libcuda.so.1", RTLD_NOW);
    Function *function = (Function *)dlsym(library, words[0]);
    EXPECT(function != NULL, 1);
    Handle it[MAX_ARGUMENTS] = {0}, buffers[MAX_ARGUMENTS][BUFFER_WORDS] = {{0}};
    int lengths[MAX_ARGUMENTS] = {0};
    for (int index = 0; words[index + 1]; index++) {
        char *word = words[index + 1];
        it[index] = *word == '[' ? (Handle)buffers[index] : *word == '\'' ? (Handle)(word + 1) : number(word);
        if (*word == '[')
            while (*word != ']') buffers[index][lengths[index]++] = strtoull(word + 1, &word, 0);
    }
    SAY("%d", function(it[0], it[1], it[2], it[3], it[4], it[5], it[6], it[7], it[8], it[9]));
    for (int index = 0; index < MAX_ARGUMENTS; index++)
        for (int word = 0; word < lengths[index]; word++) SAY(" %llu", buffers[index][word]);
}

/* To the simulated driver, a kernel of this name runs for as long as its parameter says. */
static int launch(size_t local_bytes, Handle duration_ns) {
    char text[256];
    snprintf(text, sizeof text,
             ".version 7.0\n.target sm_52\n.address_size 64\n"
             ".visible .entry gpufrac_spin(.param .u64 ns) {\n  .local .align 8 .b8 depot[%zu];\n  ret;\n}\n",
             local_bytes);
    CUmodule module;
    CUfunction function;
    CHECK(cuModuleLoadData(&module, text));
    CHECK(cuModuleGetFunction(&function, module, "gpufrac_spin"));
    return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&duration_ns}, NULL);
}

static int open_ipc(char **words) {
    struct ipc_handle handle;
    Handle address;
    for (int index = 0; index < 8; index++) handle.words[index] = number(words[index]);
    return cu_open_ipc(&address, handle, 1);
}

struct churn { const struct path *path; CUcontext context; size_t rounds; unsigned seed; };

static void *churn_thread(void *argument) {
    struct churn *job = argument;
    struct piece live[LIVE_PER_THREAD] = {{0}};
    CHECK(cuCtxSetCurrent(job->context));
    for (size_t round = 0; round < job->rounds + LIVE_PER_THREAD; round++) {
        struct piece *piece = &live[round % LIVE_PER_THREAD];
        int is_async = job->path->give == give_async;
        if (piece->bytes) CHECK(is_async ? cu_free_async(piece->handle, own_stream()) : job->path->give(piece));
        piece->bytes = round < job->rounds ? 1 + (size_t)rand_r(&job->seed) % (512u << rand_r(&job->seed) % 15) : 0;
        if (piece->bytes) CHECK(job->path->take(piece));
    }
    return NULL;
}

static void churn(const struct path *path, unsigned count, size_t rounds) {
    pthread_t threads[count];
    struct churn jobs[count];
    for (unsigned index = 0; index < count; index++) {
        jobs[index] = (struct churn){path, NULL, rounds, index};
        CHECK(cu_current(&jobs[index].context));
        CHECK(pthread_create(&threads[index], NULL, churn_thread, &jobs[index]));
    }
    for (unsigned index = 0; index < count; index++) CHECK(pthread_join(threads[index], NULL));
}

struct together { CUcontext context; CUfunction function; pthread_barrier_t barrier; _Atomic int failures; };

static void *together_thread(void *argument) {
    struct together *job = argument;
    CHECK(cuCtxSetCurrent(job->context));
    CUstream stream = own_stream();
    pthread_barrier_wait(&job->barrier);
    job->failures += cuLaunchKernel(job->function, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL) != 0;
    return NULL;
}

static int together(unsigned count, CUfunction function) {
    pthread_t threads[count];
    struct together job = {.function = function};
    CHECK(cu_current(&job.context));
    CHECK(pthread_barrier_init(&job.barrier, NULL, count));
    for (unsigned index = 0; index < count; index++) CHECK(pthread_create(&threads[index], NULL, together_thread, &job));
    for (unsigned index = 0; index < count; index++) CHECK(pthread_join(threads[index], NULL));
    return job.failures;
}

/* Spins at first, so that on two cores both really leave together. */
static void meet(_Atomic size_t *arrivals, size_t *meetings) {
    ++*arrivals;
    ++*meetings;
    for (int spins = 0; *arrivals < 2 * *meetings; spins++)
        if (spins > 20000) usleep(20);
}

static size_t race(const struct path *path, size_t bytes, size_t rounds, const char *file) {
    int descriptor = open(file, O_RDWR | O_CREAT, 0600);
    CHECK(ftruncate(descriptor, 4096));
    _Atomic size_t *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    size_t meetings = 0, wrong_rounds = 0, earlier_wins = 0;
    for (size_t round = 0; round < rounds; round++) {
        struct piece piece = {.bytes = bytes};
        size_t free_bytes, total_bytes;
        meet(&shared[0], &meetings);
        int status = path->take(&piece);
        if (status) EXPECT(status, CUDA_ERROR_OUT_OF_MEMORY);
        shared[1] += !status;
        meet(&shared[0], &meetings);
        wrong_rounds += shared[1] != earlier_wins + 1;
        earlier_wins = shared[1];
        if (!status) CHECK(path->give(&piece));
        CHECK(cuMemGetInfo_v2(&free_bytes, &total_bytes));
    }
    return wrong_rounds;
}

static void serve(void);

static void split(const char *role) {
    pid_t child = fork();
    if (child) {
        int status = 0;
        if (strcmp(role, "stay")) waitpid(child, &status, 0);
        SAY("%d %d", status, child);
        return;
    }
    if (!strcmp(role, "stay")) poll(&(struct pollfd){.fd = STDIN_FILENO}, 1, 60000);
    if (!strcmp(role, "serve")) {
        printf("0 %d\n", getpid());
        serve();
    }
    exit(0);
}

static void *run(void *argument) {
    static struct piece pieces[MAX_PIECES];
    static const struct path *paths[MAX_PIECES];
    static size_t taken;
    char **words = argument;
    pthread_t thread;
    *answer = 0;
#define IS(name) !strcmp(words[0], name)
    if (IS("take")) {
        pieces[taken].bytes = number(words[2]);
        paths[taken] = path_named(words[1]);
        int status = paths[taken]->take(&pieces[taken]);
        SAY("%d %zu %llu", status, taken, pieces[taken].handle);
        taken += !status;
    } else if (IS("give")) {
        SAY("%d", paths[number(words[1])]->give(&pieces[number(words[1])]));
    } else if (IS("deep")) {
        SAY("%d", launch(number(words[1]), 1000));
    } else if (IS("launch")) {
        SAY("%d", cuLaunchKernel((CUfunction)number(words[1]), 1, 1, 1, 1, 1, 1, 0, (CUstream)number(words[2]), NULL, NULL));
    } else if (IS("together")) {
        SAY("%d", together((unsigned)number(words[1]), (CUfunction)number(words[2])));
    } else if (IS("spin")) {
        SAY("%d", launch(8, number(words[1])));
    } else if (IS("open_ipc")) {
        SAY("%d", open_ipc(words + 1));
    } else if (IS("close")) {
        SAY("%d", close((int)number(words[1])));
    } else if (IS("churn")) {
        churn(path_named(words[1]), (unsigned)number(words[2]), number(words[3]));
        SAY("0");
    } else if (IS("race")) {
        SAY("0 %zu", race(path_named(words[1]), number(words[2]), number(words[3]), words[4]));
    } else if (IS("repeat")) {
        for (Handle left = number(words[1]); left; left--) run(words + 2);
    } else if (IS("apart")) {
        CHECK(pthread_create(&thread, NULL, run, words + 1));
        CHECK(pthread_join(thread, NULL));
    } else if (IS("setenv")) {
        SAY("%d", setenv(words[1], words[2], 1));
    } else if (IS("fork")) {
        split(words[1]);
    } else {
        call(words);
    }
    return NULL;
}

static void serve(void) {
    char line[1024];
    while (fgets(line, sizeof line, stdin) && strcmp(line, "quit\n")) {
        char *words[MAX_ARGUMENTS + 5] = {strtok(line, " \n")};
        for (int index = 0; words[index]; index++) words[index + 1] = strtok(NULL, " \n");
        run(words);
        puts(answer);
    }
}

int main(void) {
    setlinebuf(stdout);
    serve();
    return 0;
}
