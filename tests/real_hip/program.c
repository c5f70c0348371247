/* Runs the kernels of problems.py from their headers, with no Python. It is C99 and C++, for HIP and for CUDA.
 * Each tensor is read from a file, and each result is written over its file. */
#include <stdio.h>

#include "attention/kernel.h"
#include "column_sums/kernel.h"
#include "folded/kernel.h"
#include "gemm/kernel.h"
#include "grouped/kernel.h"
#include "rms_norm/kernel.h"
#include "split_k/kernel.h"

#ifdef CUDA_VERSION
#include <cuda_runtime_api.h>
#define GPU(name) cuda##name
#else
#define GPU(name) hip##name
#endif

#define CHECK(call) check((int)(call), #call)
#define RUN(name, ...)                                                       \
    do {                                                                     \
        size_t bytes;                                                        \
        CHECK(name##_workspace_bytes(__VA_ARGS__, &bytes));                  \
        CHECK(name##_launch(__VA_ARGS__, poisoned(bytes), bytes, stream));   \
    } while (0)

static GPU(Stream_t) stream;
static char host[1 << 22];
static struct {
    char path[64];
    void *pointer;
    size_t bytes;
} results[16];
static int result_count;

static void check(int error, const char *call) {
    if (!error) return;
    fprintf(stderr, "%s returned %d\n", call, error);
    exit(1);
}

static void *uploaded(size_t bytes) {
    void *pointer = NULL;
    CHECK(bytes > sizeof host);
    if (bytes) CHECK(GPU(Malloc)(&pointer, bytes));
    if (bytes) CHECK(GPU(Memcpy)(pointer, host, bytes, GPU(MemcpyHostToDevice)));
    return pointer;
}

static void *poisoned(size_t bytes) {
    memset(host, 0xFF, sizeof host);
    return uploaded(bytes);
}

static size_t read_file(const char *path) {
    FILE *file = fopen(path, "rb");
    CHECK(!file);
    size_t bytes = fread(host, 1, sizeof host, file);
    fclose(file);
    return bytes;
}

static void *input(const char *path) { return uploaded(read_file(path)); }

static void *output(const char *path) {
    strcpy(results[result_count].path, path);
    results[result_count].bytes = read_file(path);
    results[result_count].pointer = uploaded(results[result_count].bytes);
    return results[result_count++].pointer;
}

static void write_results(void) {
    CHECK(GPU(StreamSynchronize)(stream));
    for (int i = 0; i < result_count; i++) {
        if (!results[i].bytes) continue;
        CHECK(GPU(Memcpy)(host, results[i].pointer, results[i].bytes, GPU(MemcpyDeviceToHost)));
        FILE *file = fopen(results[i].path, "wb");
        CHECK(!file || !fwrite(host, results[i].bytes, 1, file) || fclose(file));
    }
}

/* Two calls, which take different variants: a whole tile of rows, and then the rest. */
static void run_split_k(void) {
    split_k_arguments rows;
    rows.a = input("split_k/in0"), rows.b = input("split_k/in1"), rows.out = output("split_k/out0");
    rows.m = 64, rows.a_stride0 = 128, rows.out_stride0 = 64;
    RUN(split_k, &rows);
    rows.a = (const uint16_t *)rows.a + 64 * 128, rows.out = (uint16_t *)rows.out + 64 * 64, rows.m = 6;
    RUN(split_k, &rows);
}

static grouped_arguments group(const void *a, const void *b, void *out, int m, int n, int k) {
    grouped_arguments x;
    x.a = a, x.b = b, x.out = out;
    x.m = m, x.n = n, x.k = k;
    x.a_stride0 = k, x.b_stride0 = n, x.out_stride0 = n;
    return x;
}

static void run_grouped(void) {
    grouped_arguments groups[] = {
        group(input("grouped/in0"), input("grouped/in3"), output("grouped/out0"), 33, 7, 5),
        group(input("grouped/in1"), input("grouped/in4"), output("grouped/out1"), 0, 8, 8),
        group(input("grouped/in2"), input("grouped/in5"), output("grouped/out2"), 3, 81, 70),
    };
    RUN(grouped, groups, 3);
}

int main(void) {
    CHECK(GPU(StreamCreate)(&stream));
    gemm_arguments gemm = {input("gemm/in0"), input("gemm/in1"), input("gemm/in2"), 0.5f, output("gemm/out0")};
    RUN(gemm, &gemm);
    run_split_k();
    run_grouped();
    attention_arguments attention = {
        input("attention/in0"), input("attention/in1"), input("attention/in2"), output("attention/out0")};
    RUN(attention, &attention);
    rms_norm_arguments norm = {input("rms_norm/in0"), input("rms_norm/in1"), output("rms_norm/out0")};
    RUN(rms_norm, &norm);
    column_sums_arguments sums = {input("column_sums/in0"), output("column_sums/out0")};
    RUN(column_sums, &sums);
    folded_arguments batches = {input("folded/in0"), input("folded/in1"), output("folded/out0")};
    RUN(folded, &batches);
    write_results();
    return 0;
}
