/* The strings of DeepSeek's chat formats, from its encoders and deepseek-recipe (MIT).
 * The model was trained on these exact bytes: the bars are U+FF5C and the low marks U+2581. */
#ifndef RQ_FORMAT_CHAT_LITERALS_H
#define RQ_FORMAT_CHAT_LITERALS_H

#define RQ_BOS "<｜begin▁of▁sentence｜>"
#define RQ_EOS "<｜end▁of▁sentence｜>"
#define RQ_PAD "<｜▁pad▁｜>"
#define RQ_SYSTEM "<｜System｜>"
#define RQ_USER "<｜User｜>"
#define RQ_ASSISTANT "<｜Assistant｜>"
#define RQ_LATEST_REMINDER "<｜latest_reminder｜>"
#define RQ_THINK_OPEN "<think>"
#define RQ_THINK_CLOSE "</think>"
#define RQ_DSML "｜DSML｜"

/* How the opening tags of a call and of a parameter go on, around the name. */
#define RQ_NAME_OPEN " name=\""
#define RQ_INVOKE_NAME_END "\">\n"
#define RQ_PARAM_STRING "\" string=\"true\">"
#define RQ_PARAM_JSON "\" string=\"false\">"

#define RQ_RESULT_OPEN "<tool_result>"
#define RQ_RESULT_CLOSE "</tool_result>"
#define RQ_LATE_SYSTEM_OPEN "<system-reminder>\n"
#define RQ_LATE_SYSTEM_CLOSE "\n</system-reminder>"
#define RQ_UNSUPPORTED_IMAGE "[Unsupported Image]"

#define RQ_EFFORT_OPEN "Reasoning Effort: "
#define RQ_EFFORT_CLOSE " (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
#define RQ_EFFORT_ABSOLUTE                                                                         \
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"                            \
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to "     \
    "resolve the root cause, rigorously stress-testing your logic against all potential paths, "   \
    "edge cases, and adversarial scenarios.\n"                                                     \
    "Explicitly write out your entire deliberation process, documenting every intermediate step, " \
    "considered alternative, and rejected hypothesis to ensure absolutely no assumption is left "  \
    "unchecked.\n\n"
#define RQ_EFFORT_BEYOND                                                                           \
    "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"           \
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: "      \
    "exhaustively decompose the problem into its most fundamental components, trace every causal " \
    "chain to its root, and resolve the underlying cause rather than any surface symptom.\n"       \
    "Do not stop reasoning until you have independently verified the solution from multiple "      \
    "angles and are certain that no assumption remains unchecked and no error remains "            \
    "undiscovered.\n\n"

#define RQ_TOOLS_HEAD(calls, invoke, parameter)                                                    \
    "## Tools\n\n"                                                                                 \
    "You have access to a set of tools to help answer the user's question. You can invoke tools "  \
    "by writing a \"<｜DSML｜" calls ">\" block like the following:\n\n"                           \
    "<｜DSML｜" calls ">\n"                                                                        \
    "<｜DSML｜" invoke " name=\"$TOOL_NAME\">\n"                                                   \
    "<｜DSML｜" parameter " name=\"$PARAMETER_NAME\" "                                             \
    "string=\"true|false\">$PARAMETER_VALUE</｜DSML｜" parameter ">\n"                             \
    "...\n"                                                                                        \
    "</｜DSML｜" invoke ">\n"                                                                      \
    "<｜DSML｜" invoke " name=\"$TOOL_NAME2\">\n"                                                  \
    "...\n"                                                                                        \
    "</｜DSML｜" invoke ">\n"                                                                      \
    "</｜DSML｜" calls ">\n\n"                                                                     \
    "String parameters should be specified as is and set `string=\"true\"`. For all other types "  \
    "(numbers, booleans, arrays, objects), pass the value in JSON format and set "                 \
    "`string=\"false\"`.\n\n"                                                                      \
    "If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning " \
    "inside <think>...</think> BEFORE any tool calls or final response.\n\n"                       \
    "Otherwise, output directly after </think> with tool calls or final response.\n\n"             \
    "### Available Tool Schemas\n\n"
#define RQ_TOOLS_TAIL                                                                              \
    "\n\n"                                                                                         \
    "You MUST strictly follow the above defined tool name and parameter schemas to invoke tool "   \
    "calls.\n"
#define RQ_TOOLS_UPDATE_HEAD "\n\n### Updated Tool Schemas\n\n"

#define RQ_FORMAT_SCHEMA_HEAD                                                                      \
    "## Response Format:\n\n"                                                                      \
    "You MUST strictly adhere to the following schema to reply:\n"
#define RQ_FORMAT_OBJECT_TEXT                                                                      \
    "You are a helpful assistant designed to output JSON.\n"                                       \
    "## Response Format:\n\n"                                                                      \
    "Reply with JSON object ONLY."

#endif
