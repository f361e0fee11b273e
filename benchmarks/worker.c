/* An ordinary CUDA program that times what it is told to. One command a line; one line of numbers back.
 *
 *     open | close               a context                         result, clock in ns
 *     alloc ID BYTES | free ID   one block                         result, ns, requests sent
 *     hold COUNT BYTES           keep that many blocks live        result
 *     pairs COUNT ORDER          replace a live block, COUNT times ns of CPU time a pair
 *     threads COUNT THREADS      that many pairs in each thread    ns a pair
 *     mallocs COUNT              the same with malloc              ns a pair
 *     infos COUNT                cuMemGetInfo                      ns a call, requests sent
 *     launches COUNT             an empty kernel                   ns of CPU time a launch
 *     touch ID                   read a byte of that block         result, ns
 *     own NAME                   is this the driver's own pointer? 0 or 1
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MAX_BLOCKS = 1 << 17, MAX_THREADS = 8 };
enum order { NEWEST, OLDEST, RANDOM };

static CUcontext context;
static CUdeviceptr blocks[MAX_BLOCKS];
static long live, block_bytes;
static _Atomic long requests;

/* The program exports this, so it sees each message that the shim sends. */
ssize_t sendmsg(int descriptor, const struct msghdr *message, int flags) {
    requests++;
    return syscall(SYS_sendmsg, descriptor, message, flags);
}

static long long now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void must(CUresult result) {
    if (result) {
        fprintf(stderr, "a timed call gave %d\n", result);
        exit(1);
    }
}

static CUresult open_context(void) {
    CUresult result = cuInit(0);
    if (!result)
        result = cuDevicePrimaryCtxRetain(&context, 0);
    return result ? result : cuCtxSetCurrent(context);
}

static CUresult hold(long count, long bytes) {
    while (live > (bytes == block_bytes ? count : 0))
        must(cuMemFree(blocks[--live]));
    for (block_bytes = bytes; live < count; live++) {
        CUresult result = cuMemAlloc(&blocks[live], (size_t)bytes);
        if (result)
            return result;
    }
    return CUDA_SUCCESS;
}

struct task {
    long count, order;
    pthread_barrier_t *start;
    double pair_ns;
    long long began, ended;
};

/* The block to free next. It is chosen a pair ahead, so that its miss in the cache is not timed. */
static CUdeviceptr *next_victim(long order) {
    static long oldest;
    static uint64_t seed = 1;
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    oldest = oldest + 1 < live ? oldest + 1 : 0;
    CUdeviceptr *slot = &blocks[order == OLDEST ? oldest : (long)((seed >> 32) * live >> 32)];
    __builtin_prefetch(slot, 1);
    return slot;
}

/* CPU time, so that a wait for a core is left out when processes outnumber them. */
static void *pairs(void *argument) {
    static CUdeviceptr *victim = blocks;
    struct task *task = argument;
    must(cuCtxSetCurrent(context));
    pthread_barrier_wait(task->start);
    task->began = now(CLOCK_MONOTONIC);
    long long began = now(CLOCK_THREAD_CPUTIME_ID);
    for (long pair = 0; pair < task->count; pair++) {
        CUdeviceptr block;
        must(cuMemAlloc(&block, (size_t)block_bytes));
        if (task->order != NEWEST) {
            CUdeviceptr old = *victim;
            *victim = block;
            block = old;
            victim = next_victim(task->order);
        }
        must(cuMemFree(block));
    }
    task->pair_ns = (double)(now(CLOCK_THREAD_CPUTIME_ID) - began) / (double)task->count;
    task->ended = now(CLOCK_MONOTONIC);
    return NULL;
}

static double pairs_alone(long count, long order) {
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, 1);
    struct task task = {.count = count, .order = order, .start = &start};
    pairs(&task);
    return task.pair_ns;
}

/* Each thread has a core of its own, or they might take turns and never meet. The time is by the clock on
 * the wall, as a thread may sleep on a lock. */
static double pairs_in_threads(long count, long threads) {
    pthread_barrier_t start;
    pthread_t ids[MAX_THREADS];
    struct task tasks[MAX_THREADS];
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    pthread_barrier_init(&start, NULL, (unsigned)threads);
    for (int at = 0, core = -1; at < threads; at++) {
        do
            core = (core + 1) % CPU_SETSIZE;
        while (!CPU_ISSET(core, &allowed));
        cpu_set_t own;
        CPU_ZERO(&own);
        CPU_SET(core, &own);
        pthread_attr_t pinned;
        pthread_attr_init(&pinned);
        pthread_attr_setaffinity_np(&pinned, sizeof own, &own);
        tasks[at] = (struct task){.count = count, .order = NEWEST, .start = &start};
        pthread_create(&ids[at], &pinned, pairs, &tasks[at]);
        pthread_attr_destroy(&pinned);
    }
    double sum = 0;
    for (int at = 0; at < threads; at++) {
        pthread_join(ids[at], NULL);
        sum += (double)(tasks[at].ended - tasks[at].began);
    }
    return sum / (double)(threads * count);
}

static double mallocs(long count) {
    long long began = now(CLOCK_THREAD_CPUTIME_ID);
    for (long pair = 0; pair < count; pair++) {
        void *volatile block = malloc(4096);
        free(block);
    }
    return (double)(now(CLOCK_THREAD_CPUTIME_ID) - began) / (double)count;
}

static double infos(long count) {
    size_t free_bytes, total_bytes;
    long long began = now(CLOCK_THREAD_CPUTIME_ID);
    for (long call = 0; call < count; call++)
        must(cuMemGetInfo(&free_bytes, &total_bytes));
    return (double)(now(CLOCK_THREAD_CPUTIME_ID) - began) / (double)count;
}

/* Through the resolver's pointer, as NVIDIA's runtime launches. */
static double launches(long count) {
    static __typeof__(cuLaunchKernel) *launch;
    static CUfunction kernel;
    if (!launch) {
        CUmodule module;
        must(cuModuleLoadData(&module, ".version 7.0\n.target sm_75\n.visible .entry nothing() { ret; }\n"));
        must(cuModuleGetFunction(&kernel, module, "nothing"));
        must(cuGetProcAddress("cuLaunchKernel", (void **)&launch, 12000, 0, NULL));
    }
    long long began = now(CLOCK_THREAD_CPUTIME_ID);
    for (long call = 0; call < count; call++)
        must(launch(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
    return (double)(now(CLOCK_THREAD_CPUTIME_ID) - began) / (double)count;
}

/* Whether the resolver and dlsym both answer from the file that has cuGetErrorName, if that is not the
 * shim, as it is in a job that can be parked. */
static int is_drivers_own(const char *name) {
    void *resolved = NULL;
    Dl_info driver, first, second;
    must(cuGetProcAddress(name, &resolved, 12000, 0, NULL));
    return dladdr(dlsym(RTLD_DEFAULT, "cuGetErrorName"), &driver) && dladdr(resolved, &first) &&
           first.dli_sname && dladdr(dlsym(RTLD_DEFAULT, first.dli_sname), &second) &&
           first.dli_fbase == driver.dli_fbase && second.dli_fbase == driver.dli_fbase &&
           !strstr(driver.dli_fname, "libgpuquota");
}

int main(void) {
    char line[128], word[16], name[64];
    setvbuf(stdout, NULL, _IOLBF, 0);
    while (fgets(line, sizeof line, stdin)) {
        long a = 0, b = 0, before = requests;
        sscanf(line, "%15s %ld %ld", word, &a, &b);
        long long began = now(CLOCK_MONOTONIC);
        if (!strcmp(word, "open")) {
            CUresult result = open_context();
            printf("%d %lld\n", result, now(CLOCK_MONOTONIC));
        } else if (!strcmp(word, "close")) {
            live = 0;
            printf("%d %lld\n", cuDevicePrimaryCtxRelease(0), began);
        } else if (!strcmp(word, "alloc") || !strcmp(word, "free")) {
            CUresult result = b ? cuMemAlloc(&blocks[a], (size_t)b) : cuMemFree(blocks[a]);
            long long took = now(CLOCK_MONOTONIC) - began;
            printf("%d %lld %ld\n", result, took, requests - before);
        } else if (!strcmp(word, "hold")) {
            printf("%d\n", hold(a, b));
        } else if (!strcmp(word, "pairs")) {
            printf("%f\n", pairs_alone(a, b));
        } else if (!strcmp(word, "threads")) {
            printf("%f\n", pairs_in_threads(a, b));
        } else if (!strcmp(word, "infos")) {
            double took = infos(a);
            printf("%f %ld\n", took, requests - before);
        } else if (!strcmp(word, "launches")) {
            printf("%f\n", launches(a));
        } else if (!strcmp(word, "touch")) {
            CUresult result = cuMemcpyDtoH(name, blocks[a], 1);
            printf("%d %lld\n", result, now(CLOCK_MONOTONIC) - began);
        } else if (!strcmp(word, "mallocs")) {
            printf("%f\n", mallocs(a));
        } else if (sscanf(line, "own %63s", name) == 1) {
            printf("%d\n", is_drivers_own(name));
        } else {
            fprintf(stderr, "no such command: %s", line);
            return 2;
        }
    }
    return 0;
}
