/* The CPU as a device: what it offers, what it takes, and opening it. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/cpu/state.h"
#include "backend/cpu/weights.h"
#include "backend/devices.h"
#include "base/host.h"

enum {
    PREFERRED_ROWS = 2048, /* an expert of 256 then gets 48 rows, which repays unpacking it */
    LARGE_WIDTH = 1024,
};

static rq_status probe(rq_device_info *out, int number, rq_error *err)
{
    (void)number, (void)err;
    rq_host host;
    rq_host_describe(&host, "");
    *out = (rq_device_info){.free_bytes = host.free_bytes, .preferred_rows = PREFERRED_ROWS};
    snprintf(out->name, sizeof out->name, "CPU (%s)", rq_best_target()->name);
    snprintf(out->details, sizeof out->details, "%d threads on %d NUMA node%s; %s kernels",
             host.threads, host.node_count, host.node_count > 1 ? "s" : "", rq_best_target()->name);
    return RQ_OK;
}

/* A back end with its memory measured, and nothing taken. */
static rq_cpu measure(const rq_network *network, const rq_backend_options *options,
                      const rq_host *host)
{
    rq_cpu cpu = {.base.ops = &rq_cpu_operations,
                  .network = network,
                  .shape = network->shape,
                  .options = *options,
                  .team.threads = options->threads > 0 ? options->threads : host->threads};
    cpu.team.nodes = RQ_MIN(host->node_count, cpu.team.threads);
    for (int i = 0; i < cpu.team.nodes; i++)
        cpu.team.node_ids[i] = host->nodes[i * host->node_count / cpu.team.nodes].id;
    rq_cpu_take_scratch(&cpu);
    return cpu;
}

/* The weights stay in the mapping, so they take nothing that the system cannot take back. */
static rq_footprint footprint(const rq_network *network, const rq_backend_options *options)
{
    rq_host host;
    rq_host_describe(&host, "");
    return (rq_footprint){.scratch = measure(network, options, &host).scratch.used};
}

static void take_cache(rq_cpu *cpu)
{
    cpu->tails = rq_arena_take(&cpu->cache, cpu->options.tails, cpu->sizes.tail_bytes);
    cpu->pages = rq_arena_take(&cpu->cache, cpu->options.pages, cpu->sizes.page_bytes);
}

static rq_status start(rq_cpu *cpu, rq_error *err)
{
    const rq_backend_options *options = &cpu->options;
    const int widest = cpu->shape.groups * cpu->shape.group_rank;
    if (widest > RQ_MAX_COLS)
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "the output projection has %d columns, and the CPU takes at most %d; is the "
                       "model's configuration right?",
                       widest, RQ_MAX_COLS);
    rq_kernels_init(&cpu->team.kernels, options->plain ? rq_targets : rq_best_target(),
                    options->exact);
    RQ_TRY(rq_pool_open(&cpu->team.pool, cpu->team.threads, err));
    RQ_TRY(rq_engram_open(&cpu->engram, cpu->network, options, err));
    RQ_TRY(rq_arena_reserve(&cpu->scratch, true, err));
    /* For a small model this would be most of the time to start. */
    if (cpu->shape.width >= LARGE_WIDTH)
        rq_arena_populate(&cpu->scratch, cpu->team.pool);
    rq_cpu_take_scratch(cpu);
    take_cache(cpu);
    RQ_TRY(rq_arena_reserve(&cpu->cache, false, err));
    take_cache(cpu);
    return RQ_OK;
}

/* Beside experts on disk, the other weights load in a moment, and show no progress. */
static rq_status load(rq_cpu *cpu, size_t free_bytes, rq_error *err)
{
    if (!cpu->options.experts.on_disk) {
        rq_load_weights(&cpu->team, cpu->network,
                        free_bytes - RQ_MIN(free_bytes, cpu->scratch.size), cpu->options.progress);
        return RQ_OK;
    }
    rq_load_weights(&cpu->team, cpu->network, 0, (rq_progress){0});
    return rq_cpu_tiers_open(&cpu->tiers, cpu->network, &cpu->options, cpu->team.pool, err);
}

static rq_status open_cpu(rq_backend **out, const rq_network *network,
                          const rq_backend_options *options, rq_error *err)
{
    *out = NULL;
    rq_cpu *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return rq_fail_memory(err);
    rq_host host;
    rq_host_describe(&host, "");
    *cpu = measure(network, options, &host);
    rq_status status = start(cpu, err);
    if (status == RQ_OK)
        status = load(cpu, host.free_bytes, err);
    if (status != RQ_OK) {
        rq_cpu_close(cpu);
        return status;
    }
    *out = &cpu->base;
    return RQ_OK;
}

void rq_cpu_close(rq_cpu *cpu)
{
    rq_engram_close(cpu->engram);
    rq_cpu_tiers_close(cpu->tiers);
    rq_pool_close(cpu->team.pool);
    rq_arena_release(&cpu->scratch);
    rq_arena_release(&cpu->cache);
    free(cpu);
}

const rq_device rq_cpu_device = {"cpu", probe, footprint, open_cpu, .is_host = true};
