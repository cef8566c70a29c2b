// A mock of NCCL among up to 8 threads of one process, on host memory. It follows NCCL's documented counts and
// numbers of types, finishes each call before it returns, and opens no socket.
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

struct Comm {
    int rank, ranks;
};
struct Id {
    char bytes[128];
};
typedef std::vector<char> Message;

static const size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
enum { INT32 = 2, INT64 = 4, FLOAT32 = 7 };
static const int INVALID_ARGUMENT = 4;
static std::mutex mutex;
static std::condition_variable posted;
static std::deque<Message> mail[8][8];
static thread_local std::vector<std::function<int()>> pending_receives;

static void post(Comm* comm, int to, const char* data, size_t bytes) {
    std::lock_guard<std::mutex> lock(mutex);
    mail[comm->rank][to].emplace_back(data, data + bytes);
    posted.notify_all();
}

static int take(Comm* comm, int from, char* data, size_t bytes) {
    std::unique_lock<std::mutex> lock(mutex);
    std::deque<Message>& box = mail[from][comm->rank];
    if (!posted.wait_for(lock, std::chrono::seconds(60), [&] { return !box.empty(); })) {
        return INVALID_ARGUMENT;
    }
    Message message = box.front();
    box.pop_front();
    if (message.size() != bytes) {
        return INVALID_ARGUMENT;
    }
    std::copy(message.begin(), message.end(), data);
    return 0;
}

template <class T> static void add(char* sums, const char* terms, size_t count) {
    for (size_t i = 0; i < count; ++i) {
        ((T*)sums)[i] += ((const T*)terms)[i];
    }
}

// Each rank gets the sum of the `count` elements that start `step` times its number into the sources.
static int reduce(const char* from, char* to, size_t count, size_t step, int type, int op, Comm* comm) {
    size_t bytes = count * SIZES[type];
    for (int rank = 0; rank < comm->ranks; ++rank) {
        post(comm, rank, from + rank * step * SIZES[type], bytes);
    }
    int status = take(comm, 0, to, bytes);
    for (int rank = 1; rank < comm->ranks; ++rank) {
        Message terms(bytes);
        status |= take(comm, rank, terms.data(), bytes);
        if (type == INT32) {
            add<int>(to, terms.data(), count);
        } else if (type == INT64) {
            add<long long>(to, terms.data(), count);
        } else if (type == FLOAT32) {
            add<float>(to, terms.data(), count);
        } else {
            status = INVALID_ARGUMENT;
        }
    }
    return op == 0 ? status : INVALID_ARGUMENT;
}

extern "C" {
const char* ncclGetErrorString(int) { return "invalid argument"; }
const char* ncclGetLastError(Comm*) { return "said the mock"; }
int ncclGetUniqueId(Id* id) {
    memset(id, 7, sizeof(Id));
    return 0;
}
int ncclCommInitRank(Comm** comm, int ranks, Id id, int rank) {
    *comm = new Comm{rank, ranks};
    return id.bytes[127] != 7;
}
int ncclCommDestroy(Comm* comm) {
    delete comm;
    return 0;
}
int ncclCommAbort(Comm* comm) {
    delete comm;
    return 0;
}
int ncclAllReduce(const char* from, char* to, size_t count, int type, int op, Comm* comm, void*) {
    return reduce(from, to, count, 0, type, op, comm);
}
int ncclReduceScatter(const char* from, char* to, size_t count, int type, int op, Comm* comm, void*) {
    return reduce(from, to, count, count, type, op, comm);
}
int ncclAllGather(const char* from, char* to, size_t count, int type, Comm* comm, void*) {
    size_t bytes = count * SIZES[type];
    int status = 0;
    for (int rank = 0; rank < comm->ranks; ++rank) {
        post(comm, rank, from, bytes);
    }
    for (int rank = 0; rank < comm->ranks; ++rank) {
        status |= take(comm, rank, to + rank * bytes, bytes);
    }
    return status;
}
int ncclBroadcast(const char* from, char* to, size_t count, int type, int root, Comm* comm, void*) {
    for (int rank = 0; rank < comm->ranks && comm->rank == root; ++rank) {
        post(comm, rank, from, count * SIZES[type]);
    }
    return take(comm, root, to, count * SIZES[type]);
}
int ncclSend(const char* from, size_t count, int type, int rank, Comm* comm, void*) {
    post(comm, rank, from, count * SIZES[type]);
    return 0;
}
int ncclRecv(char* to, size_t count, int type, int rank, Comm* comm, void*) {
    pending_receives.push_back([=] { return take(comm, rank, to, count * SIZES[type]); });
    return 0;
}
int ncclGroupStart() {
    pending_receives.clear();
    return 0;
}
int ncclGroupEnd() {
    int status = 0;
    for (auto& receive : pending_receives) {
        status |= receive();
    }
    return status;
}
}
