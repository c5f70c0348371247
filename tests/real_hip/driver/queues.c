// The GPU's command processor and copy engines: one thread that takes packets from each queue in turn.
#include "driver.h"

#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa_ext_amd.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#define MOST_QUEUES 64

static struct queue {
    char *ring;  // null if the queue does not exist
    uint64_t ring_bytes;
    bool is_compute;
    volatile uint64_t *read, *written;  // packets on a compute queue, and bytes on a copy queue
} queues[MOST_QUEUES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Compute queues hold the packets of HSA's queuing language, AQL.

union packet {
    volatile uint16_t header;
    hsa_kernel_dispatch_packet_t dispatch;
    hsa_barrier_and_packet_t barrier;
    hsa_amd_barrier_value_packet_t barrier_value;
};

static amd_signal_t *as_signal(hsa_signal_t signal) { return (amd_signal_t *)signal.handle; }

static bool all_signals_are_zero(const hsa_barrier_and_packet_t *barrier) {
    for (int i = 0; i < 5; i++)
        if (barrier->dep_signal[i].handle && as_signal(barrier->dep_signal[i])->value) return false;
    return true;
}

static bool value_is_reached(const hsa_amd_barrier_value_packet_t *barrier) {
    if (!barrier->signal.handle) return true;
    int64_t value = as_signal(barrier->signal)->value & barrier->mask;
    switch (barrier->cond) {
    case HSA_SIGNAL_CONDITION_EQ: return value == barrier->value;
    case HSA_SIGNAL_CONDITION_NE: return value != barrier->value;
    case HSA_SIGNAL_CONDITION_LT: return value < barrier->value;
    default: return value >= barrier->value;
    }
}

// False if the packet has to wait.
static bool run_compute_packet(struct queue *queue) {
    union packet *packet = (union packet *)(queue->ring + *queue->read * sizeof *packet % queue->ring_bytes);
    uint64_t start = nanoseconds();
    uint8_t type = __atomic_load_n(&packet->header, __ATOMIC_ACQUIRE);
    switch (type) {
    case HSA_PACKET_TYPE_INVALID: return false;  // it is still being written
    case HSA_PACKET_TYPE_KERNEL_DISPATCH: run_kernel(&packet->dispatch); break;
    case HSA_PACKET_TYPE_BARRIER_AND:
        if (!all_signals_are_zero(&packet->barrier)) return false;
        break;
    case HSA_PACKET_TYPE_VENDOR_SPECIFIC:  // the only other one flushes caches
        if (packet->barrier_value.header.AmdFormat == HSA_AMD_PACKET_TYPE_BARRIER_VALUE &&
            !value_is_reached(&packet->barrier_value))
            return false;
        break;
    default: fail("AQL packets of type %d are not modelled", type);
    }
    amd_signal_t *completion = as_signal(packet->dispatch.completion_signal);  // every type has it here
    packet->header = HSA_PACKET_TYPE_INVALID;
    ++*queue->read;
    if (completion) {
        completion->start_ts = start, completion->end_ts = nanoseconds();
        __atomic_fetch_sub(&completion->value, 1, __ATOMIC_RELEASE);
    }
    return true;
}

// Copy queues hold SDMA packets: 32-bit words, of which the first has the opcode.

enum { NOP = 0, COPY = 1, FENCE = 5, TRAP = 6, POLL = 8, ADD = 10, FILL = 11, TIMESTAMP = 13, FLUSH_CACHES = 17 };

static uint64_t joined(const uint32_t *words) { return words[0] | (uint64_t)words[1] << 32; }

// The packet's length in words, or 0 if it has to wait.
static int execute_copy_packet(const uint32_t *words) {
    uint8_t opcode = words[0], variant = words[0] >> 8;
    void *address = (void *)joined(words + 1);
    switch (opcode) {
    case NOP: return 1 + (words[0] >> 16 & 0x3fff);
    case COPY:
        if (variant) fail("only linear SDMA copies are modelled");
        memcpy((void *)joined(words + 5), (void *)joined(words + 3), (words[1] & 0x3fffffff) + 1);
        return 7;
    case FENCE: *(volatile uint32_t *)address = words[3]; return 4;
    case TRAP: return 2;
    case POLL: {
        bool is_of_memory = words[0] >> 31;  // and not of a register
        return is_of_memory && (*(volatile uint32_t *)address & words[4]) != words[3] ? 0 : 6;
    }
    case ADD: __atomic_fetch_add((uint64_t *)address, joined(words + 3), __ATOMIC_RELEASE); return 8;
    case FILL:
        for (uint32_t i = 0; i <= (words[4] & 0x3fffff) / 4; i++) ((uint32_t *)address)[i] = words[3];
        return 5;
    case TIMESTAMP: *(uint64_t *)address = nanoseconds(); return 3;
    case FLUSH_CACHES: return 5;
    default: fail("SDMA packets of opcode %d are not modelled", opcode);
    }
}

static bool run_copy_packet(struct queue *queue) {
    int words = execute_copy_packet((uint32_t *)(queue->ring + *queue->read % queue->ring_bytes));
    *queue->read += sizeof(uint32_t) * words;
    return words > 0;
}

static void *serve_queues(void *unused) {
    for (;;) {
        bool is_busy = false;
        pthread_mutex_lock(&lock);
        for (struct queue *queue = queues; queue < queues + MOST_QUEUES; queue++)
            if (queue->ring && *queue->read < *queue->written)
                is_busy |= queue->is_compute ? run_compute_packet(queue) : run_copy_packet(queue);
        pthread_mutex_unlock(&lock);
        if (!is_busy) usleep(2000);
    }
    return NULL;
}

uint32_t create_queue(const struct kfd_ioctl_create_queue_args *request) {
    static pthread_t thread;
    pthread_mutex_lock(&lock);
    uint32_t number = 0;
    while (queues[number].ring)
        if (++number == MOST_QUEUES) fail("there are over %d queues", MOST_QUEUES);
    queues[number] = (struct queue){
        .ring = (char *)request->ring_base_address,
        .ring_bytes = request->ring_size,
        .is_compute = request->queue_type == KFD_IOC_QUEUE_TYPE_COMPUTE_AQL,
        .read = (uint64_t *)request->read_pointer_address,
        .written = (uint64_t *)request->write_pointer_address,
    };
    if (!thread) pthread_create(&thread, NULL, serve_queues, NULL);
    pthread_mutex_unlock(&lock);
    return number;
}

void destroy_queue(uint32_t number) {
    pthread_mutex_lock(&lock);
    queues[number].ring = NULL;
    pthread_mutex_unlock(&lock);
}
