/* The files that the program has loaded. Those of GCC register nothing unless they have GPU images. */
#include "gcc.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>

static int count_loads(struct dl_phdr_info *info, size_t size, void *loads)
{
    (void)size;
    *(uint64_t *)loads = info->dlpi_adds + info->dlpi_subs;
    return 1;
}

uint64_t offloom_gcc_loads(void)
{
    uint64_t loads;
    offloom_set_depth(offloom_depth + 1); /* a child does not get this lock of the loader's back */
    dl_iterate_phdr(count_loads, &loads);
    offloom_set_depth(offloom_depth - 1);
    return loads;
}

/* Libraries are looked for when they might matter. */
void offloom_gcc_declare_variables(void)
{
    static uint64_t seen;
    uint64_t loads = offloom_gcc_loads();
    if (loads != seen && offloom_host_function(OFFLOOM_LIBGOMP, "GOMP_target_ext"))
        OFFLOOM_CALL("gcc.images", "refresh", loads);
    seen = loads;
}

/* How often a file has been loaded at an address. Nothing else tells a library from its earlier self.
 * The loader's lock orders the writers, and entries are only added. */
static struct tenancy {
    uintptr_t base;
    uint64_t count;
    bool is_deep;
    struct tenancy *next;
} *tenancies;

static struct tenancy *tenancy_at(uintptr_t base)
{
    struct tenancy *tenancy = __atomic_load_n(&tenancies, __ATOMIC_ACQUIRE);
    while (tenancy && tenancy->base != base)
        tenancy = tenancy->next;
    return tenancy;
}

static void note_tenant(uintptr_t base)
{
    struct tenancy *tenancy = tenancy_at(base);
    if (tenancy) {
        tenancy->count++;
        tenancy->is_deep = offloom_is_binding_deeply;
    } else if ((tenancy = malloc(sizeof *tenancy))) {
        *tenancy = (struct tenancy){base, 0, offloom_is_binding_deeply, tenancies};
        __atomic_store_n(&tenancies, tenancy, __ATOMIC_RELEASE);
    }
}

void offloom_note_deep_file(const struct link_map *file)
{
    if (!tenancy_at(file->l_addr))
        note_tenant(file->l_addr);
}

/* The files whose constructors are running, innermost first. The loader's lock orders the threads. */
static struct constructing {
    offloom_constructor *last;
    const void *header;
    struct constructing *outer;
} *constructing;

static void last_constructor(int count, char **words, char **environment)
{
    struct constructing *own = constructing;
    own->last(count, words, environment);
    constructing = own->outer;
    OFFLOOM_CALL("gcc.images", "after_constructors", own->header);
    free(own);
}

/* C++ may initialise a `declare target` variable at run time, and the devices' copies need that value too. */
static void watch_constructors(const struct link_map *file, const void *header, struct elf_file disk)
{
    bool is_needed = offloom_elf_section(disk, ".gnu.offload_vars").nbytes &&
                     (offloom_elf_section(disk, ".strtab").nbytes
                          ? offloom_elf_has_text(disk, ".strtab", "_GLOBAL__sub_I_")
                          : offloom_elf_section(disk, ".init_array").nbytes > sizeof(void *));
    if (!is_needed)
        return;
    struct constructing *own = malloc(sizeof *own);
    if (!own)
        offloom_fatal(OFFLOOM_FAILED, "out of memory.");
    OFFLOOM_CALL("gcc.images", "before_constructors", header);
    *own = (struct constructing){offloom_replace_last_constructor(file, header, last_constructor), header, constructing};
    constructing = own;
}

/* Every library calls this hook of gprof's as it is loaded. A script's own directives do not pass through
 * the shim, so the variables of a library that it loads must be present from then on. */
OFFLOOM_EXPORT void __gmon_start__(void)
{
    Dl_info info;
    struct link_map *file;
    if (!dladdr1(OFFLOOM_CALLER, &info, (void **)&file, RTLD_DL_LINKMAP))
        return;
    note_tenant(file->l_addr);
    if (file->l_name[0])
        offloom_bind(file, info.dli_fbase);
    struct elf_file disk = offloom_elf_open(file->l_name[0] ? file->l_name : "/proc/self/exe");
    if (offloom_elf_section(disk, ".gnu.offload_funcs").nbytes && offloom_has_own_libgomp(disk))
        offloom_fatal(OFFLOOM_REFUSED, "cannot run %s: libgomp is linked into it, and so cannot be replaced. "
                                       "Link it with -fopenmp, and not libgomp.a.", info.dli_fname);
    bool needs_libgomp = offloom_names_library(file, DT_NEEDED, "libgomp.so.1");
    if (needs_libgomp)
        watch_constructors(file, info.dli_fbase, disk);
    offloom_elf_close(disk);
    if (!needs_libgomp)
        return;
    int (*is_running)(void) = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
    int (*holds_gil)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Check");
    dlerror();
    if (is_running && holds_gil && is_running() && holds_gil())
        offloom_gcc_declare_variables();
}

struct file {
    uintptr_t base;
    const char *name;
    const void *segments;
    size_t segment_count, tenant, is_deep;
};

struct listing {
    struct file *files;
    size_t room, count;
};

static int list_file(struct dl_phdr_info *info, size_t size, void *data)
{
    (void)size;
    struct listing *listing = data;
    struct tenancy *tenancy = tenancy_at(info->dlpi_addr);
    if (listing->count < listing->room)
        listing->files[listing->count] =
            (struct file){info->dlpi_addr, info->dlpi_name, info->dlpi_phdr, info->dlpi_phnum,
                          tenancy ? tenancy->count : 0, tenancy && tenancy->is_deep};
    listing->count++;
    return 0;
}

/* Gives the number of loaded files, and describes as many as there is room for. A callback in Python would
 * wait for the GIL while it holds the loader's lock. */
OFFLOOM_EXPORT size_t offloom_gcc_list_files(struct file *files, size_t room)
{
    struct listing listing = {files, room, 0};
    dl_iterate_phdr(list_file, &listing);
    return listing.count;
}
