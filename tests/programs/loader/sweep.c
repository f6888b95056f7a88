/* Asks both resolvers for every name on stdin, at each version in the arguments, with each flag.
 * Prints each change of answer: status, outcome, the export found, and the file that holds it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int count, char **arguments) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) return fprintf(stderr, "%s\n", dlerror());
    int (*first)(const char *, void **, int, uint64_t) = dlsym(driver, "cuGetProcAddress");
    int (*second)(const char *, void **, int, uint64_t, int *) = dlsym(driver, "cuGetProcAddress_v2");
    static char untouched;
    char name[200];
    while (scanf("%199s", name) == 1) {
        for (int way = 0; way < 8; way++) {
            int flags = way / 2, last_status = -1, last_outcome = -1;
            void *last_found = NULL;
            for (int index = 1; index < count; index++) {
                int version = atoi(arguments[index]), outcome = -1;
                void *found = &untouched;
                int status = way % 2 ? second(name, &found, version, flags, &outcome)
                                     : first(name, &found, version, flags);
                if (status == last_status && outcome == last_outcome && found == last_found) continue;
                last_status = status, last_outcome = outcome, last_found = found;
                Dl_info place = {.dli_sname = found ? "untouched" : "null", .dli_fname = "/"};
                if (found && found != &untouched) dladdr(found, &place);
                printf("%s resolver=%d flags=%d version=%d status=%d outcome=%d %s %s\n", name,
                       way % 2 + 1, flags, version, status, outcome,
                       place.dli_sname ? place.dli_sname : "unnamed", strrchr(place.dli_fname, '/'));
            }
        }
    }
    return 0;
}
