/* Makes a library of the header in kernel.h, named k, over a driver that only notes what it is asked. */
#include "kernel.h"

struct function {
    const char *symbol;
    unsigned most_lds_bytes;
};

/* Set by the test. */
int device, load_error, launch_error;
void (*on_launch)(const char *symbol, unsigned x, unsigned y, unsigned threads, unsigned lds, void *stream, void **);
void (*on_upload)(uint64_t destination, const void *source, size_t bytes);
/* Read by the test. */
int loads;

static int find(void *result, const char *symbol) {
    struct function *function = calloc(1, sizeof *function);
    function->symbol = symbol;
    memcpy(result, &function, sizeof function);
    return 0;
}

static int note(void *handle, unsigned x, unsigned y, unsigned threads, unsigned lds, void *stream, void **parameters) {
    const struct function *function = handle;
    if (lds > function->most_lds_bytes) return 1;
    on_launch(function->symbol, x, y, threads, lds, stream, parameters);
    return launch_error;
}

#define SHAPE unsigned x, unsigned y, unsigned z, unsigned threads, unsigned height, unsigned depth, unsigned lds
#define LAUNCH (z * height * depth != 1 || extra ? 1 : note(function, x, y, threads, lds, stream, parameters))

#ifdef CUDA_VERSION
CUresult cuCtxGetDevice(CUdevice *number) { return *number = device, 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *code) { return loads++, *module = NULL, load_error; }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { return find(function, name); }
CUresult cuStreamSynchronize(CUstream stream) { return 0; }

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    ((struct function *)function)->most_lds_bytes = value;
    return attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr destination, const void *source, size_t bytes, CUstream stream) {
    return on_upload(destination, source, bytes), 0;
}

CUresult cuLaunchKernel(CUfunction function, SHAPE, CUstream stream, void **parameters, void **extra) { return LAUNCH; }
#else
hipError_t hipGetDevice(int *number) { return *number = device, 0; }
hipError_t hipModuleLoadData(hipModule_t *module, const void *code) { return loads++, *module = NULL, load_error; }
hipError_t hipModuleUnload(hipModule_t module) { return 0; }
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    return find(function, name);
}

hipError_t hipStreamSynchronize(hipStream_t stream) { return 0; }

hipError_t hipMemcpyHtoDAsync(void *destination, void *source, size_t bytes, hipStream_t stream) {
    return on_upload((uintptr_t)destination, source, bytes), 0;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, SHAPE, hipStream_t stream, void **parameters, void **extra) {
    return LAUNCH;
}
#endif

#ifdef GROUPED
#define GIVEN arguments, count
#else
#define GIVEN arguments
#endif

int workspace_bytes(const k_arguments *arguments, size_t count, size_t *bytes) {
    return k_workspace_bytes(GIVEN, bytes);
}

int launch(const k_arguments *arguments, size_t count, void *workspace, size_t bytes, void *stream) {
    return k_launch(GIVEN, workspace, bytes, stream);
}
