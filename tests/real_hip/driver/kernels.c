// Runs a dispatch packet by handing it to the emulator's process. compute_units.py is the other end.
#include "driver.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <hsa/amd_hsa_kernel_code.h>
#include <inttypes.h>
#include <link.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

// ROCr uploads code with shaders of its own, which have no code object. These do their work on the host.
// A copy is given pairs of a source and a destination: where each of its phases starts, and where the last ends.
static void run_rocr_shader(const uint64_t *arguments) {
    uint64_t source = arguments[0], destination = arguments[1];
    if (arguments[2] - source == arguments[3] - destination) {
        int phases = source % 4 == destination % 4 ? 4 : 2;
        memcpy((void *)destination, (void *)source, arguments[2 * phases] - source);
    } else {  // a fill: the starts of two phases, the end and the value
        for (uint32_t *word = (uint32_t *)arguments[0]; word < (uint32_t *)arguments[2]; word++) *word = arguments[3];
    }
}

// From the list that ROCr keeps for debuggers.
static const struct link_map *code_object_at(uint64_t address) {
    const struct r_debug *loaded = dlsym(dlopen("libhsa-runtime64.so.1", RTLD_LAZY | RTLD_NOLOAD), "_amdgpu_r_debug");
    const struct link_map *nearest = NULL;
    for (const struct link_map *each = loaded->r_map; each; each = each->l_next)
        if (each->l_addr <= address && (!nearest || each->l_addr > nearest->l_addr)) nearest = each;
    if (!nearest) fail("no code object is loaded at %#" PRIx64, address);
    return nearest;
}

// ROCr names a code object by where HIP was given it: in memory, or among the constants of the program's file.
static void *read_code_object(const char *name, int64_t *bytes) {
    int64_t offset;
    if (sscanf(name, "%*[^#]#offset=%" SCNi64 "&size=%" SCNi64, &offset, bytes) != 2) fail("cannot find %s", name);
    void *copy = malloc(*bytes);
    if (!strncmp(name, "memory:", strlen("memory:"))) return memcpy(copy, (void *)offset, *bytes);
    int program = open("/proc/self/exe", O_RDONLY);
    if (pread(program, copy, *bytes, offset) != *bytes) fail("%s is not in the program's file", name);
    close(program);
    return copy;
}

// A socket to a new process. That has the other end as file 0 and the GPU's memory as file 1, and ends when we do.
static int start_emulator(void) {
    int ends[2];
    posix_spawn_file_actions_t files;
    char *command[] = {"sh", "-c", getenv("STAND_IN_EMULATOR"), NULL};
    pid_t process;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) fail("no socket for the emulator: %m");
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, ends[1], 0);
    posix_spawn_file_actions_adddup2(&files, memory_file(), 1);
    if (posix_spawnp(&process, "sh", &files, NULL, command, environ)) fail("the emulator does not start");
    posix_spawn_file_actions_destroy(&files);
    close(ends[1]);
    return ends[0];
}

void run_kernel(const hsa_kernel_dispatch_packet_t *packet) {
    static FILE *requests;
    static struct allocation allocations[MOST_ALLOCATIONS];
    if (((amd_kernel_code_t *)packet->kernel_object)->kernel_code_entry_byte_offset == sizeof(amd_kernel_code_t)) {
        run_rocr_shader(packet->kernarg_address);
        return;
    }
    const struct link_map *loaded = code_object_at(packet->kernel_object);
    int64_t file_bytes;
    void *file = read_code_object(loaded->l_name, &file_bytes);
    struct {
        hsa_kernel_dispatch_packet_t packet;
        uint64_t load_address, file_bytes, allocations;
    } request = {*packet, loaded->l_addr, file_bytes, list_allocations(allocations)};

    if (!requests) requests = fdopen(start_emulator(), "w");
    fwrite(&request, sizeof request, 1, requests);
    fwrite(file, file_bytes, 1, requests);
    free(file);
    fwrite(allocations, sizeof *allocations, request.allocations, requests);
    char done;
    // ROCm too ends the process when a kernel faults.
    if (fflush(requests) || TEMP_FAILURE_RETRY(read(fileno(requests), &done, 1)) != 1) fail("the kernel faulted");
}
