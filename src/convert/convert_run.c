/* Writing a planned conversion. */
#include <stdlib.h>

#include "convert/calibrate/calibrate.h"
#include "convert/conversion.h"

static rq_status write_guided(rq_writer *writer, const rq_importance *importance, int weight,
                              rq_error *err)
{
    const int parts = importance->entries[weight].parts;
    const size_t cols = (size_t)writer->weights->items[weight].tensor->cols;
    float *costs = malloc(parts * cols * sizeof *costs);
    if (!costs)
        return rq_fail_memory(err);
    rq_importance_costs(costs, importance, weight);
    rq_guidance guidance[RQ_MAX_EXPERTS];
    for (int part = 0; part < parts; part++)
        guidance[part] = (rq_guidance){.weights = costs + part * cols};
    const rq_status status = rq_writer_weight(writer, weight, guidance, parts, err);
    free(costs);
    return status;
}

/* `importance` is NULL for a drafter. */
static rq_status write_in_order(rq_convert_notes *notes, rq_writer *writer,
                                const rq_importance *importance, rq_error *err)
{
    for (int i = writer->done; i < writer->weights->count; i++) {
        const bool wanted = importance && rq_is_guided(writer, i);
        const bool known = wanted && importance->entries[i].parts;
        notes->unguided += wanted && !known;
        RQ_TRY(known ? write_guided(writer, importance, i, err)
                     : rq_writer_weight(writer, i, &(rq_guidance){0}, 1, err));
        RQ_TRY(rq_writer_advance(writer, i + 1, err));
    }
    return RQ_OK;
}

static rq_status write_file(rq_convert_notes *notes, rq_conversion *c, int index, rq_error *err)
{
    const rq_planned_file *file = &c->files[index];
    const rq_convert_spec *spec = c->spec;
    const bool is_model = index == 0;
    const bool calibrated = is_model && spec->corpus;
    rq_writer writer = {.weights = file->weights,
                        .types = file->types,
                        .target = file->target,
                        .pool = c->pool,
                        .files = &c->model->catalog,
                        .progress = calibrated ? (rq_progress){0} : spec->progress};
    rq_status status = rq_writer_start(&writer, err);
    notes->resumed += writer.done;
    if (status == RQ_OK && calibrated && writer.done < file->weights->count)
        status =
            rq_calibrate(&notes->unreached, &writer, c->model, spec->corpus, spec->progress, err);
    else if (status == RQ_OK)
        status = write_in_order(notes, &writer, is_model ? &c->importance : NULL, err);
    if (status == RQ_OK)
        status = rq_target_mark(file->target, writer.done, err);
    c->worth_resuming |= writer.done > 0;
    rq_writer_free(&writer);
    return status;
}

/* Nothing takes its name until all is written. */
rq_status rq_conversion_run(rq_convert_notes *notes, rq_conversion *conversion, rq_error *err)
{
    *notes = (rq_convert_notes){.unreached = rq_importance_unreached(&conversion->importance)};
    rq_status status = RQ_OK;
    for (int i = 0; status == RQ_OK && i < conversion->file_count; i++)
        status = write_file(notes, conversion, i, err);
    for (int i = conversion->file_count - 1; status == RQ_OK && i >= 0; i--)
        status = rq_target_commit(conversion->files[i].target, err);
    conversion->worth_resuming &= status != RQ_ERR_FORMAT;
    return status;
}
