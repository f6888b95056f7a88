/* The few driver declarations that the test programs share, so that they need no CUDA toolkit. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef unsigned long long CUdeviceptr;
typedef struct context *CUcontext;
typedef struct stream *CUstream;
typedef struct module *CUmodule;
typedef struct function *CUfunction;

enum { CUDA_ERROR_OUT_OF_MEMORY = 2 };

int cuInit(unsigned flags);
int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *outcome);
int cuDeviceTotalMem_v2(size_t *bytes, int device);
int cuDevicePrimaryCtxRetain(CUcontext *context, int device);
int cuCtxSetCurrent(CUcontext context);
int cuCtxSynchronize(void);
int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes);
int cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes);
int cuMemFree_v2(CUdeviceptr pointer);
int cuModuleLoadData(CUmodule *module, const void *image);
int cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name);
int cuStreamCreate(CUstream *stream, unsigned flags);
int cuStreamSynchronize(CUstream stream);
int cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   CUstream stream, void **parameters, void **extra);

#define MIB ((size_t)1 << 20)

/* Ends the program unless `call` gives `wanted`. */
#define EXPECT(call, wanted)                                                             \
    do {                                                                                 \
        long long got_ = (long long)(call), wanted_ = (long long)(wanted);               \
        if (got_ != wanted_) {                                                           \
            fprintf(stderr, "%s:%d: %s gave %lld, not %lld\n", __FILE__, __LINE__, #call, \
                    got_, wanted_);                                                      \
            exit(1);                                                                     \
        }                                                                                \
    } while (0)
#define CHECK(call) EXPECT(call, 0)

static inline CUcontext open_gpu(int device) {
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxSetCurrent(context));
    return context;
}
