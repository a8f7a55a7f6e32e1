#include "text/grammar/keywords.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#include "text/json_text.h"

enum {
    ANY = RQ_SCHEMA_ANY,
    BOOLEAN = RQ_SCHEMA_BOOLEAN,
    INTEGER = RQ_SCHEMA_INTEGER,
    NUMBER = RQ_SCHEMA_NUMBER,
    STRING = RQ_SCHEMA_STRING,
    ARRAY = RQ_SCHEMA_ARRAY,
    OBJECT = RQ_SCHEMA_OBJECT,
    SCHEMA = OBJECT | BOOLEAN,
    REFUSED = 0,
};

/* Every keyword that restricts values, sorted. As the standard says, any other is an annotation. */
static const struct keyword {
    const char *name;
    unsigned takes; /* the types that its own value may have */
    unsigned about; /* the types that it restricts, unless that is all of them */
} KEYWORDS[] = {
    {"$dynamicRef", REFUSED, 0},
    {"$recursiveRef", REFUSED, 0},
    {"$ref", STRING, 0},
    {"additionalItems", SCHEMA, ARRAY},
    {"additionalProperties", SCHEMA, OBJECT},
    {"allOf", ARRAY, 0},
    {"anyOf", ARRAY, 0},
    {"const", ANY, 0},
    {"contains", SCHEMA, ARRAY},
    {"dependencies", OBJECT, OBJECT},
    {"dependentRequired", OBJECT, OBJECT},
    {"dependentSchemas", OBJECT, OBJECT},
    {"enum", ARRAY, 0},
    {"exclusiveMaximum", NUMBER | BOOLEAN, NUMBER},
    {"exclusiveMinimum", NUMBER | BOOLEAN, NUMBER},
    {"format", STRING, STRING},
    {"if", SCHEMA, 0},
    {"items", SCHEMA | ARRAY, ARRAY},
    {"maxContains", REFUSED, ARRAY},
    {"maxItems", INTEGER, ARRAY},
    {"maxLength", INTEGER, STRING},
    {"maxProperties", INTEGER, OBJECT},
    {"maximum", NUMBER, NUMBER},
    {"minContains", INTEGER, ARRAY},
    {"minItems", INTEGER, ARRAY},
    {"minLength", INTEGER, STRING},
    {"minProperties", INTEGER, OBJECT},
    {"minimum", NUMBER, NUMBER},
    {"multipleOf", NUMBER, NUMBER},
    {"not", SCHEMA, 0},
    {"oneOf", ARRAY, 0},
    {"pattern", STRING, STRING},
    {"patternProperties", OBJECT, OBJECT},
    {"prefixItems", ARRAY, ARRAY},
    {"properties", OBJECT, OBJECT},
    {"propertyNames", SCHEMA, OBJECT},
    {"required", ARRAY, OBJECT},
    {"type", STRING | ARRAY, 0},
    {"unevaluatedItems", REFUSED, ARRAY},
    {"unevaluatedProperties", REFUSED, OBJECT},
    {"uniqueItems", BOOLEAN, ARRAY},
};

const char *const RQ_SCHEMA_BOUNDS[] = {"minimum", "maximum", "exclusiveMinimum",
                                        "exclusiveMaximum"};
const char *const RQ_SCHEMA_DEPENDENCIES[] = {"dependencies", "dependentRequired",
                                              "dependentSchemas"};
const rq_interval RQ_ALL_NUMBERS = {{.value = -INFINITY}, {.value = INFINITY}};

static int compare_with_keyword(const void *name, const void *keyword)
{
    return strcmp(name, ((const struct keyword *)keyword)->name);
}

static const struct keyword *find_keyword(const char *name)
{
    return bsearch(name, KEYWORDS, RQ_COUNT(KEYWORDS), sizeof *KEYWORDS, compare_with_keyword);
}

const struct lh_entry *rq_schema_first_member(json_object *object)
{
    return json_object_is_type(object, json_type_object) ? json_object_get_object(object)->head
                                                         : NULL;
}

bool rq_schema_has(json_object *schema, const char *keyword)
{
    return json_object_object_get_ex(schema, keyword, NULL);
}

bool rq_schema_is_false(json_object *schema)
{
    return json_object_is_type(schema, json_type_boolean) && !json_object_get_boolean(schema);
}

int rq_schema_restrictions(json_object *schema)
{
    int count = rq_schema_is_false(schema);
    RQ_EACH_MEMBER (entry, schema)
        count += find_keyword(lh_entry_k(entry)) != NULL;
    return count;
}

bool rq_schema_is_about(json_object *schema, unsigned types)
{
    RQ_EACH_MEMBER (entry, schema) {
        const struct keyword *keyword = find_keyword(lh_entry_k(entry));
        if (keyword && keyword->about & types)
            return true;
    }
    return false;
}

unsigned rq_schema_type_of(json_object *value)
{
    static const unsigned TYPES[] = {
        [json_type_null] = RQ_SCHEMA_NULL, [json_type_boolean] = BOOLEAN,
        [json_type_int] = INTEGER,         [json_type_double] = RQ_SCHEMA_FRACTION,
        [json_type_string] = STRING,       [json_type_array] = ARRAY,
        [json_type_object] = OBJECT};
    double number;
    const bool whole = rq_json_big_integer(&(size_t){0}, value) ||
                       (rq_json_to_number(&number, value) && number == floor(number));
    return whole ? INTEGER : TYPES[json_object_get_type(value)];
}

static unsigned named_type(json_object *name)
{
    static const struct {
        const char *name;
        unsigned types;
    } NAMES[] = {{"null", RQ_SCHEMA_NULL}, {"boolean", BOOLEAN}, {"integer", INTEGER},
                 {"number", NUMBER},       {"string", STRING},   {"array", ARRAY},
                 {"object", OBJECT}};
    for (size_t i = 0; i < RQ_COUNT(NAMES); i++)
        if (rq_string_is(rq_json_bytes(name), NAMES[i].name))
            return NAMES[i].types;
    return 0;
}

/* 0 if `type` is malformed. */
static unsigned named_types(json_object *type)
{
    unsigned types = named_type(type);
    for (size_t i = 0; i < rq_json_length(type); i++) {
        const unsigned one = named_type(json_object_array_get_idx(type, i));
        if (!one)
            return 0;
        types |= one;
    }
    return types;
}

unsigned rq_schema_types(json_object *schema)
{
    const unsigned types = named_types(rq_json_get(schema, "type"));
    return rq_schema_is_false(schema) ? 0 : types ? types : ANY;
}

rq_status rq_schema_refuse(const char *keyword, const char *when, rq_error *err)
{
    return rq_fail(
        err, RQ_ERR_UNSUPPORTED,
        "the schema keyword \"%s\" cannot be enforced%s%s; remove it, and check it on the client",
        keyword, *when ? " " : "", when);
}

static bool is_well_formed(const struct keyword *keyword, json_object *value)
{
    const unsigned type = rq_schema_type_of(value);
    double number = 1;
    if (!(keyword->takes & type) || (type & NUMBER && !rq_json_to_number(&number, value)))
        return false;
    for (size_t i = 0; !strcmp(keyword->name, "required") && i < rq_json_length(value); i++)
        if (rq_schema_type_of(json_object_array_get_idx(value, i)) != STRING)
            return false;
    return !strcmp(keyword->name, "type") ? named_types(value) != 0
                                          : strcmp(keyword->name, "multipleOf") != 0 || number > 0;
}

rq_status rq_schema_check(json_object *schema, rq_error *err)
{
    if (schema && !(rq_schema_type_of(schema) & SCHEMA))
        return rq_fail(err, RQ_ERR_ARGUMENT, "a schema must be an object, true or false");
    RQ_EACH_MEMBER (entry, schema) {
        const struct keyword *keyword = find_keyword(lh_entry_k(entry));
        if (keyword && keyword->takes == REFUSED)
            return rq_schema_refuse(keyword->name, "", err);
        if (keyword && !is_well_formed(keyword, lh_entry_v(entry)))
            return rq_fail(err, RQ_ERR_ARGUMENT,
                           "the schema keyword \"%s\" has a value that JSON Schema does not allow",
                           keyword->name);
    }
    if (rq_schema_has(schema, "prefixItems") && rq_json_member(schema, "items", json_type_array))
        return rq_schema_refuse("prefixItems", "beside a list in \"items\"", err);
    return RQ_OK;
}

rq_bound rq_schema_bound(json_object *number)
{
    rq_bound bound = {.value = json_object_get_double(number)};
    bound.digits.data = rq_json_big_integer(&bound.digits.size, number);
    if (bound.digits.data)
        rq_string_take(&bound.digits, "-");
    else
        bound.digits.size = 0;
    if (json_object_is_type(number, json_type_int))
        bound.value = bound.value < 0 ? (long double)json_object_get_int64(number)
                                      : (long double)json_object_get_uint64(number);
    return bound;
}

bool rq_schema_same_value(json_object *a, json_object *b)
{
    const unsigned type = rq_schema_type_of(a);
    if (type != rq_schema_type_of(b))
        return false;
    if (type & NUMBER)
        return !rq_bound_compare(rq_schema_bound(a), rq_schema_bound(b));
    if (!(type & (ARRAY | OBJECT)))
        return json_object_equal(a, b);
    bool same = type == ARRAY ? rq_json_length(a) == rq_json_length(b)
                              : json_object_object_length(a) == json_object_object_length(b);
    for (size_t i = 0; same && i < rq_json_length(a); i++)
        same =
            rq_schema_same_value(json_object_array_get_idx(a, i), json_object_array_get_idx(b, i));
    RQ_EACH_MEMBER (entry, a)
        same = same && rq_schema_has(b, lh_entry_k(entry)) &&
               rq_schema_same_value(lh_entry_v(entry), rq_json_get(b, lh_entry_k(entry)));
    return same;
}

void rq_schema_narrow_limits(rq_limits *limits, json_object *schema, const char *keyword,
                             bool broken)
{
    double count;
    if (!rq_json_to_number(&count, rq_json_get(schema, keyword)))
        return;
    const bool lower = !strncmp(keyword, "min", 3) != broken;
    count = fmax(-1, fmin(count + (!broken ? 0 : lower ? 1 : -1), RQ_UNLIMITED));
    if (lower)
        limits->min = RQ_MAX(limits->min, (int32_t)count);
    else
        limits->max = RQ_MIN(limits->max, (int32_t)count);
}

/* In draft 4, "exclusiveMinimum" is a flag on "minimum". */
void rq_schema_narrow_interval(rq_interval *interval, json_object *schema, const char *keyword,
                               bool broken)
{
    json_object *number = rq_json_get(schema, keyword);
    if (!rq_json_to_number(&(double){0}, number))
        return;
    const bool minimum = strstr(keyword, "inimum") != NULL, lower = minimum != broken;
    bool exclusive = *keyword == 'e';
    rq_json_to_bool(&exclusive,
                    rq_json_get(schema, minimum ? "exclusiveMinimum" : "exclusiveMaximum"));
    rq_bound bound = rq_schema_bound(number), *end = lower ? &interval->least : &interval->most;
    bound.exclusive = exclusive != broken;
    const int inwards = rq_bound_compare(bound, *end) * (lower ? 1 : -1);
    if (inwards > 0 || (!inwards && bound.exclusive))
        *end = bound;
}

ptrdiff_t rq_schema_constants(json_object *schema)
{
    json_object *list = rq_json_member(schema, "enum", json_type_array);
    return rq_schema_has(schema, "const") ? 1 : list ? (ptrdiff_t)rq_json_length(list) : -1;
}

json_object *rq_schema_constant(json_object *schema, size_t index)
{
    return rq_schema_has(schema, "const")
               ? rq_json_get(schema, "const")
               : json_object_array_get_idx(rq_json_get(schema, "enum"), index);
}

static json_object *leading_items(json_object *schema)
{
    json_object *old_style = rq_json_member(schema, "items", json_type_array);
    return old_style ? old_style : rq_json_get(schema, "prefixItems");
}

size_t rq_schema_leading_items(json_object *schema)
{
    return rq_json_length(leading_items(schema));
}

json_object *rq_schema_item(json_object *schema, size_t index)
{
    if (index < rq_schema_leading_items(schema))
        return json_object_array_get_idx(leading_items(schema), index);
    return rq_json_get(schema, rq_json_member(schema, "items", json_type_array) ? "additionalItems"
                                                                                : "items");
}

/* A reference is a URI, so it may have escapes such as %20. */
rq_status rq_schema_resolve(json_object **out, json_object *root, const char *reference,
                            rq_error *err)
{
    rq_buffer pointer = {0};
    for (const char *at = reference; *at; at++) {
        char byte = *at;
        if (byte == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            byte = (char)strtol((char[]){at[1], at[2], 0}, NULL, 16);
            at += 2;
        }
        rq_buffer_append(&pointer, &byte, 1);
    }
    *out = NULL;
    const bool found = *reference == '#' && !pointer.failed &&
                       (json_pointer_get(root, pointer.data + 1, out) == 0 ||
                        json_pointer_get(root, reference + 1, out) == 0);
    rq_buffer_free(&pointer);
    if (found && *out)
        return RQ_OK;
    *out = NULL;
    return rq_fail(
        err, RQ_ERR_ARGUMENT,
        "the \"$ref\" %.200s leads nowhere in this schema; put what it means under \"$defs\"",
        reference);
}
