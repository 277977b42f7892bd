/* Keeps this library in the cache while any process has it loaded: children find it by name in LD_PRELOAD,
 * and would run without it. cache_space.py removes only what it can lock. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

/* A mapping keeps the open file, and so its lock, without a descriptor that the program could see or close. */
__attribute__((constructor)) static void hold(void)
{
    int error = errno, file;
    Dl_info library;
    if (dladdr((void *)hold, &library) && (file = open(library.dli_fname, O_RDONLY | O_CLOEXEC)) >= 0) {
        if (!flock(file, LOCK_SH | LOCK_NB))
            (void)mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, file, 0);
        close(file);
    }
    errno = error;
}
