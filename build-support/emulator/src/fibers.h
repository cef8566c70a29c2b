// Runs the threads of one block after another as fibers.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>

// The linker marks the ends of the section that holds all shared variables, and this one makes sure that it exists.
static char some_shared __attribute__((used, section("emulated_shared")));
extern char __start_emulated_shared[] __attribute__((visibility("hidden")));
extern char __stop_emulated_shared[] __attribute__((visibility("hidden")));

namespace emulator {

constexpr unsigned WARP = FBGEMM_EMULATOR;
constexpr unsigned MAX_THREADS = 1024;
constexpr unsigned STACK = 128 << 10;

enum State { READY, AT_BARRIER, IN_WARP_STEP, DONE };

struct Fiber {
    jmp_buf resume;
    bool started;
    State state;
    // A warp-wide step: who takes part, what this lane gives and asks for, and what it gets.
    unsigned long long among;
    unsigned long long votes;
    unsigned given;
    unsigned source;
    unsigned taken;
};

static Fiber fibers[MAX_THREADS];
static unsigned thread;
static unsigned threads;
static unsigned block;
static unsigned blocks;
static unsigned launches;
static void (*body)(const void*);
static const void* params;
static jmp_buf scheduler;
static sigjmp_buf stopped;
static const char* volatile reason;
static pthread_t host_thread;

[[noreturn]] static void stop(const char* why) {
    reason = why;
    siglongjmp(stopped, 1);
}

static void wait_in(State state) {
    fibers[thread].state = state;
    if (!_setjmp(fibers[thread].resume)) {
        _longjmp(scheduler, 1);
    }
}

static void fiber_main() {
    for (;;) {
        body(params);
        wait_in(DONE);
    }
}

static void resume(unsigned id) {
    static char* stacks =
        (char*)mmap(0, MAX_THREADS * STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    static ucontext_t start;
    thread = id;
    if (_setjmp(scheduler)) {
        return;
    }
    if (fibers[id].started) {
        _longjmp(fibers[id].resume, 1);
    }
    fibers[id].started = true;
    getcontext(&start);
    start.uc_stack.ss_sp = stacks + id * STACK;
    start.uc_stack.ss_size = STACK;
    makecontext(&start, fiber_main, 0);
    setcontext(&start);
}

// Waits until all lanes `among` are here. Then `taken` is what lane `source` gave, and `votes` who gave nonzero.
static Fiber& warp_step(unsigned long long among, unsigned given, unsigned source) {
    Fiber& self = fibers[thread];
    if (!(among >> thread % WARP & 1) || source >= WARP || !(among >> source & 1)) {
        stop("a shuffle with a lane outside its group");
    }
    self.among = among;
    self.given = given;
    self.source = source;
    wait_in(IN_WARP_STEP);
    return self;
}

// Completes the steps that all their lanes have reached.
static bool finish_warp_steps(Fiber* warp) {
    bool any = false;
    for (unsigned lane = 0; lane < WARP; ++lane) {
        unsigned long long among = warp[lane].among;
        unsigned long long here = 0;
        unsigned long long votes = 0;
        if (warp[lane].state != IN_WARP_STEP || (unsigned)__builtin_ctzll(among) != lane) {
            continue;
        }
        for (unsigned other = lane; other < WARP && among >> other; ++other) {
            if (warp[other].state != IN_WARP_STEP || warp[other].among != among) {
                continue;
            }
            here |= 1ull << other;
            votes |= (unsigned long long)(warp[other].given != 0) << other;
        }
        if (here != among) {
            continue;
        }
        for (unsigned other = lane; other < WARP && among >> other; ++other) {
            if (among >> other & 1) {
                warp[other].taken = warp[warp[other].source].given;
                warp[other].votes = votes;
                warp[other].state = READY;
            }
        }
        any = true;
    }
    return any;
}

static void run_block(bool backwards) {
    __builtin_memset(__start_emulated_shared, 0xFF, __stop_emulated_shared - __start_emulated_shared);
    for (unsigned id = 0; id < threads; ++id) {
        fibers[id].state = READY;
    }
    for (;;) {
        for (unsigned w = 0; w < threads / WARP; ++w) {
            unsigned first = (backwards ? threads / WARP - 1 - w : w) * WARP;
            do {
                for (unsigned lane = 0; lane < WARP; ++lane) {
                    unsigned id = first + (backwards ? WARP - 1 - lane : lane);
                    if (fibers[id].state == READY) {
                        resume(id);
                    }
                }
            } while (finish_warp_steps(fibers + first));
        }
        unsigned counts[4] = {};
        for (unsigned id = 0; id < threads; ++id) {
            ++counts[fibers[id].state];
        }
        if (counts[DONE] == threads) {
            return;
        }
        if (counts[IN_WARP_STEP]) {
            stop("a shuffle or ballot that not all of its lanes reach");
        }
        if (counts[DONE]) {
            stop("a barrier that not all threads reach");
        }
        for (unsigned id = 0; id < threads; ++id) {
            fibers[id].state = READY;
        }
    }
}

static void on_signal(int number) {
    // Another thread's crash is its own: it meets the default action when the instruction runs again.
    if (!pthread_equal(pthread_self(), host_thread)) {
        signal(number, SIG_DFL);
    } else if (number == SIGSEGV || number == SIGBUS) {
        stop("an access outside every buffer");
    } else if (number == SIGFPE) {
        stop("a division by zero");
    } else {
        stop("a misaligned access, an index outside an array, or an oversized shift");
    }
}

static const char* launch(void (*kernel)(const void*), unsigned grid, unsigned size, const void* argument) {
    static const int numbers[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
    static struct sigaction earlier[5];
    body = kernel;
    params = argument;
    blocks = grid;
    threads = size;
    reason = 0;
    host_thread = pthread_self();
    ++launches;
    struct sigaction action = {};
    action.sa_handler = on_signal;
    for (unsigned i = 0; i < 5; ++i) {
        sigaction(numbers[i], &action, &earlier[i]);
    }
    if (!sigsetjmp(stopped, 1)) {
        for (block = 0; block < blocks; ++block) {
            run_block((block + launches) % 2);
        }
    } else {
        for (Fiber& fiber : fibers) {
            fiber.started = false;
        }
    }
    for (unsigned i = 0; i < 5; ++i) {
        sigaction(numbers[i], &earlier[i], 0);
    }
    return reason;
}

}  // namespace emulator
