/* What a checkpoint would lose, or is not known to keep. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum obstacle {
    NO_OBSTACLE,
    OBSTACLE_MANAGED,
    OBSTACLE_IMPORTED,
    OBSTACLE_EXPORTED,
    OBSTACLE_IPC,
    OBSTACLE_MULTICAST,
    OBSTACLE_EXTERNAL,
    OBSTACLE_GRAPHICS,
    OBSTACLE_POOL,
    OBSTACLE_GRAPH,
    OBSTACLE_SLAB,
    OBSTACLE_HOST_MAPPING,
    OBSTACLE_PEER,
    OBSTACLE_MPS,
    OBSTACLE_WSL,
    OBSTACLE_LAYERS,
    OBSTACLE_OLD_DRIVER,
    OBSTACLE_UNGATED,
    OBSTACLE_HIDDEN_THREADS,
    OBSTACLE_COUNT,
};

/* Counts things or bytes in and out. What is never counted out stands for the rest of the process's life. */
void obstacle_count(enum obstacle obstacle, int64_t delta);

enum { OBSTACLES_BYTES = 512 };

/* Writes a clause for each that stands, or nothing. Calls no driver. */
void obstacles_describe(char text[OBSTACLES_BYTES]);

void obstacles_forget(void);
