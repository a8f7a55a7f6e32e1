#include "text/grammar/validate.h"

#include <math.h>

#include "text/grammar/formats.h"
#include "text/json_text.h"

static rq_verdict verdict_of(bool fits)
{
    return fits ? RQ_YES : RQ_NO;
}

static rq_verdict both(rq_verdict a, rq_verdict b)
{
    return a < b ? a : b;
}

static rq_verdict either(rq_verdict a, rq_verdict b)
{
    return a > b ? a : b;
}

static rq_verdict validate_part(rq_compiler *c, json_object *part, json_object *schema)
{
    return rq_validate(c, (rq_candidate){.value = part}, schema);
}

static rq_verdict counted(json_object *schema, size_t count, const char *min, const char *max)
{
    rq_limits limits = {0, RQ_UNLIMITED};
    rq_schema_narrow_limits(&limits, schema, min, false);
    rq_schema_narrow_limits(&limits, schema, max, false);
    return verdict_of((int64_t)count >= limits.min && (int64_t)count <= limits.max);
}

static rq_verdict validate_number(json_object *value, json_object *schema)
{
    rq_interval interval = RQ_ALL_NUMBERS;
    for (size_t i = 0; i < RQ_COUNT(RQ_SCHEMA_BOUNDS); i++)
        rq_schema_narrow_interval(&interval, schema, RQ_SCHEMA_BOUNDS[i], false);
    const rq_bound number = rq_schema_bound(value);
    if (rq_bound_compare(number, interval.least) < interval.least.exclusive ||
        rq_bound_compare(interval.most, number) < interval.most.exclusive)
        return RQ_NO;
    double step;
    if (!rq_json_to_number(&step, rq_json_get(schema, "multipleOf")) || step <= 0)
        return RQ_YES;
    if (step == floor(step))
        return number.digits.size ? RQ_UNSURE : verdict_of(fmodl(number.value, step) == 0);
    const double times = (double)number.value / step;
    return times == floor(times) ? RQ_YES : fabs(times - round(times)) < 1e-9 ? RQ_UNSURE : RQ_NO;
}

static rq_verdict matches(rq_compiler *c, rq_string pattern, rq_string text)
{
    const rq_language *language = rq_compiler_pattern(c, pattern);
    return language && rq_compiler_spend(c, text.size * (1 + language->edges.size / 1024))
               ? verdict_of(rq_language_has(language, text))
               : RQ_UNSURE;
}

static rq_verdict validate_string(rq_compiler *c, rq_string text, json_object *schema)
{
    size_t length = 0;
    for (size_t i = 0; i < text.size; i++)
        length += ((uint8_t)text.data[i] & 0xC0) != 0x80;
    rq_compiler_spend(c, text.size / 32);
    rq_verdict verdict = counted(schema, length, "minLength", "maxLength");
    json_object *pattern = rq_json_member(schema, "pattern", json_type_string);
    if (pattern)
        verdict = both(verdict, matches(c, rq_json_bytes(pattern), text));
    const rq_string_format *format = rq_string_format_find(rq_json_text(schema, "format", ""));
    if (format && (length > (size_t)format->max_length ||
                   matches(c, rq_string_of(format->pattern), text) != RQ_YES))
        verdict = both(verdict, RQ_UNSURE);
    return verdict;
}

static rq_verdict validate_array(rq_compiler *c, json_object *array, json_object *schema)
{
    const size_t count = rq_json_length(array);
    json_object *contains = rq_json_get(schema, "contains");
    int64_t needed = 1, found[RQ_YES + 1] = {0};
    bool unique = false;
    rq_json_to_integer(&needed, rq_json_get(schema, "minContains"));
    rq_json_to_bool(&unique, rq_json_get(schema, "uniqueItems"));
    rq_verdict verdict = counted(schema, count, "minItems", "maxItems");
    for (size_t i = 0; i < count && rq_compiler_spend(c, unique ? i : 0); i++) {
        json_object *item = json_object_array_get_idx(array, i);
        verdict = both(verdict, validate_part(c, item, rq_schema_item(schema, i)));
        found[validate_part(c, item, contains)]++;
        for (size_t j = 0; unique && j < i; j++)
            if (rq_schema_same_value(item, json_object_array_get_idx(array, j)))
                return RQ_NO;
    }
    if (contains && found[RQ_YES] < needed)
        verdict = both(verdict, found[RQ_YES] + found[RQ_UNSURE] < needed ? RQ_NO : RQ_UNSURE);
    return verdict;
}

void rq_property_schemas(rq_buffer *out, rq_compiler *c, json_object *schema, const char *name)
{
    json_object *found;
    bool covered = json_object_object_get_ex(rq_json_get(schema, "properties"), name, &found);
    if (covered)
        rq_key_add_address(out, found);
    RQ_EACH_MEMBER (entry, rq_json_get(schema, "patternProperties")) {
        const rq_verdict verdict = matches(c, rq_string_of(lh_entry_k(entry)), rq_string_of(name));
        covered |= verdict != RQ_NO;
        if (verdict == RQ_YES)
            rq_key_add_address(out, lh_entry_v(entry));
    }
    if (!covered && (found = rq_json_get(schema, "additionalProperties")))
        rq_key_add_address(out, found);
    rq_compiler_spend(c, 2);
}

static rq_verdict has_all(json_object *object, json_object *names)
{
    for (size_t i = 0; i < rq_json_length(names); i++)
        if (!rq_schema_has(object, rq_json_bytes(json_object_array_get_idx(names, i)).data))
            return RQ_NO;
    return RQ_YES;
}

static rq_verdict validate_object(rq_compiler *c, json_object *object, json_object *schema)
{
    rq_verdict verdict = both(counted(schema, (size_t)json_object_object_length(object),
                                      "minProperties", "maxProperties"),
                              has_all(object, rq_json_get(schema, "required")));
    RQ_EACH_MEMBER (entry, object) {
        const char *name = lh_entry_k(entry);
        rq_buffer schemas = {0};
        rq_property_schemas(&schemas, c, schema, name);
        for (size_t i = 0; i < schemas.size / sizeof(json_object *); i++)
            verdict = both(verdict,
                           validate_part(c, lh_entry_v(entry), ((json_object **)schemas.data)[i]));
        rq_compiler_release(c, &schemas);
        json_object *key = json_object_new_string(name);
        verdict = both(verdict, validate_part(c, key, rq_json_get(schema, "propertyNames")));
        json_object_put(key);
        for (size_t i = 0; i < RQ_COUNT(RQ_SCHEMA_DEPENDENCIES); i++) {
            json_object *needs = rq_json_get(rq_json_get(schema, RQ_SCHEMA_DEPENDENCIES[i]), name);
            verdict = both(verdict, json_object_is_type(needs, json_type_array)
                                        ? has_all(object, needs)
                                        : validate_part(c, object, needs));
        }
    }
    return verdict;
}

static bool is_listed(rq_compiler *c, rq_candidate candidate, json_object *schema)
{
    json_object *constant, *list = rq_json_member(schema, "enum", json_type_array);
    const bool has_constant = json_object_object_get_ex(schema, "const", &constant);
    if (has_constant && !rq_schema_same_value(candidate.value, constant))
        return false;
    if (!list || (schema == candidate.lister && !has_constant))
        return true;
    for (size_t i = 0; i < rq_json_length(list) && rq_compiler_spend(c, 1); i++)
        if (rq_schema_same_value(candidate.value, json_object_array_get_idx(list, i)))
            return true;
    return false;
}

rq_verdict rq_validate_own(rq_compiler *c, rq_candidate candidate, json_object *schema)
{
    json_object *value = candidate.value;
    const unsigned type = rq_schema_type_of(value);
    if (!is_listed(c, candidate, schema) || !(rq_schema_types(schema) & type))
        return RQ_NO;
    if (!rq_compiler_check(c, schema))
        return RQ_UNSURE;
    if (!rq_schema_is_about(schema, type))
        return RQ_YES;
    return type & RQ_SCHEMA_NUMBER    ? validate_number(value, schema)
           : type == RQ_SCHEMA_STRING ? validate_string(c, rq_json_bytes(value), schema)
           : type == RQ_SCHEMA_ARRAY  ? validate_array(c, value, schema)
                                      : validate_object(c, value, schema);
}

static rq_verdict validate_list(rq_compiler *c, rq_candidate candidate, json_object *schema,
                                const char *keyword)
{
    json_object *list = rq_json_member(schema, keyword, json_type_array);
    size_t found[RQ_YES + 1] = {0};
    for (size_t i = 0; i < rq_json_length(list) && c->status == RQ_OK; i++)
        found[rq_validate(c, candidate, json_object_array_get_idx(list, i))]++;
    if (!list || !strcmp(keyword, "allOf"))
        return found[RQ_NO] ? RQ_NO : found[RQ_UNSURE] ? RQ_UNSURE : RQ_YES;
    if (!strcmp(keyword, "anyOf"))
        return found[RQ_YES] ? RQ_YES : found[RQ_UNSURE] ? RQ_UNSURE : RQ_NO;
    return found[RQ_YES] > 1 ? RQ_NO : found[RQ_UNSURE] ? RQ_UNSURE : verdict_of(found[RQ_YES]);
}

static rq_verdict validate_applied(rq_compiler *c, rq_candidate candidate, json_object *schema)
{
    static const char *const LISTS[] = {"allOf", "anyOf", "oneOf"};
    rq_verdict verdict = RQ_YES;
    for (size_t i = 0; i < RQ_COUNT(LISTS) && verdict != RQ_NO; i++)
        verdict = both(verdict, validate_list(c, candidate, schema, LISTS[i]));
    if (rq_json_get(schema, "not"))
        verdict = both(verdict, RQ_YES - rq_validate(c, candidate, rq_json_get(schema, "not")));
    if (!rq_json_get(schema, "if"))
        return verdict;
    const rq_verdict condition = rq_validate(c, candidate, rq_json_get(schema, "if"));
    return both(
        verdict,
        either(both(condition, rq_validate(c, candidate, rq_json_get(schema, "then"))),
               both(RQ_YES - condition, rq_validate(c, candidate, rq_json_get(schema, "else")))));
}

rq_verdict rq_validate(rq_compiler *c, rq_candidate candidate, json_object *schema)
{
    if (!schema || !rq_compiler_spend(c, 1))
        return schema ? RQ_UNSURE : RQ_YES;
    c->depth++;
    rq_verdict verdict = rq_validate_own(c, candidate, schema);
    if (verdict != RQ_NO)
        verdict = both(verdict, validate_applied(c, candidate, schema));
    if (verdict == RQ_NO && rq_compiler_is_bare_reference(c, schema))
        verdict = RQ_UNSURE;
    if (verdict != RQ_NO)
        verdict = both(verdict, rq_validate(c, candidate, rq_compiler_target(c, schema)));
    c->depth--;
    return verdict;
}
