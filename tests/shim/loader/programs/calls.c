/* With LIBRARY, a library. Without, a program that calls it, and a second copy that it opens. It says whether
 * each result arrived, and whether the calls after the first go straight to the function. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>

struct large { /* AArch64 returns it through x8 */
    long values[8];
};

static inline int is_bound(void *function) {
    struct link_map *map;
    Dl_info info;
    dladdr1((void *)is_bound, &info, (void **)&map, RTLD_DL_LINKMAP);
    ElfW(Addr) values[DT_NUM] = {0};
    for (ElfW(Dyn) *entry = map->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag < DT_NUM)
            values[entry->d_tag] = entry->d_un.d_val;
    ElfW(Rela) *calls = (void *)values[DT_JMPREL];
    for (size_t i = 0; i < values[DT_PLTRELSZ] / sizeof *calls; i++)
        if (*(void **)(map->l_addr + calls[i].r_offset) == function)
            return 1;
    return 0;
}

#ifdef LIBRARY
struct large make(long value) {
    return (struct large){{[7] = value}};
}

int check(void) {
    return make(3).values[7] == 3 && is_bound(dlsym(RTLD_DEFAULT, "make"));
}

#ifdef INCOMPLETE
void missing(void);
void never_called(void) {
    missing();
}
#endif
#else
struct large make(long value);
int check(void);

int main(int count, char **arguments) {
    (void)count;
    long value = make(5).values[7];
    printf("program %ld %d\n", value, is_bound(dlsym(RTLD_DEFAULT, "make")));
    printf("library %d\n", check());
    int passed = 0;
    for (int i = 0; i < atoi(arguments[2]); i++) {
        void *copy = dlopen(arguments[1], i % 2 ? RTLD_LAZY | RTLD_LOCAL : RTLD_LAZY | RTLD_GLOBAL);
        passed += ((int (*)(void))dlsym(copy, "check"))();
        dlclose(copy);
    }
    printf("opened %d\n", passed);
}
#endif
