#include "link/annex.h"

#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "link/survey.h"

#define CARDS_NAME "cards"
#define ANNEXES_NAME "annexes"

/* Empty if that broker is for all who come. */
static void read_cards(const char *folder, char cards[CARD_LIST_BYTES]) {
    char path[PATH_MAX + sizeof "/" CARDS_NAME];
    snprintf(path, sizeof path, "%s/" CARDS_NAME, folder);
    ssize_t length = readlink(path, cards, CARD_LIST_BYTES - 1);
    cards[length > 0 ? length : 0] = '\0';
}

static bool includes(const char *cards, const char *wanted) {
    for (size_t length; (length = strcspn(wanted, ",")); wanted += length + (wanted[length] == ','))
        if (!memmem(cards, strlen(cards), wanted, length))
            return false;
    return true;
}

static bool lacks(const char *folder, const char *wanted) {
    char cards[CARD_LIST_BYTES];
    read_cards(folder, cards);
    return *cards && !includes(cards, wanted);
}

bool annex_expect(struct folder *folder, const char *uuids) {
    if (!folder->is_surveyed)
        snprintf(folder->cards, sizeof folder->cards, "%.*s", CARD_LIST_BYTES - 1, uuids);
    return folder->is_surveyed || !lacks(folder->path, uuids);
}

static DIR *open_annexes(const struct folder *folder) {
    char path[PATH_MAX + sizeof "/" ANNEXES_NAME];
    snprintf(path, sizeof path, "%s/" ANNEXES_NAME, folder->main);
    return opendir(path);
}

bool annex_exists(const struct folder *folder) {
    DIR *annexes = open_annexes(folder);
    if (!annexes)
        return false;
    closedir(annexes);
    return true;
}

/* All the cards that can be opened decide, so that a job's workers agree whichever each of them is shown. */
static void survey(struct folder *folder) {
    if (!folder->is_surveyed && !survey_cards(folder->environment, folder->cards, sizeof folder->cards))
        *folder->cards = '\0';
    folder->is_surveyed = true;
}

/* The served annex that has all the cards, and the fewest others. Returns its socket, or -1. */
static int connect_to_annex(struct folder *folder, DIR *annexes) {
    char cards[CARD_LIST_BYTES], problem[PROBLEM_BYTES], best[PATH_MAX] = "";
    size_t best_length = sizeof cards;
    int best_fd = -1, fd;
    for (struct dirent *entry; annexes && (entry = readdir(annexes));) {
        snprintf(folder->path, sizeof folder->path, "%.3800s/" ANNEXES_NAME "/%s", folder->main, entry->d_name);
        read_cards(folder->path, cards);
        size_t length = strlen(cards);
        bool is_better = length < best_length || (length == best_length && strcmp(folder->path, best) < 0);
        if (*entry->d_name == '.' || !is_better || !includes(cards, folder->cards) ||
            folder_connect(folder, &fd, problem) != REACHED)
            continue;
        if (best_fd >= 0)
            close(best_fd);
        best_fd = fd;
        best_length = length;
        strcpy(best, folder->path);
    }
    strcpy(folder->path, best_fd >= 0 ? best : folder->main);
    return best_fd;
}

enum reach annex_connect(struct folder *folder, int *socket, char problem[PROBLEM_BYTES]) {
    strcpy(folder->path, folder->main);
    /* First, since a broker names its cards before it listens. */
    enum reach reach = folder_connect(folder, socket, problem);
    if (reach == TURNED_AWAY || !folder_is_own(folder))
        return reach;
    DIR *annexes = open_annexes(folder);
    if (!annexes && !lacks(folder->main, folder->cards))
        return reach;
    survey(folder);
    int fd = *folder->cards ? connect_to_annex(folder, annexes) : -1;
    if (annexes)
        closedir(annexes);
    /* A process that can start no better broker takes this one, which may have some of its cards. */
    if (fd < 0 && !(reach == REACHED && folder->python && lacks(folder->main, folder->cards)))
        return reach;
    if (reach == REACHED)
        close(*socket);
    *socket = fd;
    snprintf(problem, PROBLEM_BYTES, "the broker in %.1024s cannot open this job's GPUs.", folder->main);
    return fd >= 0 ? REACHED : NO_BROKER;
}
