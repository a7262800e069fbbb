/* The stand-in library on sim's memory. Its calls know of no stream, so what they read must be there already. */
#define API(name) standin##name
#define ID_BYTES 128
#define OP_MAX 2
#define OP_MIN 3
#define PER_PEER(count, ranks) (count)
#define ADDRESS(buffer) ((char *)((uintptr_t)(buffer) & ~((uintptr_t)1 << 55)))
#define ACCEPTS(dtype, op, stream) 1
#include "../../templates/ccl/standin/standin.c"
