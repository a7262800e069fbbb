/* The ccl template's stand-in library, built with the conventions of Gaudi's HCCL. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdint.h>

/* A locked address differs from the host's, so that one which skipped the lock is caught. */
#define LOCKED ((uintptr_t)1 << 62)
static atomic_int locks;
void *lockAddress(void *address) { return locks++, (void *)((uintptr_t)address | LOCKED); }
void unlockAddress(void) { locks--; }
int lockedAddresses(void) { return locks; }
const char *hcclGetLastErrorMessage(void) { return "refused by the stand-in"; }

#define API(name) hccl##name
#define ID_BYTES 1032
#define OP_MIN 2
#define OP_MAX 3
#define PER_PEER(count, ranks) ((count) / (ranks))
#define ADDRESS(buffer) ((uintptr_t)(buffer) & LOCKED ? (char *)((uintptr_t)(buffer) & ~LOCKED) : NULL)
#define ACCEPTS(dtype, op, stream) \
    (stream && op != OP_PRODUCT && (dtype == 2 || dtype == 3 || dtype == 6 || dtype == 7 || dtype == 9))
#include "../../templates/ccl/standin/standin.c"
