/* Gives the fuzz target so many random inputs, the same each time. It needs no libFuzzer. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int main(int argc, char **argv) {
    const int count = argc > 1 ? atoi(argv[1]) : 1;
    for (int run = 0; run < count; run++) {
        uint8_t bytes[400];
        /* Zeros choose what is ordinary, and without many of them no optimizer gets made. */
        for (size_t i = 0; i < sizeof bytes; i++)
            bytes[i] = random() % (2 + run % 3) == 0 ? (uint8_t)random() : 0;
        LLVMFuzzerTestOneInput(bytes, sizeof bytes);
    }
    printf("%d inputs passed\n", count);
    return 0;
}
