#include "text/chat/arguments.h"

#include "base/json.h"
#include "text/json_text.h"

enum { VALUE_DEPTH = 64 /* of JSON in a parameter */, MAX_KEY = 256 };

static json_object *property_of(json_object *schema, json_object *root, const char *key)
{
    json_object *found = rq_json_get(rq_json_get(schema, "properties"), key), *target = NULL;
    const char *reference = rq_json_text(schema, "$ref", "");
    if (!found && *reference == '#' && json_pointer_get(root, reference + 1, &target) == 0)
        found = rq_json_get(rq_json_get(target, "properties"), key);
    return found;
}

/* The schema of a parameter that the tool declares, or NULL. */
static json_object *declared(const rq_arguments *a, const char *key)
{
    static const char *const LISTS[] = {"allOf", "anyOf", "oneOf"};
    json_object *root = a->tool ? a->tool->parameters : NULL;
    json_object *found = property_of(root, root, key);
    for (size_t list = 0; list < RQ_COUNT(LISTS); list++) {
        json_object *parts = rq_json_get(root, LISTS[list]);
        for (size_t i = 0; !found && i < rq_json_length(parts); i++)
            found = property_of(json_object_array_get_idx(parts, i), root, key);
    }
    return found;
}

static bool is_free_text(const rq_arguments *a)
{
    return a->tool && a->tool->free_text;
}

void rq_arguments_begin(rq_arguments *a, const rq_tool *tool)
{
    a->tool = tool;
    a->count = 0;
    a->withheld = false;
    rq_buffer_puts(&a->json, "{");
}

static void put_key(rq_arguments *a)
{
    rq_buffer_puts(&a->json, a->count > 1 ? ", " : "");
    rq_json_quote(&a->json, is_free_text(a) ? rq_string_of(RQ_FREE_TEXT) : rq_string_in(&a->key));
    rq_buffer_puts(&a->json, ": ");
}

/* A value that claims to be JSON and is not goes out as a string, so that arguments always parse.
 */
static void put_value(rq_arguments *a)
{
    const rq_string value = rq_string_in(&a->value);
    if (!a->is_string && rq_json_is_strict(value, VALUE_DEPTH) &&
        (!is_free_text(a) || *rq_json_trimmed(value).data == '"'))
        rq_buffer_append(&a->json, value.data, value.size);
    else
        rq_json_quote(&a->json, value);
}

static void put_withheld(rq_arguments *a)
{
    if (a->withheld) {
        put_key(a);
        put_value(a);
    }
    a->withheld = false;
}

bool rq_arguments_open_value(rq_arguments *a, rq_string key, rq_string flag)
{
    if (is_free_text(a) && a->count)
        return false;
    put_withheld(a);
    rq_buffer_truncate(&a->key, 0);
    rq_buffer_truncate(&a->value, 0);
    a->passed = 0;
    rq_buffer_append(&a->key, key.data, key.size);
    json_object *schema = declared(a, rq_string_in(&a->key).data);
    const bool says_json = flag.size == strlen("false") && !strncasecmp(flag.data, "false", 5);
    const bool says_string = flag.size == strlen("true") && !strncasecmp(flag.data, "true", 4);
    a->is_string =
        says_string || (!says_json && !strcmp(rq_json_text(schema, "type", ""), "string"));
    a->withheld = !a->count++ && a->tool && !a->tool->strict && !schema &&
                  (rq_string_is(key, "arguments") || rq_string_is(key, "input"));
    if (!a->withheld) {
        put_key(a);
        rq_buffer_puts(&a->json, a->is_string ? "\"" : "");
    }
    return true;
}

static void pass_string(rq_arguments *a, size_t end)
{
    if (a->is_string && !a->withheld)
        rq_json_escape(&a->json,
                       (rq_string){rq_string_in(&a->value).data + a->passed, end - a->passed});
    a->passed = end;
}

static bool ends_line(const rq_buffer *value)
{
    return value->size && value->data[value->size - 1] == '\n';
}

/* A last line feed waits, as it may turn out to stand between two parameters. */
void rq_arguments_add(rq_arguments *a, rq_string text)
{
    rq_buffer_append(&a->value, text.data, text.size);
    pass_string(a, a->value.size - ends_line(&a->value));
}

/* XML in a value is text. But an opening tag that is never closed there, and names a parameter of
 * this tool, is a neighbour that has lost its mark. */
static bool holds_a_neighbour(const rq_arguments *a)
{
    char key[MAX_KEY + 1];
    bool open = false;
    for (rq_string rest = rq_string_in(&a->value); rest.size;) {
        if (rq_string_take(&rest, "<parameter name=\"") ||
            rq_string_take(&rest, "< parameter name=\"")) {
            size_t size = 0;
            for (; size < RQ_MIN(rest.size, MAX_KEY) && rest.data[size] != '"'; size++)
                key[size] = rest.data[size];
            key[size] = 0;
            rest = rq_string_after(rest, size);
            open |= (rq_string_take(&rest, "\">") || rq_string_take(&rest, "\" string=")) &&
                    declared(a, key);
        } else if (rq_string_take(&rest, "</parameter>") ||
                   rq_string_take(&rest, "</ parameter>")) {
            open = false;
        } else {
            rest = rq_string_after(rest, 1);
        }
    }
    return open;
}

bool rq_arguments_close_value(rq_arguments *a)
{
    if (holds_a_neighbour(a))
        return false;
    pass_string(a, a->value.size);
    if (a->is_string && !a->withheld)
        rq_buffer_puts(&a->json, "\"");
    else if (!a->withheld)
        put_value(a);
    return true;
}

/* `next` must start a line, and be another parameter of this tool. A last line with anything like a
 * tag in it may hold the closing one, damaged. */
bool rq_arguments_close_before(rq_arguments *a, rq_string next)
{
    char key[MAX_KEY + 1] = "";
    memcpy(key, next.data, next.size <= MAX_KEY ? next.size : 0);
    if (!ends_line(&a->value) || !declared(a, key) ||
        !rq_string_compare(next, rq_string_in(&a->key)))
        return false;
    rq_buffer_truncate(&a->value, a->value.size - 1);
    const rq_string value = rq_json_trimmed(rq_string_in(&a->value));
    for (size_t at = value.size; at && value.data[at - 1] != '\n'; at--)
        if (value.data[at - 1] == '<' || value.data[at - 1] == '>')
            return false;
    return rq_arguments_close_value(a);
}

static bool declares_all(const rq_arguments *a, json_object *object)
{
    json_object_object_foreach(object, key, unused)
    {
        (void)unused;
        if (!declared(a, key))
            return false;
    }
    return !is_free_text(a) || rq_json_member(object, RQ_FREE_TEXT, json_type_string);
}

/* If `text` is an object of the tool's parameters, or a JSON string that holds one, puts out its
 * members as they were written. */
static bool unwrap(rq_arguments *a, rq_string text)
{
    json_object *value = NULL;
    text = rq_json_trimmed(text);
    if (rq_json_is_strict(text, VALUE_DEPTH))
        rq_json_parse(&value, text.data, text.size, "arguments", NULL);
    bool fits = json_object_is_type(value, json_type_object) && declares_all(a, value);
    if (fits) {
        const rq_string members = rq_json_trimmed((rq_string){text.data + 1, text.size - 2});
        rq_buffer_append(&a->json, members.data, members.size);
        a->count = (size_t)json_object_object_length(value);
    } else if (json_object_is_type(value, json_type_string)) {
        fits = unwrap(a, rq_json_bytes(value));
    }
    json_object_put(value);
    a->withheld &= !fits;
    return fits;
}

bool rq_arguments_open_object(rq_arguments *a)
{
    rq_buffer_truncate(&a->value, 0);
    a->passed = 0;
    a->is_string = false;
    return !a->count;
}

bool rq_arguments_close_object(rq_arguments *a)
{
    return unwrap(a, rq_string_in(&a->value));
}

void rq_arguments_end(rq_arguments *a)
{
    if (a->withheld && !unwrap(a, rq_string_in(&a->value)))
        put_withheld(a);
    rq_buffer_puts(&a->json, is_free_text(a) && !a->count ? "\"" RQ_FREE_TEXT "\": \"\"}" : "}");
}

bool rq_arguments_failed(const rq_arguments *a)
{
    return a->json.failed || a->key.failed || a->value.failed;
}

void rq_arguments_free(rq_arguments *a)
{
    rq_buffer_free(&a->json);
    rq_buffer_free(&a->key);
    rq_buffer_free(&a->value);
}
