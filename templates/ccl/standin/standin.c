/* Stands in for a vendor's NCCL-like library, with host memory and local sockets. Linux only.
 *
 * It holds its callers to NCCL's rules:
 * - The first message in each direction between two ranks waits for the peer's, and so does its whole group.
 * - Calls that name a stream run one at a time, in the order of their launch, whatever their communicator.
 * - A non-blocking communicator takes no call while one is in progress.
 * - Only a non-blocking communicator can be aborted, and only with no thread inside a call or an open group.
 */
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

enum { SUCCESS, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS };
enum { INT32 = 2, INT64 = 4, FLOAT32 = 7, FLOAT64 = 8, BFLOAT16 = 9, DTYPES };
enum { OP_SUM = 0, OP_PRODUCT = 1, OPS = 4, MAX_MADE_OPS = 4, SCALAR_ON_HOST = 1, MAX_RANKS = 256 };
/* Two ranks have a socket for data, and one for connecting each direction of their messages. */
enum { DATA, UPWARD, DOWNWARD, LANES, MAX_LINKS = LANES * MAX_RANKS };
static const size_t WIDTH[DTYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

typedef struct { unsigned char bytes[ID_BYTES]; } UniqueId;
typedef struct { size_t size; unsigned magic, version; int blocking; } Config;
typedef struct { int link; short direction; char *data; size_t left; } Message;
typedef struct { char *output, *parts; size_t count; int dtype, op; } Reduction;
typedef struct { int is_made, dtype; double factor; } MadeOp;
typedef struct { Message *messages; size_t count; Reduction reduction; void *stream; } Job;
typedef struct Comm {
    int rank, size, blocking, has_thread, sockets[MAX_LINKS];
    char connected[MAX_LINKS], token;
    atomic_int state, aborted, callers;
    UniqueId id;
    MadeOp made_ops[MAX_MADE_OPS];
    Job job;
    pthread_t thread;
    struct Comm *launched_next;
} Comm;

/* What this thread has queued since its last launch. */
static _Thread_local struct { Comm *comm; Job job; int depth; } queue;
/* The communicators whose jobs are on the device, of which only the first runs. */
static struct { pthread_mutex_t lock; Comm *first; } device = {PTHREAD_MUTEX_INITIALIZER};

#define REQUIRE(condition) do { if (!(condition)) return INVALID_ARGUMENT; } while (0)
#define IS_MADE(op) (op >= OPS && op < OPS + MAX_MADE_OPS && comm->made_ops[op - OPS].is_made)
#define REQUIRE_CALL(op) \
    REQUIRE(comm && dtype >= 0 && dtype < DTYPES && op >= 0 && ACCEPTS(dtype, op, stream)); \
    REQUIRE(op < OPS || (IS_MADE(op) && comm->made_ops[op - OPS].dtype == dtype)); \
    REQUIRE(comm->state != IN_PROGRESS); \
    queue.job.stream = stream
#define FOR_EACH_RANK(peer) for (int peer = 0; peer < comm->size; peer++)
#define FOR_EACH_LINK(link) for (int link = 0; link < LANES * comm->size; link++)

static void post(Comm *comm, short direction, int link, char *data, size_t bytes) {
    if (!queue.comm) queue.comm = comm, comm->callers++;
    queue.job.messages = realloc(queue.job.messages, (queue.job.count + 1) * sizeof(Message));
    if (!queue.job.messages) abort();
    queue.job.messages[queue.job.count++] = (Message){link, direction, data, bytes};
}

/* Sends peer p the bytes at input + p * stride, and receives part p of output from it. */
static void post_parts(Comm *comm, char *input, size_t stride, char *output, size_t bytes) {
    memmove(output + comm->rank * bytes, input + comm->rank * stride, bytes);
    FOR_EACH_RANK(peer) if (peer != comm->rank) {
        post(comm, POLLOUT, peer, input + peer * stride, bytes);
        post(comm, POLLIN, peer, output + peer * bytes, bytes);
    }
}

/* Moves the job's data, or else the tokens that connect its messages. */
static int exchange(Comm *comm, int is_data) {
    struct pollfd waiting[MAX_LINKS];
    while (!comm->aborted) {
        int unfinished = 0;
        FOR_EACH_LINK(link) waiting[link] = (struct pollfd){.fd = -1};
        for (Message *m = comm->job.messages; m < comm->job.messages + comm->job.count; m++) {
            if (!m->left || (m->link < comm->size) != is_data || waiting[m->link].events & m->direction) continue;
            int fd = comm->sockets[m->link];
            ssize_t moved = m->direction == POLLOUT ? send(fd, m->data, m->left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                                    : recv(fd, m->data, m->left, MSG_DONTWAIT);
            if (moved > 0) m->data += moved, m->left -= moved;
            else if (moved == 0 || (errno != EAGAIN && errno != EINTR)) return REMOTE_ERROR;
            if (m->left) waiting[m->link].fd = fd, waiting[m->link].events |= m->direction, unfinished = 1;
        }
        if (!unfinished) return SUCCESS;
        poll(waiting, LANES * comm->size, 20);
    }
    return REMOTE_ERROR;
}

/* Puts a communicator last on the device, or takes it off. */
static void set_launched(Comm *comm, int is_launched) {
    pthread_mutex_lock(&device.lock);
    Comm **place = &device.first;
    while (*place && *place != comm) place = &(*place)->launched_next;
    *place = is_launched ? comm : comm->launched_next;
    comm->launched_next = NULL;
    pthread_mutex_unlock(&device.lock);
}

static int must_wait_for_device(Comm *comm) {
    pthread_mutex_lock(&device.lock);
    int is_first = device.first == comm;
    pthread_mutex_unlock(&device.lock);
    return !is_first && !comm->aborted;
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

static void *run_job(void *argument) {
    Comm *comm = argument;
    int result = exchange(comm, 0);
    while (result == SUCCESS && comm->job.stream && must_wait_for_device(comm)) usleep(100);
    if (result == SUCCESS) result = exchange(comm, 1);
    if (comm->job.stream) set_launched(comm, 0);
    Reduction r = comm->job.reduction;
    if (result == SUCCESS && r.parts) result = fold(r.output, r.parts, comm->size, r.count, r.dtype, r.op);
    free(r.parts);
    free(comm->job.messages);
    comm->state = result;
    return NULL;
}

static void join(Comm *comm) {
    if (comm->has_thread) pthread_join(comm->thread, NULL);
    comm->has_thread = 0;
}

/* Runs a task, on a thread of its own unless the communicator is blocking. */
static int start(Comm *comm, void *(*task)(void *)) {
    if (comm->blocking) return task(comm), comm->state;
    join(comm);
    comm->state = IN_PROGRESS;
    if (pthread_create(&comm->thread, NULL, task, comm)) abort();
    comm->has_thread = 1;
    return IN_PROGRESS;
}

static int launch(Comm *comm) {
    Job job = queue.job;
    if (!queue.comm) comm->callers++;
    queue.comm = NULL, queue.job = (Job){0};
    int result = comm->state;
    if (result == SUCCESS) {
        comm->job = job;
        if (job.stream) set_launched(comm, 1);
        result = start(comm, run_job);
    } else {
        free(job.reduction.parts);
        free(job.messages);
    }
    comm->callers--;
    return result;
}

static int reduce(Comm *comm, char *input, size_t stride, char *output, size_t count, int dtype, int op) {
    REQUIRE(input && output);
    size_t bytes = comm->size * count * WIDTH[dtype];
    char *parts = malloc(op >= OPS ? 2 * bytes : bytes);
    if (!parts) return SYSTEM_ERROR;
    if (op >= OPS) { /* Each rank has a factor of its own, so the products travel. They follow the parts. */
        double factor = comm->made_ops[op - OPS].factor;
        char *products = parts + bytes;
        for (size_t i = 0; i < (stride ? comm->size : 1) * count; i++)
            if (dtype == FLOAT32) ((float *)products)[i] = ((float *)input)[i] * (float)factor;
            else ((double *)products)[i] = ((double *)input)[i] * factor;
        input = products, op = OP_SUM;
    }
    post_parts(comm, input, stride, parts, count * WIDTH[dtype]);
    queue.job.reduction = (Reduction){output, parts, count, dtype, op};
    return launch(comm);
}

static struct sockaddr_un address_of(const UniqueId *id, int rank) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    uint64_t random[2];
    memcpy(random, id->bytes + ID_BYTES - sizeof random, sizeof random);
    snprintf(address.sun_path + 1, 64, "standin-%lx-%lx-%d", random[0], random[1], rank);
    return address;
}

static int is_readable(Comm *comm, int fd) {
    while (!comm->aborted)
        if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 20) > 0) return 1;
    return 0;
}

static int connect_ranks(Comm *comm, int server) {
    struct sockaddr_un own = address_of(&comm->id, comm->rank);
    if (bind(server, (struct sockaddr *)&own, sizeof own) || listen(server, MAX_LINKS)) return SYSTEM_ERROR;
    FOR_EACH_LINK(link) if (link % comm->size < comm->rank) {
        int peer = link % comm->size, their_link = link - peer + comm->rank;
        struct sockaddr_un theirs = address_of(&comm->id, peer);
        int fd = comm->sockets[link] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        while (connect(fd, (struct sockaddr *)&theirs, sizeof theirs)) {
            if (comm->aborted || (errno != ECONNREFUSED && errno != EINTR)) return SYSTEM_ERROR;
            usleep(1000);
        }
        if (send(fd, &their_link, sizeof(int), MSG_NOSIGNAL) != sizeof(int)) return REMOTE_ERROR;
    }
    for (int left = LANES * (comm->size - comm->rank - 1); left; left--) {
        if (!is_readable(comm, server)) return REMOTE_ERROR;
        int link, fd = TEMP_FAILURE_RETRY(accept4(server, NULL, NULL, SOCK_CLOEXEC));
        if (fd < 0) return SYSTEM_ERROR;
        if (!is_readable(comm, fd) || recv(fd, &link, sizeof link, MSG_WAITALL) != sizeof link)
            return close(fd), REMOTE_ERROR;
        if (link < 0 || link >= LANES * comm->size) return close(fd), INVALID_USAGE;
        comm->sockets[link] = fd;
    }
    return SUCCESS;
}

static void *run_init(void *argument) {
    Comm *comm = argument;
    int server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int result = connect_ranks(comm, server);
    close(server);
    comm->state = result;
    return NULL;
}

int API(GetVersion)(int *version) { return *version = 10000, SUCCESS; }

const char *API(GetErrorString)(int result) {
    switch (result) {
    case SUCCESS: return "no error";
    case INVALID_ARGUMENT: return "invalid argument";
    case INVALID_USAGE: return "invalid usage";
    case IN_PROGRESS: return "in progress";
    case REMOTE_ERROR: return "a peer has gone, or the communicator was aborted";
    default: return "system error";
    }
}

int API(GetUniqueId)(UniqueId *id) {
    return getrandom(id->bytes, ID_BYTES, 0) == ID_BYTES ? SUCCESS : SYSTEM_ERROR;
}

int API(CommGetAsyncError)(Comm *comm, int *result) { return *result = comm->state, SUCCESS; }

int API(CommDestroy)(Comm *comm) {
    join(comm);
    FOR_EACH_LINK(link) close(comm->sockets[link]);
    free(comm);
    return SUCCESS;
}

/* Where this refuses, NCCL may hang or use freed memory. */
int API(CommAbort)(Comm *comm) {
    if (comm->blocking || comm->callers) return INVALID_USAGE;
    comm->aborted = 1;
    return API(CommDestroy)(comm);
}

int API(CommInitRankConfig)(Comm **made, int size, UniqueId id, int rank, Config *config) {
    REQUIRE(0 <= rank && rank < size && size <= MAX_RANKS);
    REQUIRE(!config || (config->size >= sizeof(Config) && config->magic == 0xcafebeef));
    Comm *comm = malloc(sizeof(Comm));
    if (!comm) return SYSTEM_ERROR;
    *comm = (Comm){.rank = rank, .size = size, .id = id, .blocking = !config || config->blocking};
    FOR_EACH_LINK(link) comm->sockets[link] = -1;
    int result = start(comm, run_init);
    if (result == SUCCESS || result == IN_PROGRESS) *made = comm;
    else API(CommDestroy)(comm);
    return result;
}

int API(CommInitRank)(Comm **made, int size, UniqueId id, int rank) {
    return API(CommInitRankConfig)(made, size, id, rank, NULL);
}

int API(GroupStart)(void) { return queue.depth++, SUCCESS; }

int API(GroupEnd)(void) {
    return !queue.depth ? INVALID_USAGE : --queue.depth || !queue.comm ? SUCCESS : launch(queue.comm);
}

static int message(short direction, void *buffer, size_t count, int dtype, int peer, Comm *comm, void *stream) {
    REQUIRE_CALL(OP_SUM);
    REQUIRE(ADDRESS(buffer) && peer >= 0 && peer < comm->size && peer != comm->rank);
    int link = ((direction == POLLOUT) == (peer > comm->rank) ? UPWARD : DOWNWARD) * comm->size + peer;
    if (!comm->connected[link]) {
        comm->connected[link] = 1;
        post(comm, POLLOUT, link, &comm->token, 1);
        post(comm, POLLIN, link, &comm->token, 1);
    }
    post(comm, direction, peer, ADDRESS(buffer), count * WIDTH[dtype]);
    return queue.depth ? SUCCESS : launch(comm);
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
    return launch(comm);
}

int API(AllGather)(void *input, void *output, size_t count, int dtype, Comm *comm, void *stream) {
    REQUIRE_CALL(OP_SUM);
    REQUIRE(ADDRESS(input) && ADDRESS(output));
    post_parts(comm, ADDRESS(input), 0, ADDRESS(output), count * WIDTH[dtype]);
    return launch(comm);
}

int API(AlltoAll)(void *input, void *output, size_t count, int dtype, Comm *comm, void *stream) {
    REQUIRE_CALL(OP_SUM);
    REQUIRE(ADDRESS(input) && ADDRESS(output));
    size_t bytes = PER_PEER(count, comm->size) * WIDTH[dtype];
    post_parts(comm, ADDRESS(input), bytes, ADDRESS(output), bytes);
    return launch(comm);
}

int API(RedOpCreatePreMulSum)(int *op, void *scalar, int dtype, int residence, Comm *comm) {
    REQUIRE(comm && comm->state != IN_PROGRESS && residence == SCALAR_ON_HOST);
    REQUIRE(dtype == FLOAT32 || dtype == FLOAT64);
    for (int i = 0; i < MAX_MADE_OPS; i++) if (!comm->made_ops[i].is_made) {
        comm->made_ops[i] = (MadeOp){1, dtype, dtype == FLOAT32 ? *(float *)scalar : *(double *)scalar};
        return *op = OPS + i, SUCCESS;
    }
    return INVALID_USAGE;
}

int API(RedOpDestroy)(int op, Comm *comm) {
    REQUIRE(comm && comm->state != IN_PROGRESS && IS_MADE(op));
    return comm->made_ops[op - OPS].is_made = 0, SUCCESS;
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
