// A stand-in for amdkfd, the kernel driver under ROCm, to be preloaded into a process that uses the real HIP.
//
// Its device files are one sparse file in memory, in which each allocation lies at the offset that is its address.
// The emulator runs in a process of its own and maps the same file, so a pointer means the same on both sides.
#pragma once

#include <hsa/hsa.h>
#include <stdbool.h>
#include <stdint.h>

#include <linux/kfd_ioctl.h>

// The GPU's addresses. A process has nothing else so low, and ROCm keeps to this range if it ends within 40 bits.
#define MEMORY_START (UINT64_C(1) << 36)
#define MEMORY_END (UINT64_C(1) << 37)
#define MOST_ALLOCATIONS 4096

struct allocation {
    uint64_t address, size;
};

// kfd.c
int memory_file(void);
uint64_t list_allocations(struct allocation *list);
uint64_t nanoseconds(void);
_Noreturn void fail(const char *format, ...);

// queues.c
uint32_t create_queue(const struct kfd_ioctl_create_queue_args *request);
void destroy_queue(uint32_t number);

// kernels.c
void run_kernel(const hsa_kernel_dispatch_packet_t *packet);
