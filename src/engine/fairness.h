/* How the prompts that are being read share a prefill batch.
 *
 * Prompts of like length go in order of arrival. Those that have much more left than the shortest
 * get a quarter of the batch between them, and a batch that is not full is not filled with them. So
 * a prompt beside longer ones takes about a third longer than alone, and they still move on. */
#ifndef RQ_ENGINE_FAIRNESS_H
#define RQ_ENGINE_FAIRNESS_H

typedef struct {
    int left;   /* of its prompt */
    int wanted; /* the most that it can have in this batch; at least 1 */
    int rows;   /* the answer, which starts at 0 */
} rq_share;

/* `shares` are in order of arrival. A batch of up to `cheap_rows` is about as quick as a smaller.
 */
void rq_share_batch(rq_share *shares, int count, int budget, int cheap_rows);

#endif
