/* What the indexer's shaders share. In each, gl_WorkGroupID.y numbers a row of the wave. */
#include "numbers.glsl"
#include "cache.glsl"

ARGUMENTS(rq_vk_select);

#define MEMBER gl_WorkGroupID.y
#define ROW (args.first_row + MEMBER)

address rounded_queries()
{
    return row_of(args.rounded, MEMBER, args.heads * RQ_INDEX_DIM);
}

/* As keys: see key_of(). */
Words scores()
{
    return Words(row_of(args.scores, MEMBER, args.score_width));
}

Ints candidates()
{
    return Ints(row_of(args.candidates, ROW, args.candidate_blocks));
}

/* These three are those of backend/network.h. */
bool must_prune(int position)
{
    return args.candidate_blocks != 0 &&
           visible_rows(args.layer, position) > args.candidate_blocks * RQ_CANDIDATE_ROWS;
}

bool scores_candidates(int position)
{
    return args.picks_candidates == 0 && must_prune(position);
}

uint scored_rows(int position)
{
    const uint visible = visible_rows(args.layer, position);
    if (!scores_candidates(position))
        return visible;
    return (args.candidate_blocks - 1) * RQ_CANDIDATE_ROWS + (visible - 1) % RQ_CANDIDATE_ROWS + 1;
}

/* The compressed row that score number `at` is for. */
uint scored_row(int position, uint at)
{
    if (!scores_candidates(position))
        return at;
    return candidates().at[at / RQ_CANDIDATE_ROWS] * RQ_CANDIDATE_ROWS + at % RQ_CANDIDATE_ROWS;
}
