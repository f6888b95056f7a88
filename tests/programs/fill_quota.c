/* fill_quota PATH SIZE_BYTES...
 *
 * Takes memory from GPU 0 by one path, asking for the sizes in rotation, until it is refused. Then
 * it prints `status=2 granted=BYTES requests=COUNT refused=BYTES` and holds the memory until its
 * input closes, so that true use can be read from outside. With no arguments it lists the paths.
 *
 * Managed memory need never be refused, so it gives up with status 0 at twice the GPU's size.
 */
#include "memory_paths.h"

int main(int count, char **words) {
    if (count == 1) {
        for (const struct path *path = PATHS; path->name; path++) puts(path->name);
        return 0;
    }
    const struct path *path = path_named(words[1]);
    size_t sizes[count], size_count = 0;
    for (char *end; size_count + 2 < (size_t)count; size_count++) {
        const char *word = words[size_count + 2];
        sizes[size_count] = strtoull(word, &end, 10);
        if (*end || *word == '-' || !sizes[size_count]) {
            fprintf(stderr, "%s is not a number of bytes above 0\n", word);
            return 2;
        }
    }
    if (!size_count) {
        fputs("usage: fill_quota PATH SIZE_BYTES...\n", stderr);
        return 2;
    }

    size_t total_bytes, granted_bytes = 0, requests = 0;
    open_gpu(0);
    CHECK(cuDeviceTotalMem_v2(&total_bytes, 0));
    int status = 0;
    struct piece piece = {0};
    while (!status && granted_bytes / 2 <= total_bytes) {
        piece = (struct piece){.bytes = sizes[requests++ % size_count]};
        if (!(status = path->take(&piece))) granted_bytes += piece.bytes;
    }
    CHECK(cuCtxSynchronize());
    printf("status=%d granted=%zu requests=%zu refused=%zu\n", status, granted_bytes, requests,
           status ? piece.bytes : 0);
    fflush(stdout);
    while (getchar() != EOF) {}
    return 0;
}
