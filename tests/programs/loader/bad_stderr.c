/* Is refused memory while a write to stderr would raise a signal, and checks that nothing else changed.
 *
 *   pipe | file | terminal      What is wrong with stderr.
 *   none | thread | process     For whom the program has that signal blocked and pending already.
 */
#define _GNU_SOURCE
#include "mini_cuda.h"
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

/* Returns in a background job of a new terminal that stops those that write. */
static int background_terminal(void) {
    int status, master = posix_openpt(O_RDWR | O_NOCTTY);
    CHECK(grantpt(master) || unlockpt(master));
    if (fork()) {
        wait(&status);
        exit(status != 0);
    }
    setsid();
    int terminal = open(ptsname(master), O_RDWR);
    struct termios modes;
    CHECK(tcgetattr(terminal, &modes));
    modes.c_lflag |= TOSTOP;
    CHECK(tcsetattr(terminal, TCSANOW, &modes));
    pid_t job = fork();
    if (job) {
        waitpid(job, &status, WUNTRACED);
        if (WIFSTOPPED(status)) kill(job, SIGKILL);
        exit(status != 0);
    }
    CHECK(setpgid(0, 0));
    return terminal;
}

int main(int count, char **words) {
    EXPECT(count, 3);
    int bad, ends[2], number, good = dup(STDERR_FILENO);
    if (!strcmp(words[1], "terminal")) {
        bad = background_terminal(), number = SIGTTOU;
    } else if (!strcmp(words[1], "pipe")) {
        CHECK(pipe(ends) || close(ends[0]));
        bad = ends[1], number = SIGPIPE;
    } else {
        bad = fileno(tmpfile()), number = SIGXFSZ;
        lseek(bad, MIB, SEEK_SET);
    }
    open_gpu(0);
    if (number == SIGXFSZ) CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, MIB}));

    sigset_t only, mask;
    int is_pending = strcmp(words[2], "none") != 0;
    sigemptyset(&only);
    sigaddset(&only, number);
    signal(number, SIG_DFL);
    sigprocmask(is_pending ? SIG_BLOCK : SIG_UNBLOCK, &only, NULL);
    if (is_pending) CHECK(strcmp(words[2], "thread") ? kill(getpid(), number) : raise(number));

    CUdeviceptr block;
    dup2(bad, STDERR_FILENO);
    int status = cuMemAlloc_v2(&block, 4096 * MIB), error = errno;
    dup2(good, STDERR_FILENO);
    EXPECT(status, CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT(error == EPIPE || error == EFBIG, 0);
    sigprocmask(SIG_BLOCK, NULL, &mask);
    EXPECT(sigismember(&mask, number), is_pending);
    int arrivals = 0;
    while (sigtimedwait(&only, NULL, &(struct timespec){0, 0}) == number) arrivals++;
    EXPECT(arrivals, is_pending);
    return 0;
}
