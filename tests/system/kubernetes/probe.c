/* The pods' program: `probe SOCKET`. For each line "CARD BYTES" it allocates that much on that card, and
 * answers "RESULT TOTAL_BYTES CARDS". It ends when the test hangs up. */
#include <cuda.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define CALL(name, ...) (result = result ? result : ((__typeof__(name) *)dlsym(driver, #name))(__VA_ARGS__))

static void leave(int number) { _exit(!number); }

int main(int count, char **arguments) {
    signal(SIGTERM, leave); /* pid 1 would ignore it */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, arguments[count - 1], sizeof address.sun_path - 1);
    int test = socket(AF_UNIX, SOCK_STREAM, 0), card;
    if (connect(test, (struct sockaddr *)&address, sizeof address))
        return perror(address.sun_path), 1;
    FILE *orders = fdopen(test, "r");
    for (size_t size_bytes; fscanf(orders, "%d %zu", &card, &size_bytes) == 2;) {
        void *driver = dlopen("libcuda.so.1", RTLD_NOW);
        CUresult result = driver ? CUDA_SUCCESS : CUDA_ERROR_FILE_NOT_FOUND;
        CUcontext context = NULL;
        CUdeviceptr block;
        size_t free_bytes, total_bytes = 0;
        int cards = 0;
        CALL(cuInit, 0);
        CALL(cuDeviceGetCount, &cards);
        CALL(cuDevicePrimaryCtxRetain, &context, card);
        CALL(cuCtxSetCurrent, context);
        CALL(cuMemGetInfo_v2, &free_bytes, &total_bytes);
        if (size_bytes)
            CALL(cuMemAlloc_v2, &block, size_bytes);
        dprintf(test, "%d %zu %d\n", result, total_bytes, cards);
    }
}
