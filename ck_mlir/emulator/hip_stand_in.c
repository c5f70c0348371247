// A stand-in for libamdhip64, with as much of HIP as IREE's driver asks for.
//
// Every call is synchronous, and device memory is host memory. Only loading a module and launching
// a kernel call into Python: IREE makes other calls while a thread that holds the GIL waits for it.
// Names that start with `emulator_` are the interface to hip.py.

#define _GNU_SOURCE
#include <elf.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef enum {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  LAUNCH_FAILURE = 719,
  NOT_SUPPORTED = 801,
} Status;

const char *hipGetErrorName(Status status) {
  switch (status) {
  case SUCCESS: return "hipSuccess";
  case INVALID_VALUE: return "hipErrorInvalidValue";
  case OUT_OF_MEMORY: return "hipErrorOutOfMemory";
  case INVALID_DEVICE: return "hipErrorInvalidDevice";
  case INVALID_IMAGE: return "hipErrorInvalidImage";
  case LAUNCH_FAILURE: return "hipErrorLaunchFailure";
  case NOT_SUPPORTED: return "hipErrorNotSupported";
  }
  return "hipErrorUnknown";
}

const char *hipGetErrorString(Status status) { return "reported by ck_mlir's emulator"; }

// ---- Devices ----

typedef struct {
  const char *name;
  int compute_units, lds_bytes, wave_size;
} Device;

const Device *emulator_devices;
int emulator_device_count;

// A context is its device's ordinal plus one, so that it is never null.
enum { CONTEXT_DEPTH = 32 };
static _Thread_local int context_stack[CONTEXT_DEPTH];  // a ring: IREE does not pop all that it pushes
static _Thread_local unsigned context_top;
#define CURRENT_DEVICE context_stack[context_top % CONTEXT_DEPTH]

static int is_device(int device) { return 0 <= device && device < emulator_device_count; }

Status hipGetDeviceCount(int *count) {
  *count = emulator_device_count;
  return SUCCESS;
}

Status hipDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return is_device(ordinal) ? SUCCESS : INVALID_DEVICE;
}

Status hipSetDevice(int device) {
  if (!is_device(device)) return INVALID_DEVICE;
  CURRENT_DEVICE = device;
  return SUCCESS;
}

Status hipDeviceGetName(char *name, int size, int device) {
  if (!is_device(device)) return INVALID_DEVICE;
  snprintf(name, size, "emulated %s", emulator_devices[device].name);
  return SUCCESS;
}

Status hipDeviceGetUuid(char uuid[16], int device) {
  char digits[17];
  snprintf(digits, sizeof digits, "%016x", device);
  memcpy(uuid, digits, 16);
  return SUCCESS;
}

Status hipDeviceCanAccessPeer(int *can) {
  *can = 1;  // All devices share the host's memory.
  return SUCCESS;
}

Status hipDeviceGetAttribute(int *value, int attribute, int device) {
  if (!is_device(device)) return INVALID_DEVICE;
  switch (attribute) {  // hipDeviceAttribute_t
  case 9:   // ConcurrentManagedAccess
  case 88:  // MemoryPoolsSupported
    *value = 1;
    return SUCCESS;
  case 16:  // Integrated
    *value = 0;
    return SUCCESS;
  case 26 ... 28:  // MaxBlockDimX, Y and Z
  case 56:         // MaxThreadsPerBlock
    *value = 1024;
    return SUCCESS;
  case 63:  // MultiprocessorCount
    *value = emulator_devices[device].compute_units;
    return SUCCESS;
  case 74:  // MaxSharedMemoryPerBlock
  case 75:  // SharedMemPerBlockOptin
    *value = emulator_devices[device].lds_bytes;
    return SUCCESS;
  case 87:  // WarpSize
    *value = emulator_devices[device].wave_size;
    return SUCCESS;
  }
  return INVALID_VALUE;
}

Status hipDevicePrimaryCtxRetain(intptr_t *context, int device) {
  *context = device + 1;
  return is_device(device) ? SUCCESS : INVALID_DEVICE;
}

Status hipCtxGetCurrent(intptr_t *context) { return hipDevicePrimaryCtxRetain(context, CURRENT_DEVICE); }

Status hipCtxSetCurrent(intptr_t context) { return context ? hipSetDevice(context - 1) : SUCCESS; }

Status hipCtxPushCurrent(intptr_t context) {
  context_top++;
  return hipCtxSetCurrent(context);
}

Status hipCtxPopCurrent(intptr_t *context) {
  if (context) *context = CURRENT_DEVICE + 1;
  if (context_top) context_top--;
  return SUCCESS;
}

// ---- Memory ----

typedef struct Allocation {
  char *start;
  size_t size;
  size_t mapped;  // Zero for host memory that was only registered.
  struct Allocation *next;
} Allocation;

static Allocation *allocations;
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;

enum {
  POISON = 0xFF,  // Repeated, a NaN in every IEEE format.
  POISON_FILE_BYTES = 16 << 20,
  RED_ZONE_BYTES = 64 << 10,  // Keeps a short overrun from landing in the next allocation.
};

static int poison_file = -1;

static void create_poison_file(void) {
  static char page[4096];
  memset(page, POISON, sizeof page);
  int file = memfd_create("poison", MFD_CLOEXEC);
  if (file < 0) return;
  for (size_t done = 0; done < POISON_FILE_BYTES; done += sizeof page) {
    if (write(file, page, sizeof page) != sizeof page) {
      close(file);
      return;
    }
  }
  poison_file = file;
}

// Large blocks are copy-on-write views of one poisoned file, so that untouched pages cost nothing.
static Status poison(char *start, size_t size) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (size >= POISON_FILE_BYTES) pthread_once(&once, create_poison_file);
  for (; size >= POISON_FILE_BYTES && poison_file >= 0; start += POISON_FILE_BYTES, size -= POISON_FILE_BYTES) {
    int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(start, POISON_FILE_BYTES, PROT_READ | PROT_WRITE, flags, poison_file, 0) == MAP_FAILED)
      return OUT_OF_MEMORY;
  }
  memset(start, POISON, size);
  return SUCCESS;
}

static Status track(char *start, size_t size, size_t mapped) {
  Allocation *allocation = malloc(sizeof *allocation);
  if (!allocation) return OUT_OF_MEMORY;
  pthread_mutex_lock(&allocations_lock);
  *allocation = (Allocation){start, size, mapped, allocations};
  allocations = allocation;
  pthread_mutex_unlock(&allocations_lock);
  return SUCCESS;
}

static Status release(void *start, int owned) {
  if (!start) return SUCCESS;
  pthread_mutex_lock(&allocations_lock);
  Allocation **link = &allocations;
  while (*link && ((*link)->start != start || ((*link)->mapped != 0) != owned)) link = &(*link)->next;
  Allocation *allocation = *link;
  if (allocation) *link = allocation->next;
  pthread_mutex_unlock(&allocations_lock);
  if (!allocation) return INVALID_VALUE;
  if (owned) munmap(start, allocation->mapped);
  free(allocation);
  return SUCCESS;
}

// Writes the start and size of up to `capacity` live allocations, and returns how many there are.
size_t emulator_allocations(uint64_t (*table)[2], size_t capacity) {
  size_t count = 0;
  pthread_mutex_lock(&allocations_lock);
  for (Allocation *allocation = allocations; allocation; allocation = allocation->next, count++) {
    if (count >= capacity) continue;
    table[count][0] = (uintptr_t)allocation->start;
    table[count][1] = allocation->size;
  }
  pthread_mutex_unlock(&allocations_lock);
  return count;
}

Status hipMalloc(void **result, size_t size) {
  size_t mapped = size + RED_ZONE_BYTES;
  if (mapped < size) return OUT_OF_MEMORY;
  char *start = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return OUT_OF_MEMORY;
  if (poison(start, size) != SUCCESS || track(start, size, mapped) != SUCCESS) {
    munmap(start, mapped);
    return OUT_OF_MEMORY;
  }
  *result = start;
  return SUCCESS;
}

Status hipFree(void *start) { return release(start, 1); }
Status hipHostRegister(void *start, size_t size) { return track(start, size, 0); }
Status hipHostUnregister(void *start) { return release(start, 0); }

Status hipHostGetDevicePointer(void **device, void *host) {
  *device = host;
  return SUCCESS;
}

Status hipMemcpy(void *to, const void *from, size_t size) {
  memmove(to, from, size);
  return SUCCESS;
}

#define FILL(name, Element)                         \
  Status name(Element *to, int value, size_t count) { \
    while (count--) *to++ = value;                  \
    return SUCCESS;                                 \
  }
FILL(hipMemset, uint8_t)
FILL(hipMemsetD16Async, uint16_t)
FILL(hipMemsetD32Async, uint32_t)

// These differ only by trailing streams, pools and flags, which mean nothing here.
#define SAME_AS(name, other) extern __typeof__(other) name __attribute__((alias(#other)));
SAME_AS(hipHostMalloc, hipMalloc)
SAME_AS(hipMallocAsync, hipMalloc)
SAME_AS(hipMallocFromPoolAsync, hipMalloc)
SAME_AS(hipMallocManaged, hipMalloc)
SAME_AS(hipFreeAsync, hipFree)
SAME_AS(hipHostFree, hipFree)
SAME_AS(hipMemcpyAsync, hipMemcpy)
SAME_AS(hipMemcpyHtoDAsync, hipMemcpy)
SAME_AS(hipMemsetAsync, hipMemset)
SAME_AS(hipMemsetD8Async, hipMemset)

// ---- Modules and launches ----

typedef struct Function {
  struct Module *module;
  struct Function *next;
  char name[];
} Function;

typedef struct Module {
  Function *functions;
  size_t size;
  char image[];
} Module;

// Both return zero for success. `shape` is the grid, the block and the bytes of dynamic LDS.
int (*emulator_load)(const char *image, size_t size, int device);
int (*emulator_launch)(const char *image, size_t size, const char *name, const unsigned shape[7], void **arguments);

Status hipModuleLoadDataEx(Module **result, const Elf64_Ehdr *image) {
  if (memcmp(image, ELFMAG, SELFMAG) != 0) return INVALID_IMAGE;
  // HIP passes no length, but the linker puts the section table last.
  size_t size = image->e_shoff + (size_t)image->e_shnum * image->e_shentsize;
  if (emulator_load((const char *)image, size, CURRENT_DEVICE) != 0) return INVALID_IMAGE;
  Module *module = malloc(sizeof *module + size);
  if (!module) return OUT_OF_MEMORY;
  module->functions = NULL;
  module->size = size;
  memcpy(module->image, image, size);
  *result = module;
  return SUCCESS;
}
SAME_AS(hipModuleLoadData, hipModuleLoadDataEx)

Status hipModuleUnload(Module *module) {
  while (module->functions) {
    Function *function = module->functions;
    module->functions = function->next;
    free(function);
  }
  free(module);
  return SUCCESS;
}

Status hipModuleGetFunction(Function **result, Module *module, const char *name) {
  Function *function = malloc(sizeof *function + strlen(name) + 1);
  if (!function) return OUT_OF_MEMORY;
  function->module = module;
  function->next = module->functions;
  strcpy(function->name, name);
  *result = module->functions = function;
  return SUCCESS;
}

Status hipModuleLaunchKernel(Function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                             unsigned block_x, unsigned block_y, unsigned block_z, unsigned lds_bytes,
                             void *stream, void **arguments, void **extra) {
  if (extra) return NOT_SUPPORTED;
  const unsigned shape[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, lds_bytes};
  const Module *module = function->module;
  return emulator_launch(module->image, module->size, function->name, shape, arguments) ? LAUNCH_FAILURE : SUCCESS;
}

Status hipLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
  function(argument);
  return SUCCESS;
}

Status hipFuncGetAttribute(int *value) {
  *value = 0;
  return SUCCESS;
}

// ---- Ctrl-C ----
//
// Python handles a signal only on its main thread, which is blocked inside IREE while a worker
// thread emulates. So note the signal on its way to Python, where the emulator can poll for it.

volatile sig_atomic_t emulator_interrupted;
static struct sigaction outer_action;

static void note_interrupt(int number) {
  emulator_interrupted = 1;
  outer_action.sa_handler(number);
}

void emulator_note_interrupts(int enable) {
  struct sigaction action;
  sigaction(SIGINT, NULL, &action);
  emulator_interrupted = 0;
  if (action.sa_handler == note_interrupt) {
    if (!enable) sigaction(SIGINT, &outer_action, NULL);
  } else if (enable && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN && !(action.sa_flags & SA_SIGINFO)) {
    outer_action = action;
    action.sa_handler = note_interrupt;
    sigaction(SIGINT, &action, NULL);
  }
}

// ---- Calls that a synchronous device can ignore, and calls that it refuses ----

Status hipEventCreate(intptr_t *handle) {
  *handle = 1;
  return SUCCESS;
}
SAME_AS(hipEventCreateWithFlags, hipEventCreate)
SAME_AS(hipMemPoolCreate, hipEventCreate)
SAME_AS(hipStreamCreateWithFlags, hipEventCreate)

#define IGNORED(name) Status name(void) { return SUCCESS; }
IGNORED(hipDeviceEnablePeerAccess)
IGNORED(hipDevicePrimaryCtxRelease)
IGNORED(hipEventDestroy)
IGNORED(hipEventQuery)
IGNORED(hipEventRecord)
IGNORED(hipEventSynchronize)
IGNORED(hipFuncSetAttribute)
IGNORED(hipGetLastError)
IGNORED(hipInit)
IGNORED(hipMemPoolDestroy)
IGNORED(hipMemPoolSetAttribute)
IGNORED(hipMemPoolTrimTo)
IGNORED(hipMemPrefetchAsync)
IGNORED(hipStreamDestroy)
IGNORED(hipStreamSynchronize)
IGNORED(hipStreamWaitEvent)

#define REFUSED(name) Status name(void) { return NOT_SUPPORTED; }
REFUSED(hipEventElapsedTime)  // The emulator reports counts, never a time.
REFUSED(hipGraphAddEmptyNode)
REFUSED(hipGraphAddEventRecordNode)
REFUSED(hipGraphAddKernelNode)
REFUSED(hipGraphAddMemsetNode)
REFUSED(hipGraphCreate)
REFUSED(hipGraphDestroy)
REFUSED(hipGraphExecDestroy)
REFUSED(hipGraphInstantiate)
REFUSED(hipGraphLaunch)
REFUSED(hipLaunchKernel)
REFUSED(hipMemPoolGetAttribute)
REFUSED(hipModuleGetGlobal)
