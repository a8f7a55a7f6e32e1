#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/host.h"
#include "base/pool.h"
#include "support/scratch.h"
#include "support/testing.h"

enum { THREADS = 5, MOST_ITEMS = 300 };

typedef struct {
    int runs[MOST_ITEMS];
    atomic_int busy[THREADS];
    atomic_int clashes, done;
} tally;

static void count_item(void *context, size_t item, int worker)
{
    tally *t = context;
    t->clashes += t->busy[worker]++ != 0;
    t->runs[item]++;
    t->busy[worker]--;
}

/* The pauses let the threads fall asleep. */
static void every_item_runs_once(void **state)
{
    (void)state;
    rq_pool *pool = NULL;
    rq_error err;
    assert_ok(rq_pool_open(&pool, THREADS, &err), err);
    assert_int_equal(rq_pool_threads(pool), THREADS);
    for (int loop = 0; loop < 3000; loop++) {
        const size_t items = rq_mix64(loop) % (loop % 2 ? MOST_ITEMS : 2 * THREADS);
        tally t = {0};
        rq_pool_for(pool, items, count_item, &t);
        for (size_t i = 0; i < MOST_ITEMS; i++)
            assert_int_equal(t.runs[i], i < items);
        assert_int_equal(t.clashes, 0);
        if (loop % 200 == 0)
            usleep(2000);
    }
    rq_pool_close(pool);
}

/* Item 0 stands for a thread that has lost its core. It would wait for ever, were the rest of that
 * thread's items not taken over. */
static void stall_first_item(void *context, size_t item, int worker)
{
    (void)worker;
    tally *t = context;
    for (int waits = 0; item == 0 && t->done < MOST_ITEMS - 1; waits++) {
        if (waits == 60000) {
            t->clashes++;
            break;
        }
        usleep(1000);
    }
    t->done++;
}

static void others_take_over_from_a_stalled_thread(void **state)
{
    (void)state;
    rq_pool *pool = NULL;
    rq_error err;
    assert_ok(rq_pool_open(&pool, 2, &err), err);
    tally t = {0};
    rq_pool_for(pool, MOST_ITEMS, stall_first_item, &t);
    assert_int_equal(t.done, MOST_ITEMS);
    assert_int_equal(t.clashes, 0);
    rq_pool_close(pool);
}

static void refuses_absurd_thread_counts(void **state)
{
    (void)state;
    rq_pool *pool = NULL;
    assert_int_equal(rq_pool_open(&pool, -1, NULL), RQ_ERR_ARGUMENT);
    assert_int_equal(rq_pool_open(&pool, 100000, NULL), RQ_ERR_ARGUMENT);
    assert_null(pool);
}

/* `files` lists paths and contents in turn. */
static rq_host describe(const char *machine, const char *const *files)
{
    const rq_path root = scratch_path(machine);
    for (; *files; files += 2) {
        const rq_path path = rq_path_format("%s/%s", root.text, files[0]);
        rq_error err;
        assert_ok(rq_make_folder(rq_path_parent(path.text).text, &err), err);
        assert_ok(rq_file_write(path.text, files[1], strlen(files[1]), &err), err);
    }
    rq_host host;
    rq_host_describe(&host, root.text);
    return host;
}

static cpu_set_t allowed_cpus(void)
{
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    return allowed;
}

#define MEMINFO "proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n"

static void takes_everything_without_limits(void **state)
{
    (void)state;
    const rq_host host = describe(
        "free", (const char *[]){MEMINFO, "proc/self/cgroup", "0::/\n", "sys/fs/cgroup/cpu.max",
                                 "max 100000\n", "sys/fs/cgroup/memory.max", "max\n", NULL});
    const cpu_set_t allowed = allowed_cpus();
    assert_int_equal(host.threads, CPU_COUNT(&allowed));
    assert_int_equal(host.free_bytes, 8000 * 1024);
    assert_int_equal(host.node_count, 1);
}

static void takes_the_machines_memory_without_proc(void **state)
{
    (void)state;
    assert_int_equal(describe("bare", (const char *[]){NULL}).free_bytes,
                     sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

static void keeps_the_limits_of_a_parent_group(void **state)
{
    (void)state;
    const rq_host host = describe(
        "nested",
        (const char *[]){MEMINFO, "proc/self/cgroup", "0::/a/b\n", "sys/fs/cgroup/a/b/cpu.max",
                         "max 100000\n", "sys/fs/cgroup/a/cpu.max", "150000 100000\n",
                         "sys/fs/cgroup/a/b/memory.max", "900000\n", "sys/fs/cgroup/a/memory.max",
                         "500000\n", "sys/fs/cgroup/a/memory.stat", "anon 100000\nfile 390000\n",
                         NULL});
    assert_int_equal(host.threads, 1);
    assert_int_equal(host.free_bytes, 400000);
}

static void keeps_the_limits_of_the_older_groups(void **state)
{
    (void)state;
    const rq_host host =
        describe("older", (const char *[]){MEMINFO, "proc/self/cgroup",
                                           "5:memory:/docker/x\n3:cpu,cpuacct:/docker/x\n",
                                           "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n",
                                           "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us",
                                           "100000\n", "sys/fs/cgroup/memory/memory.limit_in_bytes",
                                           "700000\n", "sys/fs/cgroup/memory/memory.stat",
                                           "rss 1\ntotal_rss 200000\n", NULL});
    assert_int_equal(host.threads, 1);
    assert_int_equal(host.free_bytes, 500000);
}

static void follows_the_affinity_mask(void **state)
{
    (void)state;
    const cpu_set_t before = allowed_cpus();
    const int cpu = sched_getcpu();
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    char own[32];
    char other[32];
    snprintf(own, sizeof own, "%d,%d-%d\n", cpu + 9, cpu, cpu + 3);
    snprintf(other, sizeof other, "%d-%d\n", cpu + 4, cpu + 8);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    const rq_host host =
        describe("nodes", (const char *[]){"sys/devices/system/node/online", "0-2\n",
                                           "sys/devices/system/node/node0/cpulist", other,
                                           "sys/devices/system/node/node1/cpulist", "\n",
                                           "sys/devices/system/node/node2/cpulist", own, NULL});
    assert_int_equal(sched_setaffinity(0, sizeof before, &before), 0);
    assert_int_equal(host.threads, 1);
    assert_int_equal(host.node_count, 1);
    assert_int_equal(host.nodes[0].id, 2);
    assert_memory_equal(&host.nodes[0].cpus, &one, sizeof one);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_item_runs_once),
        cmocka_unit_test(others_take_over_from_a_stalled_thread),
        cmocka_unit_test(refuses_absurd_thread_counts),
        cmocka_unit_test(takes_everything_without_limits),
        cmocka_unit_test(takes_the_machines_memory_without_proc),
        cmocka_unit_test(keeps_the_limits_of_a_parent_group),
        cmocka_unit_test(keeps_the_limits_of_the_older_groups),
        cmocka_unit_test(follows_the_affinity_mask),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
