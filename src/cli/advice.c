#include "cli/advice.h"

#include <string.h>

#include "base/units.h"
#include "cli/download.h"
#include "cli/terminal.h"
#include "model/memory/suit.h"

enum { MOST_CARDS = 16 };

typedef struct {
    const rq_device *device;
    rq_device_info info;
} machine;

/* It cannot leave experts on the host. */
static bool is_vulkan(const char *device)
{
    return device && strncmp(device, "vulkan", strlen("vulkan")) == 0;
}

static bool probe(machine *out, const char *device)
{
    if (device && strcmp(device, "auto") != 0)
        return rq_device_find(&out->device, &out->info, device, NULL) == RQ_OK;
    if (rq_device_find(&out->device, &out->info, "auto", NULL) != RQ_OK)
        return false;
    if (is_vulkan(out->device->name) && rq_suggest_file(out->device, &out->info).fit != RQ_FITS_GPU)
        return probe(out, "cpu");
    machine other;
    for (int number = 1; number < MOST_CARDS; number++) {
        if (rq_device_find(&other.device, &other.info, rq_path_format("cuda:%d", number).text,
                           NULL) != RQ_OK)
            break;
        if (out->device->is_host || other.info.free_bytes > out->info.free_bytes)
            *out = other;
    }
    return true;
}

static rq_path describe_machine(const machine *m)
{
    const rq_size_text own = rq_size((double)m->info.free_bytes);
    if (m->device->is_host)
        return rq_path_format("no GPU in use, and %s of free RAM", own.text);
    if (m->info.unified)
        return rq_path_format("%s, with %s free", m->info.name, own.text);
    return rq_path_format("%s with %s free, and %s of free RAM", m->info.name, own.text,
                          rq_size((double)m->info.host_bytes).text);
}

static void suggest_file(const machine *m, const char *command)
{
    static const char *const HOW[] = {
        [RQ_FITS_GPU] = "It fits on the GPU",
        [RQ_FITS_GPU_AND_HOST] = "It fits with some of its experts in RAM",
        [RQ_FITS_CPU] = "It fits in RAM, and runs on the CPU",
        [RQ_FITS_NOWHERE] =
            "Even that is too large for this memory, and would run slowly, from the disk"};
    const rq_suggestion s = rq_suggest_file(m->device, &m->info);
    const bool by_name = is_vulkan(m->device->name) ? s.fit == RQ_FITS_GPU : m->info.number > 0;
    const rq_path card = by_name
                             ? rq_path_format(" --device %s:%d", m->device->name, m->info.number)
                             : (rq_path){""};
    cli_notice("for this machine (%s), the best choice is %s, a download of %d GiB. %s:\n    "
               "rorqual %s %s%s",
               describe_machine(m).text, s.file->title, s.file->download_gib, HOW[s.fit], command,
               s.file->name, card.text);
    if (s.larger)
        cli_notice("%s (%d GiB) fits too, but is slower:\n    rorqual %s %s%s", s.larger->title,
                   s.larger->download_gib, command, s.larger->name, card.text);
}

/* Keeps the latest of those that a name alone picks. */
static void note_latest(void *user, const hub_pulled *model)
{
    hub_pulled *latest = user;
    if (cli_is_named_alone(model) && (!latest->name.text[0] || model->time > latest->time))
        *latest = *model;
}

static const char *command_for(const rq_plan_request *request)
{
    return request->pool == RQ_POOL_LARGE ? "serve" : "chat";
}

void cli_advise_smaller(const rq_plan_request *request)
{
    machine m;
    if (is_vulkan(request->device) && !request->gpu_memory && probe(&m, request->device))
        suggest_file(&m, command_for(request));
}

void cli_advise(const rq_plan_request *request, const rq_plan *plan)
{
    const char *command = command_for(request);
    hub_pulled latest = {0};
    cli_list_pulled(note_latest, &latest, NULL);
    if (latest.name.text[0]) {
        cli_notice("for the model that you pulled last:\n    rorqual %s %s", command,
                   latest.name.text);
        return;
    }
    machine m;
    if (plan && !is_vulkan(plan->device->name))
        m = (machine){plan->device, plan->info};
    else if (!probe(&m, request->device))
        return;
    if (request->gpu_memory && !m.device->is_host)
        m.info.free_bytes = RQ_MIN(m.info.free_bytes, request->gpu_memory);
    suggest_file(&m, command);
}
