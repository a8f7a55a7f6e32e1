#include "measure/cold_tables.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/engram/reader.h"
#include "backend/engram/table.h"
#include "base/clock.h"
#include "base/os.h"

enum {
    CACHE_SHARE = 16, /* by default the cache holds at most one part in this many of the tables */
    /* A test of the disk reads a row for each so many bytes at most, and so seldom a page twice. */
    BYTES_A_READ = 32 << 10,
};

static const double TEST_SECONDS = 1;

static const rq_tensor *table_of(const rq_network *network, int layer)
{
    return rq_network_weight(network, layer, RQ_W_ENGRAM_TABLE, 0);
}

static bool append(int fd, const uint8_t *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        const ssize_t written = write(fd, data + done, size - done);
        if (written < 0 && errno != EINTR)
            return false;
        done += RQ_MAX(written, 0);
    }
    return true;
}

static bool write_tables(int fd, const rq_network *network)
{
    for (int layer = 0; layer < network->layer_count; layer++) {
        const rq_tensor *table = table_of(network, layer);
        const size_t scale_bytes = rq_tensor_scale_bytes(table);
        if (!append(fd, table->data, rq_tensor_bytes(table) - scale_bytes) ||
            !append(fd, table->scales, scale_bytes))
            return false;
    }
    return true;
}

/* The name goes at once, so that however the program ends it leaves nothing. */
static rq_status copy_tables(rq_filed_tables *filed, size_t bytes, rq_error *err)
{
    char name[] = "rorqual-tables-XXXXXX";
    RQ_TRY(rq_check_free_space(name, bytes, err));
    const int fd = mkstemp(name);
    struct stat info;
    const bool written =
        fd >= 0 && unlink(name) == 0 && write_tables(fd, &filed->network) && fstat(fd, &info) == 0;
    const uint8_t *at = written ? mmap(NULL, bytes, PROT_READ, MAP_SHARED, fd, 0) : MAP_FAILED;
    rq_status status;
    if (at == MAP_FAILED) {
        status = rq_fail(err, RQ_ERR_IO, "cannot put Engram's tables in the current folder: %s",
                         strerror(errno));
    } else {
        filed->copy = (rq_mapping){at, bytes};
        status = rq_watch_begin(at, fd, &info, name, err);
    }
    if (status != RQ_OK && fd >= 0)
        close(fd);
    for (int layer = 0; status == RQ_OK && layer < filed->network.layer_count; layer++) {
        rq_tensor *table = &filed->network.layers[layer].weights[RQ_W_ENGRAM_TABLE];
        table->data = table->data ? at : NULL;
        at += rq_tensor_bytes(table);
        table->scales = table->scales ? at - rq_tensor_scale_bytes(table) : NULL;
    }
    return status;
}

rq_status rq_filed_tables_open(rq_filed_tables *out, rq_backend_options *options,
                               const rq_network *network, rq_error *err)
{
    const size_t layers_bytes = rq_layers_and_stages(network) * sizeof(rq_layer);
    *out = (rq_filed_tables){.network = *network};
    out->network.layers = malloc(layers_bytes);
    if (!out->network.layers)
        return rq_fail_memory(err);
    memcpy(out->network.layers, network->layers, layers_bytes);

    size_t bytes = 0;
    bool in_files = true;
    for (int layer = 0; layer < network->layer_count; layer++) {
        const rq_tensor *table = table_of(network, layer);
        bytes += rq_tensor_bytes(table);
        in_files &= !table->data || rq_watch_locate(table->data).path;
    }
    if (!bytes)
        return rq_fail(err, RQ_ERR_ARGUMENT, "--cold needs Engram tables, and this model has none");
    if (options->engram_cache >= bytes)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "--cold needs tables that are larger than --engram-cache");
    if (!options->engram_cache)
        options->engram_cache = RQ_MIN(bytes / CACHE_SHARE, RQ_USUAL_ENGRAM_CACHE);
    return in_files ? RQ_OK : copy_tables(out, bytes, err);
}

void rq_filed_tables_close(rq_filed_tables *filed)
{
    rq_file_unmap(&filed->copy);
    free(filed->network.layers);
}

/* Pages that are yet to be written would stay. */
void rq_evict_tables(const rq_network *network)
{
    for (int layer = 0; layer < network->layer_count; layer++) {
        const rq_tensor *table = table_of(network, layer);
        if (!table->data)
            continue;
        rq_fd_flush(rq_watch_locate(table->data).fd);
        rq_file_evict(table->data, table->rows * rq_tensor_row_bytes(table));
        rq_file_evict(table->scales, rq_tensor_scale_bytes(table));
    }
}

typedef struct {
    rq_engram_table table;
    rq_latch go;
    double deadline;
    int most;
    atomic_int rows, failure;
} disk_test;

static void *read_rows(void *argument)
{
    disk_test *test = argument;
    uint8_t stored[RQ_MAX_STORED_ROW_BYTES];
    rq_latch_wait(&test->go);
    while (test->rows < test->most && !test->failure && rq_seconds() < test->deadline) {
        const uint64_t row = rq_mix64(test->rows++) % test->table.tensor->rows;
        const int failure = rq_table_read(stored, &test->table, (int)row);
        if (failure)
            test->failure = failure;
    }
    return NULL;
}

/* A pool's threads would spin, and so take the cores from those whose reads have come. */
static rq_status measure_rate(double *out, const rq_network *network, int layer, int reads,
                              rq_error *err)
{
    disk_test test = {.table = rq_table_of_layer(network, layer),
                      .most = (int)(rq_tensor_bytes(table_of(network, layer)) / BYTES_A_READ) + 1};
    pthread_t threads[RQ_DISK_TEST_READS];
    int started = 0;
    rq_latch_init(&test.go);
    while (started < reads && pthread_create(&threads[started], NULL, read_rows, &test) == 0)
        started++;
    rq_evict_tables(network);
    const double start = rq_seconds();
    test.deadline = start + TEST_SECONDS;
    rq_latch_open(&test.go);
    for (int i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    *out = test.rows / (rq_seconds() - start);
    rq_latch_destroy(&test.go);
    if (started < reads)
        return rq_fail(err, RQ_ERR_MEMORY, "cannot start %d threads to time the disk", reads);
    return rq_table_check(&test.table, test.failure, err);
}

rq_status rq_measure_disk(rq_disk_speed *out, const rq_network *network, rq_error *err)
{
    int last = 0, tables = 0;
    for (int layer = 0; layer < network->layer_count; layer++)
        if (table_of(network, layer)->data) {
            last = layer;
            tables++;
        }
    double alone;
    RQ_TRY(measure_rate(&alone, network, last, 1, err));
    RQ_TRY(measure_rate(&out->rows_a_second, network, last, RQ_DISK_TEST_READS, err));
    out->row_seconds = 1 / alone;
    out->tokens_a_second = out->rows_a_second / (tables * rq_engram_lookups(&network->shape));
    return RQ_OK;
}
