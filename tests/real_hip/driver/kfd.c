// The driver as ROCm sees it: device files, the topology in sysfs, libdrm and the ioctls.
#include "driver.h"

#include <amdgpu.h>
#include <amdgpu_drm.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define ORIGINAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))
#define TOPOLOGY "/sys/devices/virtual/kfd/kfd/topology"
// Offsets in the memory file. Nobody listens to doorbells and events, as both sides poll.
#define DOORBELLS (1 << 20)
#define EVENTS (2 << 20)
#define AVAILABLE_MEMORY_REQUEST 0x23  // which Linux's header names only from 6.0 on

static int memory = -1;
static struct stat memory_identity;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    struct allocation range;
    bool is_shared;  // with the emulator; the process's own pages are not, though ROCm pins them
} allocations[MOST_ALLOCATIONS];

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("The stand-in driver: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    abort();
}

uint64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

int memory_file(void) {
    if (memory < 0) {
        memory = memfd_create("GPU memory", MFD_CLOEXEC);
        if (ftruncate(memory, MEMORY_END) || fstat(memory, &memory_identity)) fail("no memory file: %m");
    }
    return memory;
}

// Files

static const char *redirected(const char *path, char buffer[PATH_MAX]) {
    if (!path || strncmp(path, TOPOLOGY, strlen(TOPOLOGY))) return path;
    snprintf(buffer, PATH_MAX, "%s%s", getenv("STAND_IN_TOPOLOGY"), path + strlen(TOPOLOGY));
    return buffer;
}

FILE *fopen(const char *path, const char *mode) { return ORIGINAL(fopen)(redirected(path, (char[PATH_MAX]){0}), mode); }

DIR *opendir(const char *path) { return ORIGINAL(opendir)(redirected(path, (char[PATH_MAX]){0})); }

int open(const char *path, int flags, ...) {
    if (!strcmp(path, "/dev/kfd") || !strcmp(path, "/dev/dri/renderD128")) return dup(memory_file());
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return ORIGINAL(open)(path, flags, mode);
}

// libdrm

int drmOpenRender(int minor) { return dup(memory_file()); }

int amdgpu_device_initialize(int file, uint32_t *major, uint32_t *minor, amdgpu_device_handle *device) {
    *major = 3, *minor = 57, *device = (amdgpu_device_handle)&memory;
    return 0;
}

int amdgpu_device_deinitialize(amdgpu_device_handle device) { return 0; }

int amdgpu_device_get_fd(amdgpu_device_handle device) { return dup(memory_file()); }

const char *amdgpu_get_marketing_name(amdgpu_device_handle device) { return "Emulated GPU"; }

int amdgpu_query_gpu_info(amdgpu_device_handle device, struct amdgpu_gpu_info *info) {
    *info = (struct amdgpu_gpu_info){.family_id = AMDGPU_FAMILY_AI, .gpu_counter_freq = 100000};
    return 0;
}

// Memory

static void allocate(struct kfd_ioctl_alloc_memory_of_gpu_args *request) {
    bool is_shared = !(request->flags & KFD_IOC_ALLOC_MEM_FLAGS_USERPTR);
    if (!is_shared && request->mmap_offset != request->va_addr) fail("pinned memory is given a second address");
    uint64_t handle = 1;
    while (allocations[handle].range.size)
        if (++handle == MOST_ALLOCATIONS) fail("there are over %d allocations", MOST_ALLOCATIONS);
    allocations[handle].range = (struct allocation){request->va_addr, request->size};
    allocations[handle].is_shared = is_shared;
    request->handle = handle;
    request->mmap_offset = request->va_addr;
}

// ROCm leaves video memory inaccessible to the host, where our copies run.
static void map(struct kfd_ioctl_map_memory_to_gpu_args *request) {
    struct allocation range = allocations[request->handle].range;
    if (allocations[request->handle].is_shared)
        mmap((void *)range.address, range.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory, range.address);
    request->n_success = request->n_devices;
}

static void release(const struct kfd_ioctl_free_memory_of_gpu_args *request) {
    struct allocation *range = &allocations[request->handle].range;
    if (allocations[request->handle].is_shared)
        fallocate(memory, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, range->address, range->size);
    range->size = 0;
}

uint64_t list_allocations(struct allocation *list) {
    uint64_t count = 0;
    pthread_mutex_lock(&lock);
    for (int handle = 0; handle < MOST_ALLOCATIONS; handle++)
        if (allocations[handle].range.size && allocations[handle].is_shared) list[count++] = allocations[handle].range;
    pthread_mutex_unlock(&lock);
    return count;
}

// Requests

static void describe_address_space(struct kfd_ioctl_get_process_apertures_new_args *request) {
    const uint64_t lds = UINT64_C(1) << 48, scratch = UINT64_C(2) << 48;
    *(struct kfd_process_device_apertures *)request->kfd_process_device_apertures_ptr =
        (struct kfd_process_device_apertures){
            .lds_base = lds, .lds_limit = lds + UINT32_MAX,
            .scratch_base = scratch, .scratch_limit = scratch + UINT32_MAX,
            .gpuvm_base = MEMORY_START, .gpuvm_limit = MEMORY_END - 1,
            .gpu_id = GPU_ID,
        };
    request->num_of_nodes = 1;
}

static void read_clocks(struct kfd_ioctl_get_clock_counters_args *request) {
    request->gpu_clock_counter = request->cpu_clock_counter = request->system_clock_counter = nanoseconds();
    request->system_clock_freq = 1000000000;
}

static void create_event(struct kfd_ioctl_create_event_args *request) {
    static uint32_t events;
    request->event_id = request->event_slot_index = request->event_trigger_data = ++events % KFD_SIGNAL_EVENT_LIMIT;
    request->event_page_offset = EVENTS;
}

// By number alone, as the structs grow from one Linux to the next. All other requests succeed and do nothing.
static void answer(unsigned number, void *request) {
    switch (number) {
    case _IOC_NR(AMDKFD_IOC_GET_VERSION):
        *(struct kfd_ioctl_get_version_args *)request = (struct kfd_ioctl_get_version_args){1, 13};
        break;
    case _IOC_NR(AMDKFD_IOC_GET_PROCESS_APERTURES_NEW): describe_address_space(request); break;
    case _IOC_NR(AMDKFD_IOC_GET_CLOCK_COUNTERS): read_clocks(request); break;
    case _IOC_NR(AMDKFD_IOC_CREATE_EVENT): create_event(request); break;
    case _IOC_NR(AMDKFD_IOC_ALLOC_MEMORY_OF_GPU): allocate(request); break;
    case _IOC_NR(AMDKFD_IOC_MAP_MEMORY_TO_GPU): map(request); break;
    case _IOC_NR(AMDKFD_IOC_FREE_MEMORY_OF_GPU): release(request); break;
    case _IOC_NR(AMDKFD_IOC_SET_XNACK_MODE):
        ((struct kfd_ioctl_set_xnack_mode_args *)request)->xnack_enabled = 0;
        break;
    case AVAILABLE_MEMORY_REQUEST: *(uint64_t *)request = MEMORY_BYTES; break;
    }
}

static bool is_ours(int file) {
    struct stat identity;
    return memory >= 0 && !fstat(file, &identity) && identity.st_ino == memory_identity.st_ino &&
           identity.st_dev == memory_identity.st_dev;
}

int ioctl(int file, unsigned long code, ...) {
    va_list rest;
    va_start(rest, code);
    void *request = va_arg(rest, void *);
    va_end(rest);
    if (!is_ours(file)) return ORIGINAL(ioctl)(file, code, request);
    if (_IOC_TYPE(code) != AMDKFD_IOCTL_BASE) {
        errno = EINVAL;
        return -1;
    }
    // The first three may wait for a kernel, which needs the lock to start.
    if (_IOC_NR(code) == _IOC_NR(AMDKFD_IOC_WAIT_EVENTS)) {
        usleep(5000);  // ROCr then looks at its signals again
        ((struct kfd_ioctl_wait_events_args *)request)->wait_result = KFD_IOC_WAIT_RESULT_TIMEOUT;
    } else if (_IOC_NR(code) == _IOC_NR(AMDKFD_IOC_CREATE_QUEUE)) {
        struct kfd_ioctl_create_queue_args *queue = request;
        queue->queue_id = create_queue(queue);
        queue->doorbell_offset = DOORBELLS + sizeof(uint64_t) * queue->queue_id;
    } else if (_IOC_NR(code) == _IOC_NR(AMDKFD_IOC_DESTROY_QUEUE)) {
        destroy_queue(((struct kfd_ioctl_destroy_queue_args *)request)->queue_id);
    } else {
        pthread_mutex_lock(&lock);
        answer(_IOC_NR(code), request);
        pthread_mutex_unlock(&lock);
    }
    return 0;
}
