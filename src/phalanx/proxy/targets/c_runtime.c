/* Build: cc -std=c99 -O3 -march=native FILE.c -lm   (add -fopenmp to use every core)
 * Run:   ./a.out [STEPS]
 *
 * Operands rotate through one arena and are never written, so values stay bounded. Every result
 * feeds the checksum, so that the compiler cannot drop the work. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifdef _OPENMP
#include <omp.h>
#define NOW omp_get_wtime()
#define PARALLEL _Pragma("omp parallel for if (work >= 32768)")
#else
#define NOW ((double)clock() / CLOCKS_PER_SEC)
#define PARALLEL
#endif

enum kernel { PRODUCT_NN, ZIP, COPY, SIGMOID, BERNOULLI, ROW_SUM, GATHER };
struct node { enum kernel kernel; size_t rows, width, depth; uint64_t repeat; };
struct loop { int count, first, end; };

/* PROGRAM */

static real *arena, *result;
static size_t offset;
static double checksum, flops;

static uint64_t scramble(uint64_t x) {
    x = (x + 1) * 0x9E3779B97F4A7C15u;
    return (x ^ x >> 32) * 0xBF58476D1CE4E5B9u >> 24;
}

static const real *take(size_t elements) {
    if (offset + elements > ARENA) offset = 0;
    offset += elements;
    return arena + offset - elements;
}

static void product(size_t m, size_t n, size_t k, real *restrict out) {
    const real *restrict a = take(m * k), *restrict b = take(k * n);
    const size_t work = m * n * k;
    memset(out, 0, m * n * sizeof *out);
    for (size_t block = 0; block < k; block += 64) {
        const size_t end = block + 64 < k ? block + 64 : k;
        PARALLEL for (size_t i = 0; i < m; i++)
            for (size_t t = block; t < end; t++)
                for (size_t j = 0; j < n; j++) out[i * n + j] += a[i * k + t] * b[t * n + j];
    }
    flops += 2.0 * (double)work;
}

static void stream(enum kernel kernel, size_t rows, size_t width, real *restrict out) {
    const size_t work = rows * width;
    const real *restrict x = take(work), *restrict y = kernel == ZIP ? take(work) : x;
    if (kernel == ZIP) {
        PARALLEL for (size_t i = 0; i < work; i++) out[i] = x[i] * y[i];
    } else if (kernel == SIGMOID) {
        PARALLEL for (size_t i = 0; i < work; i++) out[i] = 1 / (1 + expf((float)-x[i]));
    } else if (kernel == BERNOULLI) {
        PARALLEL for (size_t i = 0; i < work; i++) out[i] = (real)(scramble(offset + i) % 10 > 0);
    } else if (kernel == ROW_SUM) {
        PARALLEL for (size_t i = 0; i < rows; i++) {
            real sum = 0;
            for (size_t j = 0; j < width; j++) sum += x[i * width + j];
            out[i] = sum;
        }
    } else if (kernel == GATHER) {
        PARALLEL for (size_t i = 0; i < rows; i++)
            memcpy(out + i * width, x + scramble(i) % rows * width, width * sizeof *out);
    } else {
        memcpy(out, x, work * sizeof *out);
    }
    flops += (double)work * (kernel == SIGMOID ? 4 : kernel != COPY && kernel != GATHER);
}

static void perform(const struct node *node) {
    for (uint64_t call = 0; call < node->repeat; call++) {
        if (node->kernel == PRODUCT_NN) product(node->rows, node->width, node->depth, result);
        else stream(node->kernel, node->rows, node->width, result);
        checksum += result[scramble(call + offset) % node->rows];
    }
}

static void step(void) {
    for (size_t i = 0; i < sizeof LOOPS / sizeof *LOOPS; i++)
        for (int pass = 0; pass < LOOPS[i].count; pass++)
            for (int j = LOOPS[i].first; j < LOOPS[i].end; j++) perform(&NODES[j]);
}

int main(int argc, char **argv) {
    const int steps = argc > 1 ? atoi(argv[1]) : 10;
    if (steps < 1) return fprintf(stderr, "usage: %s [STEPS]\n", argv[0]), 2;
    arena = malloc(ARENA * sizeof *arena);
    result = malloc(RESULT * sizeof *result);
    if (!arena || !result) return fputs("out of memory\n", stderr), 1;
    for (size_t i = 0; i < ARENA; i++) arena[i] = (real)(scramble(i) % 2001) / 10000 - (real)0.1;
    step();
    flops = 0;
    const double start = NOW;
    for (int i = 0; i < steps; i++) step();
    printf("{\"step_seconds\": %g, \"flops\": %.0f, \"checksum\": %.9g}\n", (NOW - start) / steps,
           flops / steps, checksum);
    free(arena);
    free(result);
    return 0;
}
