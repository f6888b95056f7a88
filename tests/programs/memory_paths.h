/* Every way of taking device memory through the driver API, and of giving it back. */
#pragma once
#include "mini_cuda.h"
#include <string.h>

typedef unsigned long long Handle;
struct location { int type, id; };
struct array_shape { size_t width, height; unsigned format, channels; };
struct volume_shape { size_t width, height, depth; unsigned format, channels, flags; };
struct pool_properties { int kind, handle_types; struct location location; char rest[72]; };
struct memory_properties { int kind, handle_types; struct location location; char rest[16]; };
enum { PINNED = 1, ON_DEVICE = 1, ON_HOST_NUMA = 3, FLOATS = 0x20, ATTACH_GLOBAL = 1, STACK_LIMIT = 0 };
enum { NON_BLOCKING = 1, MULTIPROCESSORS = 16, THREADS_PER_MULTIPROCESSOR = 39 };
#define PAGE (2 * MIB)

/* Bound by symbol, under names of their own, so that they clash with no other declaration. */
#define DRIVER(name, symbol, ...) int name(__VA_ARGS__) __asm__(#symbol)
DRIVER(cu_device, cuCtxGetDevice, int *);
DRIVER(cu_attribute, cuDeviceGetAttribute, int *, int, int);
DRIVER(cu_alloc_pitch, cuMemAllocPitch_v2, Handle *, size_t *, size_t, size_t, unsigned);
DRIVER(cu_alloc_managed, cuMemAllocManaged, Handle *, size_t, unsigned);
DRIVER(cu_memset, cuMemsetD8_v2, Handle, unsigned char, size_t);
DRIVER(cu_array, cuArrayCreate_v2, Handle *, const struct array_shape *);
DRIVER(cu_volume, cuArray3DCreate_v2, Handle *, const struct volume_shape *);
DRIVER(cu_array_destroy, cuArrayDestroy, Handle);
DRIVER(cu_mipmap, cuMipmappedArrayCreate, Handle *, const struct volume_shape *, unsigned);
DRIVER(cu_mipmap_destroy, cuMipmappedArrayDestroy, Handle);
DRIVER(cu_alloc_async, cuMemAllocAsync, Handle *, size_t, CUstream);
DRIVER(cu_alloc_async_per_thread, cuMemAllocAsync_ptsz, Handle *, size_t, CUstream);
DRIVER(cu_alloc_from_pool, cuMemAllocFromPoolAsync, Handle *, size_t, Handle, CUstream);
DRIVER(cu_free_async, cuMemFreeAsync, Handle, CUstream);
DRIVER(cu_pool, cuMemPoolCreate, Handle *, const struct pool_properties *);
DRIVER(cu_pool_destroy, cuMemPoolDestroy, Handle);
DRIVER(cu_create, cuMemCreate, Handle *, size_t, const struct memory_properties *, Handle);
DRIVER(cu_release, cuMemRelease, Handle);
DRIVER(cu_reserve, cuMemAddressReserve, Handle *, size_t, size_t, Handle, Handle);
DRIVER(cu_unreserve, cuMemAddressFree, Handle, size_t);
DRIVER(cu_map, cuMemMap, Handle, size_t, size_t, Handle, Handle);
DRIVER(cu_unmap, cuMemUnmap, Handle, size_t);
DRIVER(cu_begin_capture, cuStreamBeginCapture_v2, CUstream, int);
DRIVER(cu_end_capture, cuStreamEndCapture, CUstream, Handle *);
DRIVER(cu_instantiate, cuGraphInstantiateWithFlags, Handle *, Handle, Handle);
DRIVER(cu_graph_launch, cuGraphLaunch, Handle, CUstream);
DRIVER(cu_graph_destroy, cuGraphDestroy, Handle);
DRIVER(cu_exec_destroy, cuGraphExecDestroy, Handle);
DRIVER(cu_graph_trim, cuDeviceGraphMemTrim, int);
DRIVER(cu_module_unload, cuModuleUnload, CUmodule);
DRIVER(cu_library, cuLibraryLoadData, Handle *, const void *, void *, void *, unsigned, void *, void *, unsigned);
DRIVER(cu_library_global, cuLibraryGetGlobal, Handle *, size_t *, Handle, const char *);
DRIVER(cu_library_unload, cuLibraryUnload, Handle);
DRIVER(cu_context, cuCtxCreate_v2, CUcontext *, unsigned, int);
DRIVER(cu_context_pop, cuCtxPopCurrent_v2, CUcontext *);
DRIVER(cu_context_destroy, cuCtxDestroy_v2, CUcontext);
DRIVER(cu_limit, cuCtxGetLimit, size_t *, int);
DRIVER(cu_set_limit, cuCtxSetLimit, int, size_t);

/* What one request got. */
struct piece { Handle handle, owner; size_t bytes; };

static inline size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static inline int current_device(void) {
    int device;
    CHECK(cu_device(&device));
    return device;
}

static inline CUstream own_stream(void) {
    static __thread CUstream stream;
    if (!stream) CHECK(cuStreamCreate(&stream, NON_BLOCKING));
    return stream;
}

static int take_plain(struct piece *it) { return cuMemAlloc_v2(&it->handle, it->bytes); }
static int give_plain(struct piece *it) { return cuMemFree_v2(it->handle); }

/* Rows of 7700 bytes get a pitch of 8192, which is more than the next multiple of 256. */
static int take_pitched(struct piece *it) {
    size_t pitch, width = it->bytes < 8192 ? it->bytes : 7700;
    return cu_alloc_pitch(&it->handle, &pitch, width, round_up(it->bytes, 8192) / 8192, 4);
}

/* Touches it, so that the card loses it, but never beyond what the card has free. */
static int take_managed(struct piece *it) {
    size_t free_bytes, total_bytes;
    CHECK(cuMemGetInfo_v2(&free_bytes, &total_bytes));
    int status = cu_alloc_managed(&it->handle, it->bytes, ATTACH_GLOBAL);
    if (!status && free_bytes >= it->bytes) {
        CHECK(cu_memset(it->handle, 1, it->bytes));
        CHECK(cuCtxSynchronize());
    }
    return status;
}

/* The side of the smallest square or cube of 16-byte texels that holds `bytes`. */
static inline size_t side_for(size_t bytes, int dimensions) {
    size_t side = 1;
    while (side * side * (dimensions == 3 ? side : 1) * 16 < bytes) side++;
    return side;
}

static int take_array(struct piece *it) {
    size_t side = side_for(it->bytes, 2);
    return cu_array(&it->handle, &(struct array_shape){side, side, FLOATS, 4});
}

static int take_volume(struct piece *it) {
    size_t side = side_for(it->bytes, 3);
    return cu_volume(&it->handle, &(struct volume_shape){side, side, side, FLOATS, 4, 0});
}
static int give_array(struct piece *it) { return cu_array_destroy(it->handle); }

/* The smaller levels add a third. */
static int take_mipmap(struct piece *it) {
    size_t side = side_for(it->bytes / 4 * 3, 2);
    return cu_mipmap(&it->handle, &(struct volume_shape){side, side, 0, FLOATS, 4, 0}, side < 8 ? 1 : 4);
}
static int give_mipmap(struct piece *it) { return cu_mipmap_destroy(it->handle); }

static int take_async(struct piece *it) { return cu_alloc_async(&it->handle, it->bytes, own_stream()); }
static int take_per_thread(struct piece *it) { return cu_alloc_async_per_thread(&it->handle, it->bytes, NULL); }

static int give_async(struct piece *it) {
    int status = cu_free_async(it->handle, own_stream());
    return status ? status : cuCtxSynchronize();
}

static inline int new_pool(Handle *pool) {
    return cu_pool(pool, &(struct pool_properties){.kind = PINNED, .location = {ON_DEVICE, current_device()}});
}

static int take_from_pool(struct piece *it) {
    static __thread Handle pool;
    if (!pool) CHECK(new_pool(&pool));
    return cu_alloc_from_pool(&it->handle, it->bytes, pool, own_stream());
}

/* The pool is destroyed at once, which leaves it to its one block. */
static int take_from_dead_pool(struct piece *it) {
    Handle pool;
    CHECK(new_pool(&pool));
    int status = cu_alloc_from_pool(&it->handle, it->bytes, pool, own_stream());
    CHECK(cu_pool_destroy(pool));
    return status;
}

static int take_vmm(struct piece *it) {
    struct memory_properties properties = {.kind = PINNED, .location = {ON_DEVICE, current_device()}};
    return cu_create(&it->handle, round_up(it->bytes, PAGE), &properties, 0);
}
static int give_vmm(struct piece *it) { return cu_release(it->handle); }

/* The handle is released at once, which leaves the memory to its mapping. */
static int take_mapping(struct piece *it) {
    int status = take_vmm(it);
    if (status) return status;
    CHECK(cu_reserve(&it->owner, round_up(it->bytes, PAGE), 0, 0, 0));
    CHECK(cu_map(it->owner, round_up(it->bytes, PAGE), 0, it->handle, 0));
    return cu_release(it->handle);
}

static int give_mapping(struct piece *it) {
    int status = cu_unmap(it->owner, round_up(it->bytes, PAGE));
    return status ? status : cu_unreserve(it->owner, round_up(it->bytes, PAGE));
}

/* A graph of one captured allocation, which outlives the launch. */
static int take_graph(struct piece *it) {
    Handle graph;
    CHECK(cu_begin_capture(own_stream(), 0));
    int status = cu_alloc_async(&it->handle, it->bytes, own_stream());
    int ended = cu_end_capture(own_stream(), &graph);
    if (ended) return status ? status : ended;
    if (!status && !(status = cu_instantiate(&it->owner, graph, 0))) {
        if ((status = cu_graph_launch(it->owner, own_stream()))) CHECK(cu_exec_destroy(it->owner));
        CHECK(cuStreamSynchronize(own_stream()));
    }
    CHECK(cu_graph_destroy(graph));
    return status;
}

static int give_graph(struct piece *it) {
    CHECK(give_async(it));
    CHECK(cu_exec_destroy(it->owner));
    return cu_graph_trim(current_device());
}

/* A variable of `bytes`, and a kernel that uses it. */
static inline const char *ptx_with_table(size_t bytes) {
    static __thread char text[512];
    snprintf(text, sizeof text,
             ".version 7.0\n.target sm_52\n.address_size 64\n"
             ".visible .global .align 4 .b8 table[%zu];\n"
             ".visible .entry mark() {\n"
             "  .reg .b32 %%r<2>;\n  mov.u32 %%r1, 1;\n  st.global.u32 [table], %%r1;\n  ret;\n}\n",
             round_up(bytes, 4));
    return text;
}

DRIVER(cu_module_global, cuModuleGetGlobal_v2, Handle *, size_t *, CUmodule, const char *);

/* Asking for the variable defeats lazy loading. */
static int take_module(struct piece *it) {
    CUmodule module;
    size_t bytes;
    int status = cuModuleLoadData(&module, ptx_with_table(it->bytes));
    if (status) return status;
    it->handle = (Handle)module;
    if ((status = cu_module_global(&it->owner, &bytes, module, "table"))) CHECK(cu_module_unload(module));
    return status;
}
static int give_module(struct piece *it) { return cu_module_unload((CUmodule)it->handle); }

static int take_library(struct piece *it) {
    size_t bytes;
    int status = cu_library(&it->handle, ptx_with_table(it->bytes), NULL, NULL, 0, NULL, NULL, 0);
    if (status) return status;
    if ((status = cu_library_global(&it->owner, &bytes, it->handle, "table"))) CHECK(cu_library_unload(it->handle));
    return status;
}
static int give_library(struct piece *it) { return cu_library_unload(it->handle); }

/* A context has a size of its own, which replaces the one asked for. */
static int take_context(struct piece *it) {
    static size_t context_bytes;
    size_t before, after, total;
    CUcontext context;
    CHECK(cuMemGetInfo_v2(&before, &total));
    int status = cu_context(&context, 0, current_device());
    if (!status) {
        CHECK(cu_context_pop(&context));
        CHECK(cuMemGetInfo_v2(&after, &total));
        it->handle = (Handle)context;
        if (before > after) context_bytes = before - after;
    }
    if (context_bytes) it->bytes = context_bytes;
    return status;
}
static int give_context(struct piece *it) { return cu_context_destroy((CUcontext)it->handle); }

/* Grows every thread's stack, by enough to take `bytes` in all. */
static int take_stack(struct piece *it) {
    int multiprocessors, threads;
    size_t stack_bytes;
    CHECK(cu_attribute(&multiprocessors, MULTIPROCESSORS, current_device()));
    CHECK(cu_attribute(&threads, THREADS_PER_MULTIPROCESSOR, current_device()));
    CHECK(cu_limit(&stack_bytes, STACK_LIMIT));
    size_t all_threads = (size_t)multiprocessors * (size_t)threads;
    it->bytes = round_up(it->bytes, 16 * all_threads);
    it->handle = it->bytes / all_threads;
    return cu_set_limit(STACK_LIMIT, stack_bytes + it->handle);
}

static int give_stack(struct piece *it) {
    size_t stack_bytes;
    CHECK(cu_limit(&stack_bytes, STACK_LIMIT));
    return cu_set_limit(STACK_LIMIT, stack_bytes - it->handle);
}

static const struct path {
    const char *name;
    int (*take)(struct piece *), (*give)(struct piece *);
} PATHS[] = {
    {"plain", take_plain, give_plain},
    {"pitched", take_pitched, give_plain},
    {"managed", take_managed, give_plain},
    {"array", take_array, give_array},
    {"array-3d", take_volume, give_array},
    {"mipmap", take_mipmap, give_mipmap},
    {"pool-default", take_async, give_async},
    {"pool-per-thread", take_per_thread, give_async},
    {"pool-explicit", take_from_pool, give_async},
    {"pool-destroyed", take_from_dead_pool, give_async},
    {"vmm", take_vmm, give_vmm},
    {"vmm-released", take_mapping, give_mapping},
    {"graph", take_graph, give_graph},
    {"module", take_module, give_module},
    {"library", take_library, give_library},
    {"context", take_context, give_context},
    {"stack", take_stack, give_stack},
    {NULL, NULL, NULL},
};

static inline const struct path *path_named(const char *name) {
    for (const struct path *path = PATHS; path->name; path++)
        if (!strcmp(path->name, name)) return path;
    fprintf(stderr, "there is no path called %s\n", name);
    exit(2);
}
