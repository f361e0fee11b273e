/* Finds the broker for this process's cards, where one user has several. See src/gpuquota/annexes.py. */
#pragma once
#include "link/folder.h"

/* Names cards that the process can open, as UUIDs with commas between. False if the broker that was last
 * connected to lacks one of them. */
bool annex_expect(struct folder *folder, const char *uuids);

/* Whether a broker of this user has ever needed an annex. */
bool annex_exists(const struct folder *folder);

/* As folder_connect, to a broker that has the process's cards. `folder->path` is then that broker's. */
enum reach annex_connect(struct folder *folder, int *socket, char problem[PROBLEM_BYTES]);
