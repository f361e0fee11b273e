/* A libFuzzer target for what the shim parses. The first byte chooses the parser.
 * scripts/fuzz-shim runs it; with -DREPLAY it reads inputs from stdin instead, each after its length. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "link/folder.h"
#include "link/frame.h"
#include "link/settings.h"
#include "link/standing.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "not so: %s\n", #condition), abort()))

static void fuzz_frame(const uint8_t *data, size_t size) {
    static struct message message;
    if (!frame_parse(data, size, &message))
        return;
    CHECK(strlen(message.text) <= WIRE_MAX_TEXT_BYTES);
    if (message.frame.version == WIRE_VERSION)
        CHECK(size >= sizeof message.frame && memcmp(&message.frame, data, sizeof message.frame) == 0);
    else
        CHECK(message.frame.kind == KIND_REFUSED && message.text[0]);
}

static bool keep_all(const char *entry) {
    return entry != NULL;
}

/* The text is an environment, with a NUL after each entry. */
static void fuzz_variables(char *text, size_t size) {
    char **environment = calloc(size + 2, sizeof *environment);
    size_t count = 0;
    for (char *entry = text; entry < text + size; entry += strlen(entry) + 1)
        environment[count++] = entry;
    char **copy = environment_copy(environment, keep_all);
    for (size_t index = 0; index < count; index++)
        CHECK(strcmp(copy[index], environment[index]) == 0);
    CHECK(!copy[count] && !copy[count + 1]);

    /* Whatever else is set, the limit must get through. */
    static struct hello hello;
    const char *limit = settings_find(copy, "LIMIT");
    hello_start(&hello, copy);
    hello_add(&hello, "resume", text);
    CHECK(hello.length <= sizeof hello.text && hello.text[hello.length - 1] == '\0');
    CHECK((limit != NULL) == (strncmp(hello.text, "limit=", 6) == 0));
    CHECK(!limit || strncmp(hello.text + 6, limit, 512) == 0);
    CHECK(memmem(hello.text, hello.length, "resume=", 7));

    static struct folder folder; /* only chosen: nothing here connects */
    folder_choose(&folder, copy);
    CHECK(folder.path[0] == '/' && strlen(folder.path) < sizeof folder.path);
    settings_ranked(copy);
    free(copy);
    free(environment);
}

/* The data is the row count, two shares and some rows of a page that a sibling has scribbled on. */
static void fuzz_page(const uint8_t *data, size_t size) {
    static struct wire_page page;
    struct {
        uint64_t row_count;
        char shares[2 * sizeof(struct wire_share)], rows[4 * sizeof(struct wire_row)];
    } given = {0};
    memcpy(&given, data, size < sizeof given ? size : sizeof given);
    page.row_count = given.row_count;
    memcpy(page.shares, given.shares, sizeof given.shares);
    memcpy(page.rows, given.rows, sizeof given.rows);
    struct standing standing = standing_of(&page, &page.rows[0]);
    CHECK(standing.free_bytes <= standing.limit_bytes && standing.free_bytes % (2 << 20) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size-- == 0)
        return 0;
    uint8_t parser = *data++ % 4;
    char *text = memcpy(calloc(1, size + 1), data, size);
    if (parser == 0)
        fuzz_frame(data, size);
    else if (parser == 1)
        fuzz_variables(text, size);
    else if (parser == 2)
        fuzz_page(data, size);
    else
        CHECK(settings_wait_ms(text) != WIRE_FOREVER || strspn(text, " \t\r\n") == strlen(text));
    free(text);
    return 0;
}

#ifdef REPLAY
/* Prints each input's value as a duration too, for the test to compare. */
int main(void) {
    uint32_t size;
    while (fread(&size, sizeof size, 1, stdin) == 1) {
        uint8_t *data = malloc(size);
        CHECK(fread(data, 1, size, stdin) == size);
        LLVMFuzzerTestOneInput(data, size);
        char *text = strndup((char *)data + (size > 0), size - (size > 0));
        printf("%llu\n", (unsigned long long)settings_wait_ms(text));
        free(text);
        free(data);
    }
}
#endif
