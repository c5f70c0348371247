/* The part of HIP's interface that a kernel's header and program.c use. conda-forge's HIP comes without headers. */
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum hipError_t { hipSuccess = 0, hipErrorTbd = 1054 } hipError_t;
typedef enum hipMemcpyKind { hipMemcpyHostToDevice = 1, hipMemcpyDeviceToHost = 2 } hipMemcpyKind;
typedef struct ihipStream_t *hipStream_t;
typedef struct ihipModule_t *hipModule_t;
typedef struct ihipModuleSymbol_t *hipFunction_t;

hipError_t hipGetDevice(int *device);
hipError_t hipMalloc(void **pointer, size_t bytes);
hipError_t hipMemcpy(void *destination, const void *source, size_t bytes, hipMemcpyKind direction);
hipError_t hipMemcpyHtoDAsync(void *destination, void *source, size_t bytes, hipStream_t stream);
hipError_t hipStreamCreate(hipStream_t *stream);
hipError_t hipStreamSynchronize(hipStream_t stream);
hipError_t hipModuleLoadData(hipModule_t *module, const void *image);
hipError_t hipModuleUnload(hipModule_t module);
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *symbol);
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned lds_bytes,
                                 hipStream_t stream, void **parameters, void **extra);

#ifdef __cplusplus
}
#endif
