/* The simulator's kernels, loaded into the current context. */
#pragma once
#include "mini_cuda.h"

enum { CU_STREAM_NON_BLOCKING = 1, US = 1000, MS = 1000000 };

typedef struct {
    CUfunction spin, rendezvous, fault;
} Kernels;

static const char KERNELS_PTX[] =
    ".version 6.0\n.target sm_50\n.address_size 64\n"
    ".visible .entry gpufrac_spin(.param .u64 ns) { ret; }\n"
    ".visible .entry sim_rendezvous(.param .u64 id, .param .u64 parties, .param .u64 ns) { ret; }\n"
    ".visible .entry sim_fault() { ret; }\n";

static inline Kernels load_kernels(void) {
    CUmodule module;
    Kernels kernels;
    CHECK(cuModuleLoadData(&module, KERNELS_PTX));
    CHECK(cuModuleGetFunction(&kernels.spin, module, "gpufrac_spin"));
    CHECK(cuModuleGetFunction(&kernels.rendezvous, module, "sim_rendezvous"));
    CHECK(cuModuleGetFunction(&kernels.fault, module, "sim_fault"));
    return kernels;
}

static inline CUstream new_stream(void) {
    CUstream stream;
    CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}
