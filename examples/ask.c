/* Answers one question with the Rorqual library.
 *
 *     cc ask.c $(pkg-config --cflags --libs rorqual) -o ask
 *     ./ask MODEL "What is 47 + 38?"
 */
#include <stdio.h>

#include <rorqual.h>

static bool print_piece(void *stream, const char *text, size_t size)
{
    return fwrite(text, 1, size, stream) == size && fflush(stream) == 0;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL QUESTION\n", argv[0]);
        return 2;
    }
    const rq_turn question = {"user", argv[2]};
    rq_generate_options options = RQ_GENERATE_OPTIONS_INIT;
    options.temperature = 0;
    options.on_answer = print_piece;
    options.user = stdout;

    rq_engine *engine;
    rq_error err;
    rq_status status = rq_engine_open(&engine, argv[1], NULL, &err);
    if (status == RQ_OK)
        status = rq_generate_chat(NULL, engine, &question, 1, &options, &err);
    rq_engine_close(engine);

    if (status != RQ_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    putchar('\n');
    return 0;
}
