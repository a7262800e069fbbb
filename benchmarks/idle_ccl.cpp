// An NCCL-like library whose calls do nothing, and succeed.

#define IDLE(call) \
  int idle##call() { return 0; }

struct Id {
  char bytes[128];
};

extern "C" {
IDLE(GetVersion) IDLE(GetUniqueId) IDLE(CommAbort) IDLE(CommDestroy) IDLE(GroupStart) IDLE(GroupEnd)
IDLE(Send) IDLE(Recv) IDLE(Broadcast) IDLE(AllReduce) IDLE(Reduce) IDLE(AllGather) IDLE(ReduceScatter) IDLE(AlltoAll)

const char* idleGetErrorString() { return ""; }
int idleCommGetAsyncError(void*, int* result) { return *result = 0; }
int idleCommInitRank(void** comm) { return *comm = comm, 0; }
// "In progress" shows that the communicator is nonblocking.
int idleCommInitRankConfig(void** comm) { return *comm = comm, 7; }
}
