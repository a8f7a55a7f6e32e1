/* Tool calls as the model writes them, for tests. */
#ifndef RQ_TESTS_MARKUP_H
#define RQ_TESTS_MARKUP_H

#include "text/chat/literals.h"

#define INVOKE(name) RQ_INVOKE_OPEN name RQ_INVOKE_NAME_END
#define TEXT_PARAM(key, value) RQ_PARAM_OPEN key RQ_PARAM_STRING value RQ_PARAM_CLOSE
#define JSON_PARAM(key, value) RQ_PARAM_OPEN key RQ_PARAM_JSON value RQ_PARAM_CLOSE
#define CALL(name, params) INVOKE(name) params RQ_INVOKE_CLOSE
#define CALLS(calls) RQ_CALLS_OPEN calls RQ_CALLS_CLOSE

#endif
