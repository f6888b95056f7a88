/* gpufrac.h: lets a program read its own limits and usage. SPDX-License-Identifier: Apache-2.0
 *
 * There is nothing to link (but -ldl before glibc 2.34), and the program runs with or without
 * libgpufrac.so preloaded. C99 or C++. */
#ifndef GPUFRAC_H
#define GPUFRAC_H

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum gpufrac_status {
    GPUFRAC_OK = 0,
    /* The shim isn't loaded, or nothing asks it for a tenant or a limit. */
    GPUFRAC_UNMANAGED = 1,
    /* CUDA isn't initialised yet, there is no such device, or this tenant may not use it. */
    GPUFRAC_NO_DEVICE = 2,
    /* A setting is bad or the table can't be read. A line on stderr says which. */
    GPUFRAC_FAILED = 3,
    /* The struct is null, or its size is too small to hold `size`. */
    GPUFRAC_INVALID_ARGUMENT = 4
};

enum gpufrac_priority { GPUFRAC_LOW = -1, GPUFRAC_NORMAL = 0, GPUFRAC_HIGH = 1 };

/* The limit that a request for memory met. Later versions may add causes. */
enum gpufrac_refusal {
    GPUFRAC_REFUSAL_UNKNOWN = 0,   /* The shim is too old to say. */
    GPUFRAC_REFUSAL_NONE = 1,      /* Nothing has been refused. */
    GPUFRAC_REFUSAL_QUOTA = 2,     /* The tenant's quota, which a subtenant shares with its parent. */
    GPUFRAC_REFUSAL_SUBTENANT = 3, /* The quota of a subtenant that this process is in. */
    GPUFRAC_REFUSAL_GRANTS = 4,    /* What the daemon's grants to others leave of the card. */
    GPUFRAC_REFUSAL_CARD = 5       /* The card is full, or too small. */
};

/* Where a quota was set. */
enum gpufrac_source {
    GPUFRAC_SOURCE_NONE = 0,
    GPUFRAC_SOURCE_GRANT = 1,
    GPUFRAC_SOURCE_FILE = 2, /* /etc/gpufrac/env */
    GPUFRAC_SOURCE_ENVIRONMENT = 3
};

/* One tenant on one GPU. New fields only ever go at the end. */
struct gpufrac_info {
    uint64_t size;          /* How much of this struct the shim knew. The rest is zero. */
    uint64_t card_bytes;    /* The whole GPU's memory. */
    uint64_t quota_bytes;   /* The size of the GPU that the tenant sees. */
    uint64_t used_bytes;    /* What all the tenant's processes hold, contexts included. */
    uint64_t process_bytes; /* This process's part of that. */
    uint64_t refusals;      /* Allocations refused to the tenant's living processes. */
    uint64_t gpu_time_ns;   /* Only rises. Its rate is the share received. */
    uint64_t throttled_ns;  /* Time that the tenant's launches have waited. */
    double share;           /* The part of the GPU's time that it is due; 0 if it isn't metered. */
    double limit;           /* The most that it may have; 1 if there is no ceiling. */
    int32_t priority;       /* An enum gpufrac_priority. */
    int32_t is_observing;   /* 1 if limits are only counted against, not enforced. */
    char tenant[136];       /* Its name: UTF-8, ending in a NUL. */

    int32_t is_swappable;       /* 1 if the tenant's memory may be moved to the host. */
    int32_t is_swapped_out;     /* 1 if this process's memory is there now. */
    uint64_t swapped_out_bytes; /* The part of used_bytes that is there now. */
    uint64_t swap_outs;         /* Times that one of the tenant's processes was swapped out, */
    uint64_t swap_ins;          /* and was swapped in. */
    uint64_t swap_time_ns;      /* Time that those swaps took, both ways. */

    /* The last request that this process was refused here, or would have been if is_observing. */
    int32_t refusal_cause;        /* An enum gpufrac_refusal. */
    int32_t refusal_source;       /* An enum gpufrac_source, if the cause is a quota. */
    uint64_t refusal_bytes;       /* What it asked for; 0 if only the driver knew. */
    uint64_t refusal_used_bytes;  /* What was held at the time, */
    uint64_t refusal_limit_bytes; /* of the most that the cause allowed. */
};

/* Describes this process's tenant on the GPU with CUDA ordinal `device`, and returns an
 * enum gpufrac_status. On any other than GPUFRAC_OK, `info` is all zero.
 *
 * Call it from any thread, after cuInit or the first runtime call. It reads files, so keep it out
 * of hot loops. Asking about a GPU creates no context and takes no share there. It
 * answers while the process is swapped out, and doesn't bring it back. */
static inline int gpufrac_query(int device, struct gpufrac_info *info) {
    int (*query)(int, void *, size_t);
    void *program, *found;
    if (!info) return GPUFRAC_INVALID_ARGUMENT;
    memset(info, 0, sizeof *info);
    if (!(program = dlopen(NULL, RTLD_LAZY))) return GPUFRAC_UNMANAGED;
    found = dlsym(program, "gpufrac_query_sized");
    dlclose(program);
    if (!found) return GPUFRAC_UNMANAGED;
    memcpy(&query, &found, sizeof query);
    return query(device, info, sizeof *info);
}

#endif
