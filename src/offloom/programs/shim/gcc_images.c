/* What a program built by GCC says about itself. Its GPU images are noted here, and never reach libgomp. */
#include "gcc.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { NVPTX = 5, VERSION_WITH_REQUIRES = 2, REQUIRES_TARGET_USED = 0x200 };

struct host_table {
    void **regions, **regions_end;
};

struct nvptx_descriptor {
    void *objects_and_variables[4];
    struct {
        const char *name;
        unsigned short dimensions[3];
    } *kernels;
    unsigned kernel_count;
};

static struct image {
    const struct host_table *table;
    const struct nvptx_descriptor *descriptor;
    struct image *next;
} *images;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

OFFLOOM_EXPORT void GOMP_offload_register_ver(unsigned version, const void *table, int type, const void *descriptor)
{
    const uintptr_t *words = descriptor;
    int requires = version >> 16 >= VERSION_WITH_REQUIRES ? *words++ & ~REQUIRES_TARGET_USED : 0;
    if (requires)
        OFFLOOM_CALL("gcc.images", "require", requires);
    if (type != NVPTX)
        return;
    struct image *image = malloc(sizeof *image);
    if (!image)
        offloom_fatal(OFFLOOM_FAILED, "out of memory.");
    pthread_mutex_lock(&lock);
    *image = (struct image){table, (const void *)words, images};
    images = image;
    pthread_mutex_unlock(&lock);
}

OFFLOOM_EXPORT void GOMP_offload_unregister_ver(unsigned version, const void *table, int type, const void *descriptor)
{
    (void)version, (void)descriptor;
    pthread_mutex_lock(&lock);
    for (struct image **link = &images, *image; type == NVPTX && (image = *link); link = &image->next)
        if (image->table == table) {
            *link = image->next;
            free(image);
            break;
        }
    pthread_mutex_unlock(&lock);
}

OFFLOOM_REFUSE(GOMP_offload_register, "the interface of GCC 5 and older")

/* OpenACC's constant launch dimensions are not in the call, but only in an image. Gives 0 if none says. */
OFFLOOM_EXPORT int offloom_gcc_dimension(void *region, int axis)
{
    int found = 0;
    pthread_mutex_lock(&lock);
    for (struct image *image = images; image; image = image->next) {
        const struct host_table *table = image->table;
        for (size_t k = 0; k < image->descriptor->kernel_count && table->regions + k < table->regions_end; k++)
            if (table->regions[k] == region)
                found = image->descriptor->kernels[k].dimensions[axis];
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static int count_loads(struct dl_phdr_info *info, size_t size, void *loads)
{
    (void)size;
    *(uint64_t *)loads = info->dlpi_adds + info->dlpi_subs;
    return 1;
}

uint64_t offloom_gcc_loads(void)
{
    uint64_t loads;
    dl_iterate_phdr(count_loads, &loads);
    return loads;
}

/* A program without GPU images registers nothing, so its libraries are looked for when they might matter. */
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
    } else if ((tenancy = malloc(sizeof *tenancy))) {
        *tenancy = (struct tenancy){base, 0, tenancies};
        __atomic_store_n(&tenancies, tenancy, __ATOMIC_RELEASE);
    }
}

static bool needs_libgomp(const struct link_map *file)
{
    ElfW(Addr) names = 0;
    for (ElfW(Dyn) *tag = file->l_ld; tag->d_tag; tag++)
        if (tag->d_tag == DT_STRTAB) /* the loader has relocated it, unless the table is read-only */
            names = tag->d_un.d_ptr + (tag->d_un.d_ptr < file->l_addr ? file->l_addr : 0);
    for (ElfW(Dyn) *tag = file->l_ld; tag->d_tag; tag++)
        if (tag->d_tag == DT_NEEDED && !strcmp((char *)names + tag->d_un.d_val, "libgomp.so.1"))
            return true;
    return false;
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
    if (!needs_libgomp(file))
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
    size_t segment_count, tenant;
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
            (struct file){info->dlpi_addr, info->dlpi_name, info->dlpi_phdr, info->dlpi_phnum, tenancy ? tenancy->count : 0};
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
