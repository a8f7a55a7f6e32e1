/* Reading a request's tools, and its choice among them. The model is shown each as a function. */
#ifndef RQ_SERVER_API_TOOLS_H
#define RQ_SERVER_API_TOOLS_H

#include "server/api/request.h"

/* `function` has "name", and maybe "parameters". A tool that is declared twice is shown once. */
void api_add_tool(api_request *r, json_object *function, bool strict, api_tool_origin origin);
/* The same for a tool in another form: shows the model its name, description and `parameters`, or
 * the one argument of a free-text tool. `preface`, which may be empty, opens the description. */
void api_add_flat_tool(api_request *r, json_object *tool, json_object *parameters,
                       api_tool_origin origin, rq_string preface);
/* Notes a tool that only the provider's servers could run, which the model is not shown. */
void api_drop_tool(api_request *r, json_object *tool);
/* The name that the model sees. */
rq_string api_flat_name(api_request *r, rq_string group, rq_string name);
/* After the last tool. */
void api_read_tool_choice(api_request *r);

/* The arguments of a call that gave a free-text tool `input`. */
rq_string api_free_text_arguments(api_request *r, json_object *input);
/* The other way: appends the input as a JSON string, which is empty until `arguments` are whole. */
void api_write_free_text(rq_buffer *out, rq_string arguments);

#endif
