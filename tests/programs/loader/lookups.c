/* Looks names up in every way, and prints what each lookup and the dlerror after it say.
 * Usage: lookups LIBRARY NAME... */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW | RTLD_GLOBAL);
    if (!library) return fprintf(stderr, "%s\n", dlerror());
    void *handles[] = {RTLD_DEFAULT, RTLD_NEXT, library, dlopen(NULL, RTLD_NOW)};
    for (int name = 2; name < count; name++) {
        for (int handle = 0; handle < 4; handle++) {
            /* An old error, which a lookup that succeeds must clear. */
            dlopen("/no/such/library", RTLD_NOW);
            void *found = dlsym(handles[handle], arguments[name]);
            const char *error = dlerror();
            /* The message starts with the path of whoever asked. */
            printf("%s %d %s: %s\n", arguments[name], handle, found ? "found" : "absent",
                   error ? strchr(error, ':') : "no error");
        }
    }
    void (*chain)(void) = dlsym(RTLD_DEFAULT, "chain");
    for (int round = 0; chain && round < 3; round++) chain();
    return 0;
}
