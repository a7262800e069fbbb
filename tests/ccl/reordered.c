/* The stand-in library behind Ascend's spellings, with a call that ends later, as NCCL's may. */
#include "../../templates/ccl/standin/standin.c"

static int polls_left;

int OddGetRootInfo(UniqueId *id) { return standinGetUniqueId(id); }

int OddCommInitRootInfo(int size, const UniqueId *id, int rank, Comm **comm) {
    polls_left = 3;
    return standinCommInitRank(comm, size, *id, rank) ?: IN_PROGRESS;
}

int OddGetAsyncError(Comm *comm, int *result) {
    return *result = polls_left ? (polls_left--, IN_PROGRESS) : comm->state, SUCCESS;
}

int OddBroadcast(void *buffer, size_t count, int dtype, int root, Comm *comm, void *stream) {
    return polls_left ? INVALID_USAGE : standinBroadcast(buffer, buffer, count, dtype, root, comm, stream);
}

/* Unlike NCCL's, this abort frees a thread that is blocked in a call. */
int OddAbort(Comm *comm) {
    comm->aborted = 1;
    while (comm->callers) usleep(100);
    return standinCommDestroy(comm);
}
