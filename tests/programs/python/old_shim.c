/* Answers as a shim does whose struct ends with the tenant's name. GPU N has had N refusals. */
#include <gpufrac.h>

int gpufrac_query_sized(int device, void *out, size_t size) {
    struct gpufrac_info info = {.quota_bytes = 1000, .refusals = device, .tenant = "old"};
    info.size = offsetof(struct gpufrac_info, is_swappable);
    memset(out, 0, size);
    memcpy(out, &info, info.size);
    return GPUFRAC_OK;
}
