#include "text/grammar/numbers.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

#include "text/json_text.h"

/* Digits are bounded where the range does not bound them, or a model could write nothing else. */
enum {
    FREE_WHOLE_DIGITS = 39, /* as 2^128 has */
    FREE_FRACTION_DIGITS = 24,
    MAX_DIGITS = DBL_MAX_10_EXP + FREE_WHOLE_DIGITS, /* of any double written out */
};

/* A number written out with no point, and no zero at the end of its fraction. */
typedef struct {
    char digits[MAX_DIGITS + 1];
    int whole, count; /* digits before the point, and in all */
    int sign;         /* -1, 0 or 1 */
    bool infinite;
} written;

int rq_bound_compare(rq_bound a, rq_bound b)
{
    if (a.value != b.value || (!a.digits.size && !b.digits.size))
        return (a.value > b.value) - (a.value < b.value);
    char texts[2][MAX_DIGITS + 1];
    rq_string digits[] = {a.digits, b.digits};
    for (size_t i = 0; i < RQ_COUNT(digits); i++)
        if (!digits[i].size && isfinite(a.value))
            digits[i] = (rq_string){
                texts[i], (size_t)snprintf(texts[i], sizeof texts[i], "%.0Lf", fabsl(a.value))};
    const int order = digits[0].size == digits[1].size  ? rq_string_compare(digits[0], digits[1])
                      : digits[0].size > digits[1].size ? 1
                                                        : -1;
    return ((order > 0) - (order < 0)) * (a.value < 0 ? -1 : 1);
}

static written write_integer(long double value, rq_string digits)
{
    written w = {.sign = (value > 0) - (value < 0), .infinite = isinf(value)};
    if (digits.size && !w.infinite)
        w.count = snprintf(w.digits, sizeof w.digits, "%.*s", (int)digits.size, digits.data);
    else if (!w.infinite)
        w.count = snprintf(w.digits, sizeof w.digits, "%.0Lf", fabsl(value));
    w.whole = w.count;
    return w;
}

/* Adds 1 or -1 to an integer. */
static void step_by(written *w, int step)
{
    const bool away = w->sign != -step;
    int at = w->count - 1;
    for (; at >= 0 && w->digits[at] == (away ? '9' : '0'); at--)
        w->digits[at] = away ? '0' : '9';
    if (at < 0) {
        w->digits[0] = '1';
        w->digits[w->count++] = '0';
    } else {
        w->digits[at] += away ? 1 : -1;
    }
    if (w->digits[0] == '0' && w->count > 1)
        memmove(w->digits, w->digits + 1, (size_t)--w->count);
    w->whole = w->count;
    w->sign = w->digits[0] == '0' ? 0 : away ? step : w->sign;
}

/* The outermost number that a bound allows. `inwards` is 1 for a lower bound and -1 for an upper.
 */
static written write_end(rq_bound bound, int inwards, bool integer)
{
    if (integer || isinf(bound.value)) {
        const long double whole = inwards > 0 ? ceill(bound.value) : floorl(bound.value);
        written w = write_integer(whole, bound.digits);
        if (bound.exclusive && whole == bound.value && !w.infinite)
            step_by(&w, inwards);
        return w;
    }
    double value = (double)bound.value;
    if (rq_bound_compare((rq_bound){.value = value}, bound) * inwards < bound.exclusive)
        value = nextafter(value, inwards * (double)INFINITY);
    if (value == floor(value))
        return write_integer(value, (rq_string){0});
    const rq_decimal decimal = rq_shortest_decimal(fabs(value));
    written w = {.sign = value > 0 ? 1 : -1};
    w.count = snprintf(w.digits, sizeof w.digits, "%0*llu", 1 - decimal.exponent, decimal.digits);
    w.whole = w.count + decimal.exponent;
    return w;
}

static int digit_at(const written *w, int at)
{
    return at < w->count ? w->digits[at] : '0';
}

typedef struct {
    rq_grammar *grammar;
    bool integer;
    rq_place next;
    rq_place fraction;              /* any more digits after the point, then `next` */
    rq_place whole[MAX_DIGITS + 1]; /* by n: any n digits, then any fraction. Filled on demand */
} builder;

static rq_place any_whole_digits(builder *b, int count)
{
    if (b->whole[count] == RQ_NEVER)
        b->whole[count] = rq_grammar_byte(b->grammar, '0', '9', any_whole_digits(b, count - 1));
    return b->whole[count];
}

/* The rest of a number with `whole` digits before its point, `at` digits in. `low` and `high` are
 * the ends that it has equalled so far; NULL is one that it is already clear of. */
static rq_place digits_from(builder *b, int whole, int at, const written *low, const written *high)
{
    rq_grammar *grammar = b->grammar;
    if (low && at >= low->count)
        low = NULL;
    if (!low && !high)
        return at <= whole ? any_whole_digits(b, whole - at) : b->fraction;
    const rq_place stop = at >= whole && !low ? b->next : RQ_NEVER;
    if (at >= whole && (b->integer || (high && at > high->count)))
        return stop;

    const int first = low ? digit_at(low, at) : '0', last = high ? digit_at(high, at) : '9';
    rq_place more;
    if (low && high && first == last) {
        more = rq_grammar_byte(grammar, first, last, digits_from(b, whole, at + 1, low, high));
    } else {
        more = rq_grammar_byte(grammar, first + !!low, last - !!high,
                               digits_from(b, whole, at + 1, NULL, NULL));
        if (low)
            more = rq_grammar_either(
                grammar, more,
                rq_grammar_byte(grammar, first, first, digits_from(b, whole, at + 1, low, NULL)));
        if (high)
            more = rq_grammar_either(
                grammar, more,
                rq_grammar_byte(grammar, last, last, digits_from(b, whole, at + 1, NULL, high)));
    }
    return rq_grammar_either(grammar, stop,
                             at == whole ? rq_grammar_text(grammar, ".", more) : more);
}

static bool is_smaller(const written *a, const written *b)
{
    if (a->infinite || b->infinite || a->whole != b->whole)
        return !a->infinite && (b->infinite || a->whole < b->whole);
    int at = 0;
    while (at < RQ_MAX(a->count, b->count) && digit_at(a, at) == digit_at(b, at))
        at++;
    return digit_at(a, at) < digit_at(b, at);
}

static const written ZERO = {"0", 1, 1, 0, false}, ONE = {"1", 1, 1, 1, false};

/* Signs are ignored. */
static rq_place magnitudes(builder *b, const written *low, const written *high)
{
    if (low->infinite || is_smaller(high, low))
        return RQ_NEVER;
    const int longest = high->infinite ? RQ_MAX(low->whole + 1, FREE_WHOLE_DIGITS) : high->whole;
    rq_place any = RQ_NEVER;
    for (int whole = low->whole; whole <= longest && !b->grammar->full; whole++)
        any = rq_grammar_either(b->grammar, any,
                                digits_from(b, whole, 0, whole == low->whole ? low : &ONE,
                                            !high->infinite && whole == longest ? high : NULL));
    return any;
}

static rq_place some_digits(rq_grammar *grammar, int most, rq_place next)
{
    rq_place place = next;
    while (most--)
        place = rq_grammar_either(grammar, next, rq_grammar_byte(grammar, '0', '9', place));
    return place;
}

/* Up to 199, so that the number is finite as a double. */
static rq_place with_exponent(rq_grammar *grammar, rq_place next)
{
    const rq_place two = rq_grammar_byte(grammar, '0', '9', some_digits(grammar, 1, next));
    const rq_place digits =
        rq_grammar_either(grammar, two, rq_grammar_byte(grammar, '0', '1', two));
    rq_string starts[] = {{"e", 1}, {"e+", 2}, {"e-", 2}, {"E", 1}, {"E+", 2}, {"E-", 2}};
    return rq_grammar_either(grammar, next,
                             rq_grammar_choice(grammar, starts, RQ_COUNT(starts), digits));
}

/* No exponent takes a number past such an end, if its digits are not so small as to underflow. */
static bool is_scalable(rq_bound end)
{
    return isinf(end.value) || end.value == 0;
}

rq_place rq_grammar_number(rq_grammar *grammar, rq_interval interval, bool integer)
{
    const bool scalable = !integer && is_scalable(interval.least) && is_scalable(interval.most);
    if (scalable && interval.least.exclusive)
        interval.least = (rq_bound){.value = 1e-24};
    if (scalable && interval.most.exclusive)
        interval.most = (rq_bound){.value = -1e-24};
    const written least = write_end(interval.least, 1, integer),
                  most = write_end(interval.most, -1, integer);
    const rq_place next = scalable ? with_exponent(grammar, RQ_RETURN) : RQ_RETURN;
    builder b = {.grammar = grammar, .integer = integer, .next = next, .whole = {next}};
    if (!integer) {
        b.fraction = some_digits(grammar, FREE_FRACTION_DIGITS - 1, next);
        b.whole[0] = rq_grammar_either(
            grammar, next,
            rq_grammar_text(grammar, ".", rq_grammar_byte(grammar, '0', '9', b.fraction)));
    }
    if (b.whole[0] == RQ_NEVER)
        return RQ_NEVER;
    const written *nearest = most.sign < 0 ? &most : integer ? &ONE : &ZERO;
    const rq_place negative = least.sign < 0 ? magnitudes(&b, nearest, &least) : RQ_NEVER;
    const rq_place positive =
        most.sign >= 0 ? magnitudes(&b, least.sign > 0 ? &least : &ZERO, &most) : RQ_NEVER;
    return rq_grammar_either(grammar, positive, rq_grammar_text(grammar, "-", negative));
}

/* A junction for each remainder. Zeros at the step's end are matched as text, which takes fewer. */
rq_place rq_grammar_multiples(rq_grammar *grammar, int64_t step)
{
    rq_place end = RQ_RETURN;
    for (; step % 10 == 0; step /= 10)
        end = rq_grammar_text(grammar, "0", end);
    const rq_place remainders = rq_grammar_junction(grammar);
    for (int64_t i = 1; i < step && !grammar->full; i++)
        rq_grammar_junction(grammar);
    for (int64_t i = 0; i < 10 * step && !grammar->full; i++) {
        const int digit = '0' + (int)(i % 10);
        rq_grammar_join(grammar, remainders + (rq_place)(i / 10),
                        rq_grammar_byte(grammar, digit, digit, remainders + (rq_place)(i % step)));
    }
    rq_grammar_join(grammar, remainders, end);
    const rq_place any =
        rq_grammar_either(grammar, remainders, rq_grammar_text(grammar, "0", RQ_RETURN));
    return rq_grammar_either(grammar, any, rq_grammar_text(grammar, "-", remainders));
}
