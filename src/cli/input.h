/* The text that a command is given. */
#ifndef RQ_CLI_INPUT_H
#define RQ_CLI_INPUT_H

#include "base/buffer.h"
#include "base/error.h"

/* Fills `out`, which starts zeroed and is the caller's to free even on failure, with `literal`
 * (-p) byte for byte, and then the file at `path` (-f), with a blank line between the two. A path
 * of "-" is standard input, which is also read if both are NULL. A file loses a leading BOM and has
 * CRLF read as LF. The text must be UTF-8. */
rq_status cli_read_text(rq_buffer *out, const char *literal, const char *path, rq_error *err);

#endif
