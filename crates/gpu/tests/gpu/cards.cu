// Uses as much shared memory as it is told to, and asks for more resident blocks than some cards have.
#include "prelude.cuh"

STRUCT(Filled);

KERNEL(fill_shared_memory, 8) {
    SHARED u32 words[KIBIBYTES * 256];
    for (u32 i = thread_id(); i < KIBIBYTES * 256; i += THREADS) {
        words[i] = i % THREADS;
    }
    sync_block();
    p.to[thread_id()] = words[KIBIBYTES * 256 - 1 - thread_id()];
}
