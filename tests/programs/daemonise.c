/* Leaves behind a grandchild that has shed every tie that it can: parent, session, descriptors and
 * environment. That one lives until the file in the argument is removed. */
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc == 3) {
        puts("hidden");
        fflush(stdout);
        for (int descriptor = 0; descriptor < 1024; descriptor++) close(descriptor);
        while (access(argv[1], F_OK) == 0) usleep(20000);
    } else if (fork() == 0 && setsid() > 0 && fork() == 0) {
        char *no_environment[] = {NULL};
        execle(argv[0], argv[0], argv[1], "again", NULL, no_environment);
    }
}
