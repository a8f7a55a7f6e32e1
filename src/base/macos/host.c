#include "base/host.h"

#include <mach/mach.h>
#include <sys/sysctl.h>
#include <unistd.h>

/* Threads wait for one another, so the efficiency cores would slow the others. */
static int count_fast_cores(void)
{
    int cores = 0;
    sysctlbyname("hw.perflevel0.logicalcpu", &cores, &(size_t){sizeof cores}, NULL, 0);
    return cores > 0 ? cores : (int)sysconf(_SC_NPROCESSORS_ONLN);
}

/* Cached files and purgeable memory give way when memory is needed, so they do not count. */
static size_t count_used_pages(void)
{
    vm_statistics64_data_t pages = {0};
    const host_t host = mach_host_self();
    host_statistics64(host, HOST_VM_INFO64, (host_info64_t)&pages,
                      &(mach_msg_type_number_t){HOST_VM_INFO64_COUNT});
    mach_port_deallocate(mach_task_self(), host);
    return (size_t)pages.wire_count + pages.compressor_page_count + pages.internal_page_count -
           RQ_MIN(pages.purgeable_count, pages.internal_page_count);
}

void rq_host_describe(rq_host *out, const char *root)
{
    (void)root;
    const size_t pages = (size_t)sysconf(_SC_PHYS_PAGES), used = count_used_pages();
    *out = (rq_host){.threads = count_fast_cores(),
                     .free_bytes = (pages - RQ_MIN(used, pages)) * (size_t)getpagesize(),
                     .node_count = 1};
    for (int cpu = 0; cpu < out->threads; cpu++)
        out->nodes->cpus.bits[cpu / 64] |= (uint64_t)1 << cpu % 64;
}
