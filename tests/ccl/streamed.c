/* The stand-in library on sim's streams. As with NCCL's non-blocking calls, one is queued only while it is polled.
 * A communicator fails if its calls run in another order than they were queued in.
 */
#include <stdbool.h>

#include "../../templates/ccl/standin/standin.c"

enum Kind { SEND, RECV, BROADCAST, ALL_GATHER, ALL_TO_ALL, ALL_REDUCE, REDUCE_SCATTER };
enum { MAX_CALLS = 64 };

typedef struct { enum Kind kind; size_t count; int dtype, op, peer; } Call;
typedef struct {
    struct Streamed *owner;
    long number;
    uint64_t stream;
    size_t count;
    Call calls[MAX_CALLS];
    void *buffers[2 * MAX_CALLS];
} Kernel;
/* Never freed, since its kernels may still be queued. */
typedef struct Streamed {
    Comm *comm;
    pthread_mutex_t running;
    atomic_int error;
    long queued, ran;
    Kernel *unqueued;
} Streamed;

static const char *(*sim_queue)(int, int64_t, void **, size_t, void (*)(void *, bool), void *);
static uint64_t (*find_stream)(void);
static _Thread_local struct { Kernel *kernel; int depth; } group;

static int make(Call call, void *input, void *output, Comm *comm) {
    switch (call.kind) {
    case SEND: return standinSend(input, call.count, call.dtype, call.peer, comm, NULL);
    case RECV: return standinRecv(output, call.count, call.dtype, call.peer, comm, NULL);
    case BROADCAST: return standinBroadcast(input, output, call.count, call.dtype, call.peer, comm, NULL);
    case ALL_GATHER: return standinAllGather(input, output, call.count, call.dtype, comm, NULL);
    case ALL_TO_ALL: return standinAlltoAll(input, output, call.count, call.dtype, comm, NULL);
    case ALL_REDUCE: return standinAllReduce(input, output, call.count, call.dtype, call.op, comm, NULL);
    default: return standinReduceScatter(input, output, call.count, call.dtype, call.op, comm, NULL);
    }
}

static void run_kernel(void *argument, bool is_replay) {
    Kernel *kernel = argument;
    Streamed *owner = kernel->owner;
    pthread_mutex_lock(&owner->running);
    int result = owner->error ?: !is_replay && kernel->number < owner->ran ? INVALID_USAGE : SUCCESS;
    if (!is_replay) owner->ran = kernel->number;
    standinGroupStart();
    for (size_t i = 0; i < kernel->count && !result; i++)
        result = make(kernel->calls[i], kernel->buffers[2 * i], kernel->buffers[2 * i + 1], owner->comm);
    int ended = standinGroupEnd();
    if (result || ended) owner->error = result ?: ended;
    /* Like NCCL's kernels, one that has failed holds its stream until the abort. */
    while (owner->error && owner->comm && !owner->comm->aborted) usleep(1000);
    pthread_mutex_unlock(&owner->running);
    if (!is_replay) free(kernel);
}

static int end_group(void) {
    if (group.depth || !group.kernel) return SUCCESS;
    group.kernel->owner->unqueued = group.kernel;
    group.kernel = NULL;
    return IN_PROGRESS;
}

static int add(Streamed *owner, void *stream, void *input, void *output, Call call) {
    if (find_stream) stream = (void *)find_stream();
    REQUIRE(stream && !owner->unqueued && owner->comm);
    Kernel *kernel = group.kernel = group.kernel ?: calloc(1, sizeof(Kernel));
    REQUIRE(kernel && kernel->count < MAX_CALLS && (!kernel->count || kernel->stream == (uint64_t)stream));
    kernel->owner = owner, kernel->stream = (uint64_t)stream;
    kernel->buffers[2 * kernel->count] = input, kernel->buffers[2 * kernel->count + 1] = output;
    kernel->calls[kernel->count++] = call;
    return end_group();
}

void streamedUse(void *queue_function) { sim_queue = queue_function; }
void streamedFindStreamsWith(void *function) { find_stream = function; }

int streamedCommGetAsyncError(Streamed *owner, int *result) {
    Kernel *kernel = owner->unqueued;
    owner->unqueued = NULL;
    if (kernel) {
        int index = (kernel->stream >> 32) - 1;
        kernel->number = ++owner->queued;
        if (sim_queue(index, (uint32_t)kernel->stream, kernel->buffers, 2 * kernel->count, run_kernel, kernel))
            owner->error = INVALID_ARGUMENT;
    }
    return *result = owner->error, SUCCESS;
}

int streamedCommInitRankConfig(Streamed **made, int size, UniqueId id, int rank, Config *config) {
    if (!(*made = calloc(1, sizeof(Streamed)))) return SYSTEM_ERROR;
    return standinCommInitRank(&(*made)->comm, size, id, rank) ?: IN_PROGRESS;
}

int streamedCommAbort(Streamed *owner) {
    owner->comm->aborted = 1;
    pthread_mutex_lock(&owner->running);
    standinCommDestroy(owner->comm);
    owner->comm = NULL, owner->error = REMOTE_ERROR;
    pthread_mutex_unlock(&owner->running);
    return SUCCESS;
}

int streamedGroupStart(void) { return group.depth++, SUCCESS; }
int streamedGroupEnd(void) { return group.depth--, end_group(); }

int streamedSend(void *input, size_t count, int dtype, int peer, Streamed *comm, void *stream) {
    return add(comm, stream, input, NULL, (Call){SEND, count, dtype, .peer = peer});
}
int streamedRecv(void *output, size_t count, int dtype, int peer, Streamed *comm, void *stream) {
    return add(comm, stream, NULL, output, (Call){RECV, count, dtype, .peer = peer});
}
int streamedBroadcast(void *input, void *output, size_t count, int dtype, int root, Streamed *comm, void *stream) {
    return add(comm, stream, input, output, (Call){BROADCAST, count, dtype, .peer = root});
}
int streamedAllGather(void *input, void *output, size_t count, int dtype, Streamed *comm, void *stream) {
    return add(comm, stream, input, output, (Call){ALL_GATHER, count, dtype});
}
int streamedAlltoAll(void *input, void *output, size_t count, int dtype, Streamed *comm, void *stream) {
    return add(comm, stream, input, output, (Call){ALL_TO_ALL, count, dtype});
}
int streamedAllReduce(void *input, void *output, size_t count, int dtype, int op, Streamed *comm, void *stream) {
    return add(comm, stream, input, output, (Call){ALL_REDUCE, count, dtype, op});
}
int streamedReduceScatter(void *input, void *output, size_t count, int dtype, int op, Streamed *comm, void *stream) {
    return add(comm, stream, input, output, (Call){REDUCE_SCATTER, count, dtype, op});
}
