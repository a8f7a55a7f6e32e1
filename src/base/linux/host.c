#include "base/host.h"

#include <assert.h>
#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TEXT_BYTES = 8192 };

/* The start of a small file; empty if it cannot be read. */
static void read_text(char *out, const char *folder, const char *name)
{
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    out[file ? fread(out, 1, TEXT_BYTES - 1, file) : 0] = '\0';
    if (file)
        fclose(file);
}

/* The number that follows `label` in a file. NaN if there is none, as where a limit reads "max",
 * so that fmin() passes over whatever is computed from it. */
static double read_number(const char *folder, const char *name, const char *label)
{
    char text[TEXT_BYTES];
    read_text(text, folder, name);
    const char *start = strstr(text, label);
    if (!start)
        return NAN;
    start += strlen(label);
    char *end = NULL;
    const double number = strtod(start, &end);
    return end == start || number < 0 ? NAN : number;
}

/* Each limit is read under the names of both versions of control groups. */
static double cpu_quota(const char *group)
{
    return fmin(read_number(group, "cpu.max", "") / read_number(group, "cpu.max", " "),
                read_number(group, "cpu.cfs_quota_us", "") /
                    read_number(group, "cpu.cfs_period_us", ""));
}

/* Cached files give way when memory is needed, so only anonymous memory counts as used. */
static double memory_left(const char *group)
{
    const double limit =
        fmin(read_number(group, "memory.max", ""), read_number(group, "memory.limit_in_bytes", ""));
    const double used = fmax(read_number(group, "memory.stat", "anon "),
                             read_number(group, "memory.stat", "total_rss "));
    return limit - fmax(used, 0);
}

/* The least that `limit` gives for this process's control group and the groups above it. */
static double tightest(double (*limit)(const char *group), const char *root, const char *controller)
{
    char groups[TEXT_BYTES];
    read_text(groups, root, "proc/self/cgroup");
    double least = NAN;
    char *lines = groups;
    for (char *line; (line = strsep(&lines, "\n"));) { /* number:controllers:path */
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if (!line || (*controllers && !strstr(controllers, controller)))
            continue;
        for (char *cut = line + strlen(line); cut; cut = strrchr(line, '/')) {
            *cut = '\0';
            char group[PATH_MAX];
            snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s%s", root, controllers, line);
            least = fmin(least, limit(group));
        }
    }
    return least;
}

/* Reads a list such as "0-7,16-23". */
static void parse_list(cpu_set_t *out, char *list)
{
    CPU_ZERO(out);
    for (char *range; (range = strsep(&list, ","));) {
        char *end = NULL;
        const unsigned long first = strtoul(range, &end, 10);
        if (end == range)
            return;
        const unsigned long last = *end == '-' ? strtoul(end + 1, NULL, 10) : first;
        for (unsigned long cpu = first; cpu <= last && cpu < CPU_SETSIZE; cpu++)
            CPU_SET(cpu, out);
    }
}

static void add_node(rq_host *host, int id, const cpu_set_t *cpus)
{
    static_assert(sizeof(rq_cpu_set) == sizeof *cpus, "the two sets must have one layout");
    rq_numa_node *node = &host->nodes[host->node_count++];
    node->id = id;
    memcpy(&node->cpus, cpus, sizeof *cpus);
}

static void find_nodes(rq_host *host, const char *root, const cpu_set_t *allowed)
{
    char list[TEXT_BYTES];
    cpu_set_t online;
    read_text(list, root, "sys/devices/system/node/online");
    parse_list(&online, list);
    host->node_count = 0;
    for (int id = 0; id < RQ_MAX_NODES; id++) {
        if (!CPU_ISSET(id, &online))
            continue;
        char name[64];
        snprintf(name, sizeof name, "sys/devices/system/node/node%d/cpulist", id);
        read_text(list, root, name);
        cpu_set_t cpus;
        parse_list(&cpus, list);
        CPU_AND(&cpus, &cpus, allowed);
        if (CPU_COUNT(&cpus) > 0)
            add_node(host, id, &cpus);
    }
    if (host->node_count == 0)
        add_node(host, 0, allowed);
}

void rq_host_describe(rq_host *out, const char *root)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) /* more CPUs than a set holds */
        memset(&allowed, UCHAR_MAX, sizeof allowed);
    find_nodes(out, root, &allowed);

    /* Rounded down: threads that spin beyond the quota would get them all throttled. */
    out->threads = (int)fmax(1, fmin(CPU_COUNT(&allowed), tightest(cpu_quota, root, "cpu")));

    double available = 1024 * read_number(root, "proc/meminfo", "MemAvailable:");
    if (isnan(available)) /* a chroot may have no /proc */
        available = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    const double left = fmin(available, tightest(memory_left, root, "memory"));
    out->free_bytes = (size_t)fmax(0, fmin(left, (double)(SIZE_MAX / 2)));
}
