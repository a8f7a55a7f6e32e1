/* Tool calls as the model writes them, for tests. */
#ifndef RQ_TESTS_MARKUP_H
#define RQ_TESTS_MARKUP_H

#include "format/chat_literals.h"

/* In V4's spelling. */
#define RQ_CALLS_OPEN "\n\n<｜DSML｜tool_calls>\n"
#define RQ_CALLS_CLOSE "</｜DSML｜tool_calls>"
#define RQ_INVOKE_OPEN "<｜DSML｜invoke name=\""
#define RQ_INVOKE_CLOSE "\n</｜DSML｜invoke>\n"
#define RQ_PARAM_OPEN "<｜DSML｜parameter name=\""
#define RQ_PARAM_CLOSE "</｜DSML｜parameter>"
#define TOOLS_HEAD RQ_TOOLS_HEAD("tool_calls", "invoke", "parameter")

#define INVOKE(name) RQ_INVOKE_OPEN name RQ_INVOKE_NAME_END
#define TEXT_PARAM(key, value) RQ_PARAM_OPEN key RQ_PARAM_STRING value RQ_PARAM_CLOSE
#define JSON_PARAM(key, value) RQ_PARAM_OPEN key RQ_PARAM_JSON value RQ_PARAM_CLOSE
#define CALL(name, params) INVOKE(name) params RQ_INVOKE_CLOSE
#define CALLS(calls) RQ_CALLS_OPEN calls RQ_CALLS_CLOSE

#endif
