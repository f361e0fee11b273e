/* Threads allocate, mark, check and free, close to the limit, while a timer's signal keeps arriving. */
#include <cuda.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>

#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d\n", __LINE__), exit(1)))

enum { THREADS = 6, STEPS = 1500, SLOTS = 24 };

static CUcontext context;

static void tick(int number) {
    (void)number;
}

static void *work(void *argument) {
    unsigned seed = (unsigned)(long)argument, marks[SLOTS], mark;
    CUdeviceptr blocks[SLOTS] = {0};
    size_t free_bytes, total_bytes;
    CHECK(cuCtxSetCurrent(context) == CUDA_SUCCESS);
    for (int step = 0; step < STEPS + SLOTS; step++) {
        int slot = step < STEPS ? rand_r(&seed) % SLOTS : step - STEPS;
        if (blocks[slot]) {
            CHECK(cuMemcpyDtoH(&mark, blocks[slot], sizeof mark) == CUDA_SUCCESS && mark == marks[slot]);
            CHECK(cuMemFree(blocks[slot]) == CUDA_SUCCESS);
            blocks[slot] = 0;
        } else if (step < STEPS) {
            CUresult result = cuMemAlloc(&blocks[slot], (size_t)5 << rand_r(&seed) % 25);
            CHECK(result == CUDA_SUCCESS || result == CUDA_ERROR_OUT_OF_MEMORY);
            marks[slot] = (unsigned)rand_r(&seed);
            if (result == CUDA_SUCCESS)
                CHECK(cuMemcpyHtoD(blocks[slot], &marks[slot], sizeof mark) == CUDA_SUCCESS);
            else
                blocks[slot] = 0;
        }
        if (step % 64 == 0)
            CHECK(cuMemGetInfo(&free_bytes, &total_bytes) == CUDA_SUCCESS && free_bytes < total_bytes);
    }
    return NULL;
}

int main(void) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL); /* with no SA_RESTART */
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    size_t at_start, at_end, total_bytes;
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
    CHECK(cuMemGetInfo(&at_start, &total_bytes) == CUDA_SUCCESS);
    pthread_t threads[THREADS];
    for (long index = 0; index < THREADS; index++)
        pthread_create(&threads[index], NULL, work, (void *)index);
    for (long index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);
    CUdeviceptr all;
    CHECK(cuMemGetInfo(&at_end, &total_bytes) == CUDA_SUCCESS && at_end == at_start);
    CHECK(cuMemAlloc(&all, at_end) == CUDA_SUCCESS);
    puts("ok");
}
