#include "engine/cache/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/os.h"

enum { FORMAT_VERSION = 1 };
static const char MAGIC[8] = "RQCACHE";

/* Nothing is flushed or renamed: a file that a crash tore fails its size or its checksums. */
typedef struct {
    char magic[sizeof MAGIC];
    uint64_t version;
    rq_cache_record record;
    uint64_t payload_checksum;
    uint64_t checksum; /* of all above, seeded with the model's key */
    uint8_t payload[];
} file_image;
_Static_assert(sizeof(file_image) == 1104, "a new layout needs a new FORMAT_VERSION");

struct rq_cache_files {
    rq_path directory;
    rq_path path;
    int folder;
    uint64_t key;
    rq_cache_sizes sizes;
    file_image *inbox, *outbox;

    pthread_t writer;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    rq_writer_state state;
    int error; /* the errno of the last write, or 0 */
    bool started, closing;
};

typedef struct {
    char text[32];
} file_name;

static file_name name_of(uint64_t id, rq_cache_part part)
{
    file_name name;
    snprintf(name.text, sizeof name.text, "%016" PRIx64 ".%s", id,
             part == RQ_PAGES ? "page" : "tail");
    return name;
}

size_t rq_cache_files_bytes(const rq_cache_files *files, rq_cache_part part)
{
    return sizeof(file_image) +
           (part == RQ_PAGES ? files->sizes.page_bytes : files->sizes.tail_bytes);
}

static uint64_t header_checksum(const rq_cache_files *files, const file_image *image)
{
    return XXH3_64bits_withSeed(image, offsetof(file_image, checksum), files->key);
}

static uint64_t payload_checksum(const rq_cache_files *files, const file_image *image)
{
    return XXH3_64bits(image->payload,
                       rq_cache_files_bytes(files, image->record.part) - sizeof *image);
}

/* These two return an errno, or 0. */

static int write_all(int fd, const uint8_t *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        const ssize_t wrote = write(fd, bytes + done, size - done);
        if (wrote < 0 && errno != EINTR)
            return errno;
        done += (size_t)RQ_MAX(wrote, 0);
    }
    return 0;
}

static int write_outbox(const rq_cache_files *files)
{
    file_image *image = files->outbox;
    memcpy(image->magic, MAGIC, sizeof MAGIC);
    image->version = FORMAT_VERSION;
    image->payload_checksum = payload_checksum(files, image);
    image->checksum = header_checksum(files, image);

    const file_name name = name_of(image->record.id, image->record.part);
    const size_t size = rq_cache_files_bytes(files, image->record.part);
    const int fd = openat(files->folder, name.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0)
        return errno;
    const int error = write_all(fd, (const uint8_t *)image, size);
    return close(fd) == 0 || error ? error : errno;
}

static void *run_writer(void *user)
{
    rq_cache_files *files = user;
    sigset_t blocked; /* past `ulimit -f`, a write then fails and the process lives */
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);
    pthread_mutex_lock(&files->lock);
    while (files->state == RQ_WRITER_BUSY || !files->closing) {
        if (files->state != RQ_WRITER_BUSY) {
            pthread_cond_wait(&files->changed, &files->lock);
            continue;
        }
        pthread_mutex_unlock(&files->lock);
        const int error = write_outbox(files);
        pthread_mutex_lock(&files->lock);
        files->error = error;
        files->state = error ? RQ_WRITER_FAILED : RQ_WRITER_IDLE;
        pthread_cond_broadcast(&files->changed);
    }
    pthread_mutex_unlock(&files->lock);
    return NULL;
}

rq_writer_state rq_cache_files_poll(rq_cache_files *files, bool wait)
{
    pthread_mutex_lock(&files->lock);
    while (wait && files->state == RQ_WRITER_BUSY)
        pthread_cond_wait(&files->changed, &files->lock);
    const rq_writer_state state = files->state;
    if (state == RQ_WRITER_FAILED)
        files->state = RQ_WRITER_IDLE;
    pthread_mutex_unlock(&files->lock);
    return state;
}

int rq_cache_files_failure(const rq_cache_files *files, rq_error *err)
{
    rq_error_set(err, RQ_ERR_IO, "cannot write to the disk cache in %s: %s", files->directory.text,
                 strerror(files->error));
    return files->error;
}

void *rq_cache_files_outbox(rq_cache_files *files)
{
    return files->outbox->payload;
}

void rq_cache_files_write(rq_cache_files *files, const rq_cache_record *record)
{
    pthread_mutex_lock(&files->lock);
    files->outbox->record = *record;
    files->state = RQ_WRITER_BUSY;
    pthread_cond_broadcast(&files->changed);
    pthread_mutex_unlock(&files->lock);
}

/* Returns once no file of this node is being written. */
static void wait_for_node(rq_cache_files *files, uint64_t id)
{
    pthread_mutex_lock(&files->lock);
    while (files->state == RQ_WRITER_BUSY && files->outbox->record.id == id)
        pthread_cond_wait(&files->changed, &files->lock);
    pthread_mutex_unlock(&files->lock);
}

static int open_to_read(const rq_cache_files *files, const char *name)
{
    return openat(files->folder, name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
}

/* Reads the first `size` bytes of a file into the inbox, and checks all but its payload. */
static bool load(rq_cache_files *files, const char *name, size_t size)
{
    const file_image *image = files->inbox;
    const int fd = open_to_read(files, name);
    if (fd < 0)
        return false;
    struct stat about;
    const bool whole = fstat(fd, &about) == 0 && read(fd, files->inbox, size) == (ssize_t)size;
    close(fd);
    return whole && image->version == FORMAT_VERSION &&
           image->checksum == header_checksum(files, image) &&
           (size_t)about.st_size == rq_cache_files_bytes(files, image->record.part) &&
           strcmp(name, name_of(image->record.id, image->record.part).text) == 0;
}

const void *rq_cache_files_read(rq_cache_files *files, uint64_t id, rq_cache_part part)
{
    wait_for_node(files, id);
    const bool sound = load(files, name_of(id, part).text, rq_cache_files_bytes(files, part)) &&
                       files->inbox->payload_checksum == payload_checksum(files, files->inbox);
    return sound ? files->inbox->payload : NULL;
}

void rq_cache_files_read_ahead(const rq_cache_files *files, uint64_t id, rq_cache_part part)
{
    const int fd = open_to_read(files, name_of(id, part).text);
    if (fd < 0)
        return;
    rq_fd_read_ahead(fd);
    close(fd);
}

void rq_cache_files_remove(rq_cache_files *files, uint64_t id, rq_cache_part part)
{
    wait_for_node(files, id);
    unlinkat(files->folder, name_of(id, part).text, 0);
}

static bool is_ours(const char *name)
{
    const char *suffix = name + strspn(name, "0123456789abcdef");
    return strcmp(suffix, ".page") == 0 || strcmp(suffix, ".tail") == 0;
}

rq_status rq_cache_files_list(rq_cache_record **out, size_t *count, rq_cache_files *files,
                              rq_error *err)
{
    struct dirent **entries;
    const int total = scandir(files->path.text, &entries, NULL, NULL);
    if (total < 0)
        return rq_fail(err, RQ_ERR_IO, "cannot list the cache folder: %s", strerror(errno));
    *out = calloc(total + 1, sizeof **out);
    *count = 0;
    for (int i = 0; i < total; i++) {
        const char *name = entries[i]->d_name;
        if (*out && is_ours(name) && load(files, name, sizeof(file_image)))
            (*out)[(*count)++] = files->inbox->record;
        else if (*out && is_ours(name))
            unlinkat(files->folder, name, 0);
        free(entries[i]);
    }
    free(entries);
    return *out ? RQ_OK : rq_fail_memory(err);
}

static rq_status refuse_directory(const char *directory, rq_error *err)
{
    return rq_fail(err, RQ_ERR_IO, "cannot keep a cache in '%s': %s; choose another folder",
                   directory, strerror(errno));
}

rq_status rq_cache_directory_make(const char *directory, rq_error *err)
{
    RQ_TRY(rq_make_folder(rq_path_parent(directory).text, err));
    if ((mkdir(directory, 0700) != 0 && errno != EEXIST) ||
        access(rq_path_format("%s/.", directory).text, W_OK) != 0)
        return refuse_directory(directory, err);
    return RQ_OK;
}

static rq_status take_folder(rq_cache_files *files, const char *directory, rq_error *err)
{
    files->path = rq_path_format("%s/v%d-%016" PRIx64, directory, FORMAT_VERSION, files->key);
    RQ_TRY(rq_cache_directory_make(directory, err));
    if ((mkdir(files->path.text, 0700) != 0 && errno != EEXIST) ||
        (files->folder = open(files->path.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0 ||
        fchmod(files->folder, 0700) != 0)
        return refuse_directory(directory, err);
    if (flock(files->folder, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return rq_fail(err, RQ_ERR_IO,
                       "another process keeps this model's cache in %s; choose another folder",
                       directory);
    return RQ_OK;
}

static rq_status start(rq_cache_files *files, const char *directory, rq_error *err)
{
    RQ_TRY(take_folder(files, directory, err));
    const size_t largest =
        RQ_MAX(rq_cache_files_bytes(files, RQ_PAGES), rq_cache_files_bytes(files, RQ_TAILS));
    files->inbox = calloc(1, largest);
    files->outbox = calloc(1, largest);
    files->started = files->inbox && files->outbox &&
                     pthread_create(&files->writer, NULL, run_writer, files) == 0;
    return files->started ? RQ_OK : rq_fail_memory(err);
}

rq_status rq_cache_files_open(rq_cache_files **out, const char *directory, uint64_t key,
                              rq_cache_sizes sizes, rq_error *err)
{
    *out = malloc(sizeof **out);
    if (!*out)
        return rq_fail_memory(err);
    **out = (rq_cache_files){
        .directory = rq_path_format("%s", directory),
        .folder = -1,
        .key = key,
        .sizes = sizes,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    const rq_status status = start(*out, directory, err);
    if (status != RQ_OK) {
        rq_cache_files_close(*out);
        *out = NULL;
    }
    return status;
}

void rq_cache_files_close(rq_cache_files *files)
{
    if (!files)
        return;
    if (files->started) {
        pthread_mutex_lock(&files->lock);
        files->closing = true;
        pthread_cond_broadcast(&files->changed);
        pthread_mutex_unlock(&files->lock);
        pthread_join(files->writer, NULL);
    }
    if (files->folder >= 0)
        close(files->folder);
    free(files->outbox);
    free(files->inbox);
    free(files);
}
