#include "text/grammar/keywords.h"

#include <math.h>

#include "text/json_text.h"

enum {
    NUMBER = RQ_SCHEMA_INTEGER | RQ_SCHEMA_FRACTION,
    SCHEMA = RQ_SCHEMA_OBJECT | RQ_SCHEMA_BOOLEAN,
    REFUSED = 0,
    MAX_TYPE_NAMES = 7,
};

/* Every keyword that restricts values, with the types that its own value may have. As the standard
 * says, any other is an annotation. */
static const struct keyword {
    const char *name;
    unsigned types;
} KEYWORDS[] = {
    {"type", RQ_SCHEMA_STRING | RQ_SCHEMA_ARRAY},
    {"enum", RQ_SCHEMA_ARRAY},
    {"const", RQ_SCHEMA_ANY},
    {"$ref", RQ_SCHEMA_STRING},
    {"anyOf", RQ_SCHEMA_ARRAY},
    {"oneOf", RQ_SCHEMA_ARRAY},
    {"allOf", RQ_SCHEMA_ARRAY},
    {"minimum", NUMBER},
    {"maximum", NUMBER},
    {"exclusiveMinimum", NUMBER},
    {"exclusiveMaximum", NUMBER},
    {"minLength", RQ_SCHEMA_INTEGER},
    {"maxLength", RQ_SCHEMA_INTEGER},
    {"pattern", RQ_SCHEMA_STRING},
    {"format", RQ_SCHEMA_STRING},
    {"items", SCHEMA | RQ_SCHEMA_ARRAY},
    {"prefixItems", RQ_SCHEMA_ARRAY},
    {"additionalItems", SCHEMA},
    {"minItems", RQ_SCHEMA_INTEGER},
    {"maxItems", RQ_SCHEMA_INTEGER},
    {"properties", RQ_SCHEMA_OBJECT},
    {"required", RQ_SCHEMA_ARRAY},
    {"additionalProperties", SCHEMA},
    {"propertyNames", SCHEMA},
    {"multipleOf", REFUSED},
    {"uniqueItems", REFUSED},
    {"contains", REFUSED},
    {"unevaluatedItems", REFUSED},
    {"minProperties", REFUSED},
    {"maxProperties", REFUSED},
    {"patternProperties", REFUSED},
    {"unevaluatedProperties", REFUSED},
    {"dependencies", REFUSED},
    {"dependentRequired", REFUSED},
    {"dependentSchemas", REFUSED},
    {"not", REFUSED},
    {"if", REFUSED},
    {"$dynamicRef", REFUSED},
    {"$recursiveRef", REFUSED},
};

#define DAY_OF_YEAR                                                                                \
    "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define LEAP_DAY "([1-9]\\d(0[48]|[2468][048]|[13579][26])|2000)-02-29"
#define DATE "([1-9]\\d{3}-" DAY_OF_YEAR "|" LEAP_DAY ")"
#define MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME MINUTE ":[0-5]\\d(\\.\\d{1,6})?(Z|[+-]" MINUTE ")"
#define HOST "([a-z\\d]+(-[a-z\\d]+)*\\.)+[a-z]{2,}"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"

/* Each matches the usual ways to write its format, and nothing that is not one. */
static const struct {
    const char *name, *pattern;
} FORMATS[] = {
    {"date", "^" DATE "$"},
    {"time", "^" TIME "$"},
    {"date-time", "^" DATE "T" TIME "$"},
    {"uuid", "^[\\da-f]{8}(-[\\da-f]{4}){3}-[\\da-f]{12}$"},
    {"email", "^[\\w+-]+(\\.[\\w+-]+)*@" HOST "$"},
    {"hostname", "^" HOST "$"},
    {"ipv4", "^" OCTET "(\\." OCTET "){3}$"},
    {"uri", "^[a-z]+://[a-z\\d]+([.-][a-z\\d]+)*(:\\d{1,4})?([/?]([\\w.~!$&'()*+,;=:@/"
            "?-]|%[\\dA-F]{2})*)?(#[\\w./-]*)?$"},
};

static const char *format_pattern(const char *format)
{
    for (size_t i = 0; i < RQ_COUNT(FORMATS); i++)
        if (!strcmp(format, FORMATS[i].name))
            return FORMATS[i].pattern;
    return NULL;
}

static const struct keyword *find_keyword(const char *name)
{
    for (size_t i = 0; i < RQ_COUNT(KEYWORDS); i++)
        if (!strcmp(name, KEYWORDS[i].name))
            return &KEYWORDS[i];
    return NULL;
}

static bool has(json_object *schema, const char *keyword)
{
    return json_object_object_get_ex(schema, keyword, NULL);
}

unsigned rq_schema_type_of(json_object *value)
{
    static const unsigned TYPES[] = {
        [json_type_null] = RQ_SCHEMA_NULL,     [json_type_boolean] = RQ_SCHEMA_BOOLEAN,
        [json_type_int] = RQ_SCHEMA_INTEGER,   [json_type_double] = RQ_SCHEMA_FRACTION,
        [json_type_string] = RQ_SCHEMA_STRING, [json_type_array] = RQ_SCHEMA_ARRAY,
        [json_type_object] = RQ_SCHEMA_OBJECT};
    int64_t whole;
    return rq_json_to_integer(&whole, value) ? RQ_SCHEMA_INTEGER
                                             : TYPES[json_object_get_type(value)];
}

static unsigned named_type(json_object *name)
{
    static const struct keyword NAMES[] = {
        {"null", RQ_SCHEMA_NULL},    {"boolean", RQ_SCHEMA_BOOLEAN}, {"integer", RQ_SCHEMA_INTEGER},
        {"number", NUMBER},          {"string", RQ_SCHEMA_STRING},   {"array", RQ_SCHEMA_ARRAY},
        {"object", RQ_SCHEMA_OBJECT}};
    for (size_t i = 0; i < RQ_COUNT(NAMES); i++)
        if (rq_string_is(rq_json_bytes(name), NAMES[i].name))
            return NAMES[i].types;
    return 0;
}

unsigned rq_schema_types(json_object *schema)
{
    json_object *type = rq_json_get(schema, "type");
    unsigned types = type ? named_type(type) : RQ_SCHEMA_ANY;
    for (size_t i = 0; i < RQ_MIN(rq_json_length(type), MAX_TYPE_NAMES); i++)
        types |= named_type(json_object_array_get_idx(type, i));
    return types;
}

rq_status rq_schema_refuse(const char *keyword, const char *when, rq_error *err)
{
    return rq_fail(
        err, RQ_ERR_UNSUPPORTED,
        "the schema keyword \"%s\" cannot be enforced%s%s; remove it, and check it on the client",
        keyword, *when ? " " : "", when);
}

rq_status rq_schema_check(json_object *schema, rq_error *err)
{
    if (!json_object_is_type(schema, json_type_object))
        return rq_fail(err, RQ_ERR_ARGUMENT, "a schema must be an object, true or false");
    json_object_object_foreach(schema, name, value)
    {
        const struct keyword *keyword = find_keyword(name);
        const unsigned type = rq_schema_type_of(value);
        const bool off = type == RQ_SCHEMA_BOOLEAN && !json_object_get_boolean(value);
        if (!keyword || (off && !strcmp(name, "uniqueItems")))
            continue;
        if (keyword->types == REFUSED)
            return rq_schema_refuse(name, "", err);
        const bool finite = !(type & NUMBER) || rq_json_to_number(&(double){0}, value);
        if (!(keyword->types & type) || !finite ||
            (!strcmp(name, "type") && !rq_schema_types(schema)))
            return rq_fail(err, RQ_ERR_ARGUMENT,
                           "the schema keyword \"%s\" has a value that JSON Schema does not allow",
                           name);
    }
    const bool of_string = has(schema, "format") && (rq_schema_types(schema) & RQ_SCHEMA_STRING);
    if (of_string && !rq_schema_pattern(schema).data)
        return rq_schema_refuse(
            "format", "unless it is date, time, date-time, uuid, email, hostname, ipv4 or uri",
            err);
    return RQ_OK;
}

const char *rq_schema_restriction(json_object *schema, const char *ignored)
{
    for (size_t i = 0; i < RQ_COUNT(KEYWORDS); i++) {
        const char *name = KEYWORDS[i].name;
        const char *listed = has(schema, name) ? strstr(ignored, name) : NULL;
        if (has(schema, name) && !(listed && listed[-1] == ' ' && listed[strlen(name)] == ' '))
            return name;
    }
    return NULL;
}

rq_limits rq_schema_limits(json_object *schema, const char *min_keyword, const char *max_keyword)
{
    int64_t min = 0, max = RQ_UNLIMITED;
    rq_json_to_integer(&min, rq_json_get(schema, min_keyword));
    rq_json_to_integer(&max, rq_json_get(schema, max_keyword));
    return (rq_limits){(int32_t)RQ_MAX(0, RQ_MIN(min, RQ_UNLIMITED)),
                       (int32_t)RQ_MAX(-1, RQ_MIN(max, RQ_UNLIMITED))};
}

static long double exact_value(json_object *number, long double absent)
{
    if (json_object_is_type(number, json_type_double))
        return json_object_get_double(number);
    if (!json_object_is_type(number, json_type_int))
        return absent;
    const int64_t value = json_object_get_int64(number);
    return value < 0 ? (long double)value : (long double)json_object_get_uint64(number);
}

/* The least value that a lower bound allows. Upper bounds come here negated. */
static long double least_allowed(long double inclusive, long double exclusive, bool integer)
{
    if (isinf(exclusive) || exclusive < inclusive)
        return inclusive;
    if (integer && floorl(exclusive) + 1 > exclusive)
        return floorl(exclusive) + 1;
    return nextafter((double)exclusive, INFINITY);
}

rq_interval rq_schema_interval(json_object *schema, bool integer)
{
    return (rq_interval){
        least_allowed(exact_value(rq_json_get(schema, "minimum"), -INFINITY),
                      exact_value(rq_json_get(schema, "exclusiveMinimum"), -INFINITY), integer),
        -least_allowed(-exact_value(rq_json_get(schema, "maximum"), INFINITY),
                       -exact_value(rq_json_get(schema, "exclusiveMaximum"), INFINITY), integer)};
}

/* Zod writes both keywords for one rule, the pattern being the exact one. */
rq_string rq_schema_pattern(json_object *schema)
{
    if (has(schema, "pattern"))
        return rq_json_bytes(rq_json_get(schema, "pattern"));
    const char *pattern = format_pattern(rq_json_text(schema, "format", ""));
    return pattern ? rq_string_of(pattern) : (rq_string){0};
}

ptrdiff_t rq_schema_constants(json_object *schema)
{
    return has(schema, "const")  ? 1
           : has(schema, "enum") ? (ptrdiff_t)rq_json_length(rq_json_get(schema, "enum"))
                                 : -1;
}

json_object *rq_schema_constant(json_object *schema, size_t index)
{
    return has(schema, "const") ? rq_json_get(schema, "const")
                                : json_object_array_get_idx(rq_json_get(schema, "enum"), index);
}

rq_status rq_schema_resolve(json_object **out, json_object *root, const char *reference,
                            rq_error *err)
{
    *out = NULL;
    if (*reference == '#' && json_pointer_get(root, reference + 1, out) == 0 && *out)
        return RQ_OK;
    return rq_fail(
        err, RQ_ERR_ARGUMENT,
        "the \"$ref\" %.200s leads nowhere in this schema; put what it means under \"$defs\"",
        reference);
}

static bool is_same_scalar(json_object *a, json_object *b)
{
    return !(rq_schema_type_of(a) & (RQ_SCHEMA_ARRAY | RQ_SCHEMA_OBJECT)) &&
           json_object_equal(a, b);
}

/* Whether `a` leaves the rest to a keyword whose meaning `b` would change by listing more. */
static bool changes_the_rest(json_object *a, json_object *b)
{
    return (has(a, "additionalProperties") && has(b, "properties")) ||
           (has(a, "items") && has(b, "prefixItems"));
}

rq_status rq_schema_merge(json_object **out, json_object *whole, const char *except,
                          json_object *part, rq_error *err)
{
    static const char WHEN[] = "where both sides restrict the same thing";
    if (changes_the_rest(whole, part) || changes_the_rest(part, whole))
        return rq_schema_refuse(except, WHEN, err);
    json_object *merged = *out = json_object_new_object();
    if (!merged)
        return rq_fail_memory(err);
    rq_status status = RQ_OK;
    for (size_t i = 0; i < RQ_COUNT(KEYWORDS) && status == RQ_OK; i++) {
        const char *name = KEYWORDS[i].name;
        const bool outer = has(whole, name) && strcmp(name, except) != 0;
        json_object *value = rq_json_get(outer ? whole : part, name);
        if (outer && has(part, name) && !is_same_scalar(value, rq_json_get(part, name)))
            status = rq_schema_refuse(except, WHEN, err);
        else if ((outer || has(part, name)) &&
                 json_object_object_add(merged, name, json_object_get(value)) != 0)
            status = rq_fail_memory(err);
    }
    if (status != RQ_OK)
        json_object_put(merged);
    return status;
}

static json_object *referent(json_object *schema, json_object *root)
{
    json_object *target;
    return rq_schema_resolve(&target, root, rq_json_text(schema, "$ref", ""), NULL) == RQ_OK
               ? target
               : schema;
}

static bool same_value(json_object *a, json_object *b)
{
    double x, y;
    return rq_json_to_number(&x, a) && rq_json_to_number(&y, b) ? x == y : json_object_equal(a, b);
}

static bool values_differ(json_object *a, json_object *b, size_t *work)
{
    enum { MAX_COMPARISONS = 1 << 16 };
    const ptrdiff_t a_count = rq_schema_constants(a), b_count = rq_schema_constants(b);
    if (!(rq_schema_types(a) & rq_schema_types(b)))
        return true;
    if (a_count < 0 || b_count < 0 || a_count * b_count > MAX_COMPARISONS)
        return false;
    *work += (size_t)(a_count * b_count);
    for (ptrdiff_t i = 0; i < a_count * b_count; i++)
        if (same_value(rq_schema_constant(a, (size_t)(i / b_count)),
                       rq_schema_constant(b, (size_t)(i % b_count))))
            return false;
    return true;
}

/* Different types, different constants, or objects that differ so in a property which is always
 * written: a discriminated union. */
bool rq_schema_disjoint(json_object *a, json_object *b, json_object *root, size_t *work)
{
    a = referent(a, root);
    b = referent(b, root);
    ++*work;
    if (values_differ(a, b, work))
        return true;
    json_object *required = rq_json_get(a, "required");
    for (size_t i = 0; rq_schema_types(a) == RQ_SCHEMA_OBJECT && i < rq_json_length(required) &&
                       *work < RQ_SCHEMA_MAX_WORK;
         i++, ++*work) {
        const char *name = rq_json_bytes(json_object_array_get_idx(required, i)).data;
        if (values_differ(referent(rq_json_get(rq_json_get(a, "properties"), name), root),
                          referent(rq_json_get(rq_json_get(b, "properties"), name), root), work))
            return true;
    }
    return false;
}
