/* The memory traffic of a step with next to no arithmetic, over flat arrays. A thread works on
 * PARTS places of its range at once; the benchmark builds several and keeps the fastest. */
#include <stdint.h>

enum { BLOCK = 1 << 16, PART = BLOCK / PARTS };

uint32_t read_all(const uint32_t *array, int64_t size) {
    uint32_t bits = 0;
#pragma omp parallel for reduction(| : bits)
    for (int64_t block = 0; block < size / BLOCK; block++)
        for (int64_t i = block * BLOCK; i < block * BLOCK + PART; i++)
            for (int64_t part = 0; part < PARTS; part++)
                bits |= array[i + part * PART];
    return bits;
}

void update_all(float *value, float *gradient, float *first, float *second, int64_t size) {
#pragma omp parallel for
    for (int64_t block = 0; block < size / BLOCK; block++)
#pragma omp simd
        for (int64_t i = block * BLOCK; i < block * BLOCK + PART; i++)
            for (int64_t part = 0; part < PARTS; part++) {
                const int64_t at = i + part * PART;
                const float g = READS_GRADIENT ? gradient[at] : 1;
                value[at] += g;
                if (SLOTS > 0)
                    first[at] += g;
                if (SLOTS > 1)
                    second[at] += g;
                if (CLEARS)
                    gradient[at] = 0;
            }
}
