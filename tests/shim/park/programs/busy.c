/* Threads that never stop calling the driver, hooked and not, and count what goes wrong. */
#include <cuda.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum { THREADS = 4 };

static pthread_t threads[THREADS];
static CUcontext context;
static _Atomic int is_over, faults;

static void *work(void *unused) {
    CUdeviceptr kept, passing;
    faults += cuCtxSetCurrent(context) || cuMemAlloc(&kept, 4 << 20);
    for (unsigned round = 0, found; !is_over; round++) {
        size_t free_bytes, total_bytes;
        faults += cuMemcpyHtoD(kept, &round, sizeof round) || cuMemAlloc(&passing, 4 << 20) ||
                  cuCtxPushCurrent(context) || cuMemGetInfo(&free_bytes, &total_bytes) ||
                  cuMemFree(passing) || cuCtxPopCurrent(&(CUcontext){NULL}) ||
                  cuMemcpyDtoH(&found, kept, sizeof found) || found != round;
        usleep(round % 8 * 20);
    }
    return unused;
}

void begin(void) {
    cuCtxGetCurrent(&context);
    for (int index = 0; index < THREADS; index++)
        pthread_create(&threads[index], NULL, work, NULL);
}

int end(void) {
    is_over = 1;
    for (int index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);
    return faults;
}
