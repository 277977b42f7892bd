/* Warns of a child that offloads and that the shim will not be in. This may run after `vfork`, so it allocates nothing. */
#include "shim.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define READ(file, into, offset) (pread(file, &(into), sizeof(into), offset) == sizeof(into))

static bool is_static(int file, const Elf64_Ehdr *header)
{
    Elf64_Phdr segment;
    for (int k = 0; k < header->e_phnum; k++)
        if (!READ(file, segment, header->e_phoff + k * sizeof segment) || segment.p_type == PT_INTERP)
            return false;
    return true;
}

static bool has_regions(int file, const Elf64_Ehdr *header)
{
    Elf64_Shdr names, section;
    if (!READ(file, names, header->e_shoff + header->e_shstrndx * sizeof names))
        return false;
    for (int k = 0; k < header->e_shnum && READ(file, section, header->e_shoff + k * sizeof section); k++) {
        char name[24] = "";
        if (section.sh_size && pread(file, name, sizeof name - 1, names.sh_offset + section.sh_name) > 0 &&
            (!strcmp(name, ".gnu.offload_funcs") || !strcmp(name, ".llvm.offloading")))
            return true;
    }
    return false;
}

static const char *shim_name = "";

__attribute__((constructor)) static void find_name(void)
{
    Dl_info shim;
    if (dladdr(find_name, &shim))
        shim_name = basename(shim.dli_fname);
}

static bool preloads_shim(char *const *environment)
{
    for (; environment && *environment; environment++)
        if (!strncmp(*environment, "LD_PRELOAD=", 11) && strstr(*environment, shim_name))
            return true;
    return false;
}

/* Tells whether it is a program. */
static bool examine(const char *path, char *const *environment)
{
    struct stat status;
    if (stat(path, &status) || !S_ISREG(status.st_mode) || access(path, X_OK))
        return false;
    Elf64_Ehdr header;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return true;
    if (READ(file, header, 0) && !memcmp(header.e_ident, ELFMAG "\2", SELFMAG + 1)) {
        const char *cause = is_static(file, &header)      ? "it is linked statically. Link it without -static"
                            : !preloads_shim(environment) ? "its LD_PRELOAD lacks the shim. Pass that variable on"
                                                          : NULL;
        if (cause && has_regions(file, &header)) {
            char name[160] = "", line[320];
            for (size_t k = 0; k < sizeof name - 1 && path[k]; k++)
                name[k] = path[k] >= ' ' && path[k] <= '~' ? path[k] : '?';
            int nbytes = snprintf(line, sizeof line, "offloom: %s: warning: it runs on its own runtime, as %s.\n", name, cause);
            (void)!write(STDERR_FILENO, line, nbytes);
        }
    }
    close(file);
    return true;
}

static void search(const char *name, char *const *environment)
{
    const char *folder = strchr(name, '/') ? "" : getenv("PATH") ?: "/bin:/usr/bin";
    for (int length;; folder += length + 1) {
        char path[PATH_MAX];
        length = strcspn(folder, ":");
        snprintf(path, sizeof path, "%.*s%s%s", length, folder, length ? "/" : "", name);
        if (examine(path, environment) || !folder[length])
            return;
    }
}

/* Each is looked up at the start if it can be, since `dlsym` takes a lock. */
#define STARTING(name, look, environment, parameters, ...)                                            \
    static __typeof__(name) *next_##name;                                                             \
    __attribute__((constructor)) static void find_##name(void) { next_##name = dlsym(RTLD_NEXT, #name); } \
    OFFLOOM_EXPORT int name parameters                                                                \
    {                                                                                                 \
        int error = errno;                                                                            \
        if (!next_##name)                                                                             \
            find_##name();                                                                            \
        look(path, environment);                                                                      \
        errno = error;                                                                                \
        return next_##name(__VA_ARGS__);                                                              \
    }
#define SPAWNING(name, look)                                                                          \
    STARTING(name, look, given,                                                                       \
             (pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,              \
              const posix_spawnattr_t *attributes, char *const words[], char *const given[]),         \
             child, path, actions, attributes, words, given)

STARTING(execv, examine, environ, (const char *path, char *const words[]), path, words)
STARTING(execvp, search, environ, (const char *path, char *const words[]), path, words)
STARTING(execve, examine, given, (const char *path, char *const words[], char *const given[]), path, words, given)
STARTING(execvpe, search, given, (const char *path, char *const words[], char *const given[]), path, words, given)
SPAWNING(posix_spawn, examine)
SPAWNING(posix_spawnp, search)
