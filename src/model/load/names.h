/* What publishers' names for files and folders tell. No key in the files states the release. */
#ifndef RQ_MODEL_LOAD_NAMES_H
#define RQ_MODEL_LOAD_NAMES_H

#include "backend/network.h"

/* Whether `text` fits a shell pattern, in any letter case. */
bool rq_name_matches(const char *pattern, const char *text);

/* The length of a GGUF's name or path, less its part number and its extension. */
int rq_gguf_stem_length(const char *name);
/* False for the second and later parts of a split GGUF. */
bool rq_starts_gguf(const char *name);
/* Whether a file of that name is a GGUF model or its first part, and not one of the drafters,
 * importance matrices, vision encoders and slices of layers that lie beside one. */
bool rq_starts_gguf_model(const char *name);
/* Whether the name suggests a file of Engram's tables. */
bool rq_names_tables(const char *name);
/* The kind of drafter that a GGUF of that name would hold. */
rq_drafter_kind rq_drafter_kind_of_file(const char *name);

/* Releases after the preview are named by month and day. These give 731 for 0731, or 0 for none. */

/* The last such word in a file's name. */
int rq_date_of_file(const char *name);
/* Folders and runs are often named by date too, so here it must follow Flash, Pro or V4. */
int rq_date_of_title(const char *text);
/* That of a GGUF's name or, failing that, of the folders that hold it. */
int rq_date_of_path(const char *path);

/* Whether the names say that the two GGUFs are of different models or releases. DeepSeek's own name
 * with no date means the preview, unless `model_is_later`. */
bool rq_names_disagree(const char *model_path, bool model_is_later, const char *drafter_path);

#endif
