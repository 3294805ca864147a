/* What libcuda and libcudart share. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Runs the named call, and returns its status. */
extern int (*gpukit_forward)(const char *name, int count, const uint64_t *arguments);

/* An argument's bits, widened with zeros. A large structure loses its tail, and no supported call takes one. */
#define WORD(argument) word(&(argument), sizeof(argument))

static inline uint64_t word(const void *argument, size_t size) {
    uint64_t bits = 0;
    memcpy(&bits, argument, size < sizeof bits ? size : sizeof bits);
    return bits;
}
