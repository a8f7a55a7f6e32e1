#include "ranks/roster.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "ranks/nccl.h"
#include "ranks/sums.h"
#include "ranks/workers.h"

enum { LARGEST_PROPORTION = 1000000 };

/* ---- The options ---- */

static bool is_local(const rq_rank_plan *rank)
{
    return strcmp(rank->host, RQ_LOCAL_HOST) == 0;
}

static rq_status refuse_count(rq_error *err)
{
    return rq_fail(err, RQ_ERR_ARGUMENT, "there can be at most %d ranks, this process included",
                   RQ_MAX_RANKS);
}

static rq_status add_rank(rq_rank_plans *ranks, const char *host, size_t length, int card,
                          rq_error *err)
{
    if (ranks->count == RQ_MAX_RANKS)
        return refuse_count(err);
    rq_rank_plan *rank = &ranks->of[ranks->count++];
    memcpy(rank->host, host, length);
    rank->info.number = card;
    return RQ_OK;
}

static rq_status add_local_rank(rq_rank_plans *ranks, int card, rq_error *err)
{
    return add_rank(ranks, RQ_LOCAL_HOST, strlen(RQ_LOCAL_HOST), card, err);
}

/* Reads whole numbers between commas. Returns how many, or 0 if the list is wrong or too long. */
static int read_numbers(int out[RQ_MAX_RANKS], const char *list, int least, int most)
{
    for (int count = 0; count < RQ_MAX_RANKS && isdigit((unsigned char)*list);) {
        char *end;
        const long number = strtol(list, &end, 10);
        if (number < least || number > most || (*end && *end != ','))
            break;
        out[count++] = (int)number;
        if (!*end)
            return count;
        list = end + 1;
    }
    return 0;
}

/* --device cuda:N names one card, as --gpus N does. */
static rq_status read_gpus(rq_rank_plans *ranks, const rq_plan_request *request, rq_error *err)
{
    const char *list = request->ranks.gpus, *device = request->device ? request->device : "auto";
    int numbers[RQ_MAX_RANKS];
    if (!list) {
        const bool named = strncmp(device, "cuda:", strlen("cuda:")) == 0 &&
                           read_numbers(numbers, device + strlen("cuda:"), 0, RQ_MAX_CARDS - 1);
        return add_local_rank(ranks, named ? numbers[0] : RQ_ANY_CARD, err);
    }
    if (strcmp(device, "auto") != 0 && strcmp(device, "cuda") != 0)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "--gpus chooses among CUDA's cards, so it cannot go with --device %s",
                       device);
    const int count = read_numbers(numbers, list, 0, RQ_MAX_CARDS - 1);
    if (!count)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "--gpus takes up to %d numbers from 0 to %d, separated by commas",
                       RQ_MAX_RANKS, RQ_MAX_CARDS - 1);
    for (int i = 0; i < count; i++)
        RQ_TRY(add_local_rank(ranks, numbers[i], err));
    return RQ_OK;
}

/* No more than `ssh` needs for USER@HOST, and nothing that it could take for an option. */
static bool is_host_name(const char *name, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (!isalnum((unsigned char)name[i]) && !strchr(i ? "._-:@" : "_:", name[i]))
            return false;
    return length > 0;
}

static rq_status read_hosts(rq_rank_plans *ranks, const char *list, rq_error *err)
{
    for (const char *name = list;; name++) {
        const size_t length = strcspn(name, ",");
        if (!is_host_name(name, length) || length >= sizeof ranks->of->host)
            return rq_fail(err, RQ_ERR_ARGUMENT,
                           "--hosts takes names, separated by commas, and '%.*s' is not one",
                           (int)length, name);
        RQ_TRY(add_rank(ranks, name, length, RQ_ANY_CARD, err));
        name += length;
        if (!*name)
            return RQ_OK;
    }
}

static rq_status read_split(rq_rank_plans *ranks, const char *list, rq_error *err)
{
    int proportions[RQ_MAX_RANKS];
    if (ranks->count == 1)
        return rq_fail(err, RQ_ERR_ARGUMENT, "--split needs --hosts, or several --gpus");
    if (read_numbers(proportions, list, 1, LARGEST_PROPORTION) != ranks->count)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "--split takes %d whole numbers from 1 to %d, separated by commas: one for "
                       "this process or each of --gpus, and one for each of --hosts",
                       ranks->count, LARGEST_PROPORTION);
    for (int rank = 0; rank < ranks->count; rank++)
        ranks->of[rank].proportion = proportions[rank];
    return RQ_OK;
}

rq_status rq_roster_read(rq_rank_plans *out, const rq_plan_request *request, rq_error *err)
{
    const rq_rank_options *options = &request->ranks;
    *out = (rq_rank_plans){.options = *options};
    RQ_TRY(read_gpus(out, request, err));
    if (options->hosts)
        RQ_TRY(read_hosts(out, options->hosts, err));
    if (options->split)
        RQ_TRY(read_split(out, options->split, err));

    bool remote = false;
    for (int rank = 0; rank < out->count; rank++)
        remote |= !is_local(&out->of[rank]);
    if (options->remote_program && !options->hosts)
        return rq_fail(err, RQ_ERR_ARGUMENT, "--remote-program needs --hosts");
    if (options->interface_name && !remote)
        return rq_fail(err, RQ_ERR_ARGUMENT, "--interface needs another machine in --hosts");
    if (options->interface_name && (!options->interface_name[0] ||
                                    strlen(options->interface_name) >= sizeof(rq_interface_name)))
        return rq_fail(err, RQ_ERR_ARGUMENT, "--interface takes a name, such as eth0");
    if (out->count > 1 && request->device &&
        strncmp(request->device, "vulkan", strlen("vulkan")) == 0)
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "several ranks run on CUDA or on CPUs, not on Vulkan; leave out --hosts");
    return RQ_OK;
}

/* ---- The machines ---- */

typedef struct {
    const rq_rank_plans *named;
    const rq_device *device;
    const rq_device_info *own;
    rq_workers *workers;
    /* These have an entry at the first rank of each machine. */
    rq_machine machines[RQ_MAX_RANKS];
    rq_cards cards[RQ_MAX_RANKS];
} survey;

/* The first rank on the same machine. */
static int first_beside(const rq_rank_plans *ranks, int rank)
{
    int first = 0;
    while (strcmp(ranks->of[first].host, ranks->of[rank].host) != 0)
        first++;
    return first;
}

/* To probe a card takes some of its memory for as long as the process lasts. So even this machine's
 * other cards are left to a worker, and those that the user left out are not touched. */
static uint64_t cards_to_ask_for(const survey *s, int first)
{
    const rq_rank_plans *named = s->named;
    if (s->device->is_host || (first == 0 && s->own->count == 1))
        return 0;
    uint64_t wanted = first || named->of[0].info.number == RQ_ANY_CARD ? UINT64_MAX : 0;
    for (int rank = 0; !first && rank < named->count; rank++)
        if (named->of[rank].info.number != RQ_ANY_CARD)
            wanted |= UINT64_C(1) << named->of[rank].info.number;
    return first ? wanted : wanted & ~(UINT64_C(1) << s->own->number);
}

static bool needs_worker(const survey *s, int rank)
{
    return first_beside(s->named, rank) == rank && (rank || cards_to_ask_for(s, rank));
}

static void ask_machine(survey *s, int first)
{
    s->machines[first] = rq_workers_greet(s->workers, first);
    if (s->device->is_host)
        return;
    rq_buffer command = {0};
    rq_put_number(&command, (int64_t)cards_to_ask_for(s, first));
    rq_workers_send(s->workers, first, RQ_COMMAND_SURVEY, &command);
    rq_buffer_free(&command);
    rq_fields answer = rq_workers_receive(s->workers, first);
    rq_take_cards(&s->cards[first], &answer);
    rq_workers_check(s->workers, first, &answer);
    if (first && !s->cards[first].count)
        rq_workers_fail(s->workers, first, "failed: %s", s->cards[first].refusal);
}

static rq_status ask_machines(survey *s, rq_error *err)
{
    const rq_carrier *carrier;
    RQ_TRY(rq_workers_open(&s->workers, s->named, err));
    RQ_TRY(s->device->is_host ? rq_carrier_find(&carrier, rq_workers_program(s->workers), err)
                              : rq_nccl_find(err));
    for (int rank = 0; rank < s->named->count; rank++)
        if (needs_worker(s, rank))
            rq_workers_start(s->workers, rank);
    for (int rank = 0; rank < s->named->count; rank++)
        if (needs_worker(s, rank))
            ask_machine(s, rank);

    rq_host host;
    rq_host_describe(&host, "");
    s->machines[0] = (rq_machine){.threads = host.threads, .free_bytes = host.free_bytes};
    rq_cards *here = &s->cards[0];
    here->count = RQ_MIN(here->count + 1, RQ_MAX_RANKS);
    memmove(here->of + 1, here->of, (here->count - 1) * sizeof *here->of);
    here->of[0] = *s->own;
    return rq_workers_failure(s->workers, err);
}

static int ranks_on_machine(const rq_rank_plans *ranks, int first, int end)
{
    int count = 0;
    for (int rank = first; rank < end; rank++)
        count += first_beside(ranks, rank) == first;
    return count;
}

/* Adds a rank like that named one, on a device of its machine. */
static rq_status seat(rq_rank_plans *out, const survey *s, int rank, const rq_device_info *info,
                      rq_error *err)
{
    const rq_machine *machine = &s->machines[first_beside(s->named, rank)];
    if (out->count == RQ_MAX_RANKS)
        return refuse_count(err);
    rq_rank_plan *added = &out->of[out->count++];
    *added = s->named->of[rank];
    added->info = *info;
    *(s->device->is_host ? &added->info.free_bytes : &added->info.host_bytes) = machine->free_bytes;
    added->machine_threads = machine->threads;
    return RQ_OK;
}

static rq_status seat_on_cards(rq_rank_plans *out, const survey *s, int rank, rq_error *err)
{
    const rq_rank_plans *named = s->named;
    const int first = first_beside(named, rank), number = named->of[rank].info.number;
    const rq_cards *cards = &s->cards[first];
    if (number != RQ_ANY_CARD) {
        for (int i = 0; i < cards->count; i++)
            if (cards->of[i].number == number)
                return seat(out, s, rank, &cards->of[i], err);
        return cards->refusal[0]
                   ? rq_fail(err, RQ_ERR_DEVICE, "%s", cards->refusal)
                   : rq_fail(err, RQ_ERR_DEVICE, "there is no GPU number %d; they are 0 to %d",
                             number, s->own->count - 1);
    }
    if (named->of[rank].proportion || ranks_on_machine(named, first, named->count) > 1)
        return seat(out, s, rank, &cards->of[ranks_on_machine(named, first, rank) % cards->count],
                    err);
    for (int i = 0; i < cards->count; i++)
        RQ_TRY(seat(out, s, rank, &cards->of[i], err));
    return RQ_OK;
}

rq_status rq_roster_survey(rq_rank_plans *ranks, const rq_device *device, const rq_device_info *own,
                           rq_error *err)
{
    const rq_rank_plans named = *ranks;
    survey *s = calloc(1, sizeof *s);
    if (!s)
        return rq_fail_memory(err);
    s->named = &named;
    s->device = device;
    s->own = own;
    rq_status status = ask_machines(s, err);
    rq_workers_close(s->workers);
    ranks->count = 0;
    for (int rank = 0; status == RQ_OK && rank < named.count; rank++)
        status =
            device->is_host ? seat(ranks, s, rank, own, err) : seat_on_cards(ranks, s, rank, err);
    free(s);
    return status;
}
