/* Stands in for a vendor's NCCL-like library: host memory, local sockets, blocking calls. Linux only. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* The conventions in which vendors differ. These are NCCL's. */
#ifndef API
#define API(name) standin##name
#define ID_BYTES 128
#define OP_MAX 2
#define OP_MIN 3
#define PER_PEER(count, ranks) (count)
#define ADDRESS(buffer) ((char *)(buffer))
#define ACCEPTS(dtype, op, stream) 1
#endif

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { INT32 = 2, INT64 = 4, FLOAT32 = 7, FLOAT64 = 8, BFLOAT16 = 9, DTYPES };
enum { OP_SUM = 0, OP_PRODUCT = 1, OPS = 4, MAX_RANKS = 256 };
static const size_t WIDTH[DTYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

typedef struct { unsigned char bytes[ID_BYTES]; } UniqueId;
typedef struct { int rank, size, sockets[MAX_RANKS]; atomic_int error; pthread_mutex_t busy; } Comm;
typedef struct { int peer; short direction; char *data; size_t left; } Message;

/* What this thread has queued since its last exchange. */
static _Thread_local struct { Comm *comm; Message *messages; size_t count; int depth; } queue;

#define REQUIRE(condition) do { if (!(condition)) return INVALID_ARGUMENT; } while (0)
#define REQUIRE_CALL(op) \
    REQUIRE(comm && dtype >= 0 && dtype < DTYPES && op >= 0 && op < OPS && ACCEPTS(dtype, op, stream))
#define FOR_EACH_RANK(peer) for (int peer = 0; peer < comm->size; peer++)

static void post(Comm *comm, short direction, int peer, char *data, size_t bytes) {
    queue.comm = comm;
    queue.messages = realloc(queue.messages, (queue.count + 1) * sizeof(Message));
    if (!queue.messages) abort();
    queue.messages[queue.count++] = (Message){peer, direction, data, bytes};
}

/* Moves what the sockets will take of each peer's first unfinished send and receive. */
static int advance(Comm *comm, struct pollfd *waiting) {
    int unfinished = 0;
    FOR_EACH_RANK(peer) waiting[peer] = (struct pollfd){.fd = -1};
    for (Message *m = queue.messages; m < queue.messages + queue.count; m++) {
        if (!m->left || waiting[m->peer].events & m->direction) continue;
        int fd = comm->sockets[m->peer];
        ssize_t moved = m->direction == POLLOUT ? send(fd, m->data, m->left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                                : recv(fd, m->data, m->left, MSG_DONTWAIT);
        if (moved > 0) m->data += moved, m->left -= moved;
        else if (moved == 0 || (errno != EAGAIN && errno != EINTR)) comm->error = REMOTE_ERROR;
        if (m->left) waiting[m->peer].fd = fd, waiting[m->peer].events |= m->direction, unfinished = 1;
    }
    return unfinished;
}

static int exchange(void) {
    Comm *comm = queue.comm;
    if (!queue.count) return SUCCESS;
    struct pollfd waiting[MAX_RANKS];
    pthread_mutex_lock(&comm->busy);
    while (advance(comm, waiting) && !comm->error) poll(waiting, comm->size, -1);
    int result = comm->error;
    pthread_mutex_unlock(&comm->busy);
    free(queue.messages);
    queue.messages = NULL, queue.count = 0;
    return result;
}

/* Sends peer p the bytes at input + p * stride, and receives part p of output from it. */
static int swap_parts(Comm *comm, char *input, size_t stride, char *output, size_t bytes) {
    memmove(output + comm->rank * bytes, input + comm->rank * stride, bytes);
    FOR_EACH_RANK(peer) if (peer != comm->rank) {
        post(comm, POLLOUT, peer, input + peer * stride, bytes);
        post(comm, POLLIN, peer, output + peer * bytes, bytes);
    }
    return exchange();
}

static float from_bfloat16(uint16_t value) {
    return (union { uint32_t bits; float number; }){.bits = (uint32_t)value << 16}.number;
}

static uint16_t to_bfloat16(float value) {
    uint32_t bits = (union { float number; uint32_t bits; }){.number = value}.bits;
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* The test b != b lets a NaN win MAX and MIN. */
#define COMBINE(a, b) (op == OP_SUM ? a + b : op == OP_PRODUCT ? a * b \
                       : b != b || (op == OP_MAX ? b > a : b < a) ? b : a)
#define FOLD(Stored, Exact, load, store) \
    for (size_t i = 0; i < count; i++) { \
        Exact total = load(((Stored *)parts)[i]); \
        for (int rank = 1; rank < ranks; rank++) { \
            Exact next = load(((Stored *)parts)[rank * count + i]); \
            total = COMBINE(total, next); \
        } \
        ((Stored *)output)[i] = store(total); \
    } \
    return SUCCESS

static int fold(char *output, char *parts, int ranks, size_t count, int dtype, int op) {
    switch (dtype) {
    case INT32: FOLD(int32_t, int32_t, , );
    case INT64: FOLD(int64_t, int64_t, , );
    case FLOAT32: FOLD(float, float, , );
    case FLOAT64: FOLD(double, double, , );
    case BFLOAT16: FOLD(uint16_t, float, from_bfloat16, to_bfloat16);
    default: return INVALID_ARGUMENT;
    }
}

static int reduce(Comm *comm, char *input, size_t stride, char *output, size_t count, int dtype, int op) {
    REQUIRE(input && output);
    int ranks = comm->size;
    char *parts = malloc(ranks * count * WIDTH[dtype]);
    if (!parts) return SYSTEM_ERROR;
    int result = swap_parts(comm, input, stride, parts, count * WIDTH[dtype]);
    if (result == SUCCESS) result = fold(output, parts, ranks, count, dtype, op);
    free(parts);
    return result;
}

static struct sockaddr_un address_of(const UniqueId *id, int rank) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    uint64_t random[2];
    memcpy(random, id->bytes + ID_BYTES - sizeof random, sizeof random);
    snprintf(address.sun_path + 1, 64, "standin-%lx-%lx-%d", random[0], random[1], rank);
    return address;
}

static int connect_ranks(Comm *comm, const UniqueId *id, int server) {
    struct sockaddr_un own = address_of(id, comm->rank);
    if (bind(server, (struct sockaddr *)&own, sizeof own) || listen(server, MAX_RANKS)) return SYSTEM_ERROR;
    for (int peer = 0; peer < comm->rank; peer++) {
        struct sockaddr_un theirs = address_of(id, peer);
        int fd = comm->sockets[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        while (connect(fd, (struct sockaddr *)&theirs, sizeof theirs)) {
            if (errno != ECONNREFUSED && errno != EINTR) return SYSTEM_ERROR;
            usleep(1000);
        }
        if (send(fd, &comm->rank, sizeof(int), MSG_NOSIGNAL) != sizeof(int)) return REMOTE_ERROR;
    }
    for (int accepted = comm->rank + 1; accepted < comm->size; accepted++) {
        int peer, fd = TEMP_FAILURE_RETRY(accept4(server, NULL, NULL, SOCK_CLOEXEC));
        if (TEMP_FAILURE_RETRY(recv(fd, &peer, sizeof peer, MSG_WAITALL)) != sizeof peer) return REMOTE_ERROR;
        if (peer <= comm->rank || peer >= comm->size) return INVALID_USAGE;
        comm->sockets[peer] = fd;
    }
    return SUCCESS;
}

int API(GetVersion)(int *version) { return *version = 10000, SUCCESS; }

const char *API(GetErrorString)(int result) {
    switch (result) {
    case SUCCESS: return "no error";
    case INVALID_ARGUMENT: return "invalid argument";
    case INVALID_USAGE: return "invalid usage";
    case REMOTE_ERROR: return "a peer has gone, or the communicator was aborted";
    default: return "system error";
    }
}

int API(GetUniqueId)(UniqueId *id) {
    return getrandom(id->bytes, ID_BYTES, 0) == ID_BYTES ? SUCCESS : SYSTEM_ERROR;
}

int API(CommGetAsyncError)(Comm *comm, int *result) { return *result = comm->error, SUCCESS; }

int API(CommDestroy)(Comm *comm) {
    FOR_EACH_RANK(peer) close(comm->sockets[peer]);
    free(comm);
    return SUCCESS;
}

int API(CommAbort)(Comm *comm) {
    comm->error = REMOTE_ERROR;
    FOR_EACH_RANK(peer) shutdown(comm->sockets[peer], SHUT_RDWR);
    pthread_mutex_lock(&comm->busy); /* until the blocked call has left */
    pthread_mutex_unlock(&comm->busy);
    return API(CommDestroy)(comm);
}

int API(CommInitRank)(Comm **made, int size, UniqueId id, int rank) {
    REQUIRE(0 <= rank && rank < size && size <= MAX_RANKS);
    Comm *comm = malloc(sizeof(Comm));
    if (!comm) return SYSTEM_ERROR;
    *comm = (Comm){.rank = rank, .size = size, .busy = PTHREAD_MUTEX_INITIALIZER};
    FOR_EACH_RANK(peer) comm->sockets[peer] = -1;
    int server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int result = connect_ranks(comm, &id, server);
    close(server);
    if (result == SUCCESS) *made = comm;
    else API(CommDestroy)(comm);
    return result;
}

int API(GroupStart)(void) { return queue.depth++, SUCCESS; }

int API(GroupEnd)(void) { return !queue.depth ? INVALID_USAGE : --queue.depth ? SUCCESS : exchange(); }

static int message(short direction, void *buffer, size_t count, int dtype, int peer, Comm *comm, void *stream) {
    REQUIRE_CALL(OP_SUM);
    REQUIRE(ADDRESS(buffer) && peer >= 0 && peer < comm->size && peer != comm->rank);
    post(comm, direction, peer, ADDRESS(buffer), count * WIDTH[dtype]);
    return queue.depth ? SUCCESS : exchange();
}

int API(Send)(void *input, size_t count, int dtype, int peer, Comm *comm, void *stream) {
    return message(POLLOUT, input, count, dtype, peer, comm, stream);
}

int API(Recv)(void *output, size_t count, int dtype, int peer, Comm *comm, void *stream) {
    return message(POLLIN, output, count, dtype, peer, comm, stream);
}

int API(Broadcast)(void *input, void *output, size_t count, int dtype, int root, Comm *comm, void *stream) {
    REQUIRE_CALL(OP_SUM);
    REQUIRE(ADDRESS(input) && ADDRESS(output) && root >= 0 && root < comm->size);
    size_t bytes = count * WIDTH[dtype];
    if (comm->rank == root) {
        memmove(ADDRESS(output), ADDRESS(input), bytes);
        FOR_EACH_RANK(peer) if (peer != root) post(comm, POLLOUT, peer, ADDRESS(input), bytes);
    } else {
        post(comm, POLLIN, root, ADDRESS(output), bytes);
    }
    return exchange();
}

int API(AllGather)(void *input, void *output, size_t count, int dtype, Comm *comm, void *stream) {
    REQUIRE_CALL(OP_SUM);
    REQUIRE(ADDRESS(input) && ADDRESS(output));
    return swap_parts(comm, ADDRESS(input), 0, ADDRESS(output), count * WIDTH[dtype]);
}

int API(AlltoAll)(void *input, void *output, size_t count, int dtype, Comm *comm, void *stream) {
    REQUIRE_CALL(OP_SUM);
    REQUIRE(ADDRESS(input) && ADDRESS(output));
    size_t bytes = PER_PEER(count, comm->size) * WIDTH[dtype];
    return swap_parts(comm, ADDRESS(input), bytes, ADDRESS(output), bytes);
}

int API(AllReduce)(void *input, void *output, size_t count, int dtype, int op, Comm *comm, void *stream) {
    REQUIRE_CALL(op);
    return reduce(comm, ADDRESS(input), 0, ADDRESS(output), count, dtype, op);
}

/* Every rank's output is written, not only the root's. */
int API(Reduce)(void *input, void *output, size_t count, int dtype, int op, int root, Comm *comm, void *stream) {
    return API(AllReduce)(input, output, count, dtype, op, comm, stream);
}

int API(ReduceScatter)(void *input, void *output, size_t count, int dtype, int op, Comm *comm, void *stream) {
    REQUIRE_CALL(op);
    return reduce(comm, ADDRESS(input), count * WIDTH[dtype], ADDRESS(output), count, dtype, op);
}
