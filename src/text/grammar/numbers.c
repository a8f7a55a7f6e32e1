#include "text/grammar/numbers.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

#include "text/json_text.h"

enum {
    FREE_DIGITS = 19, /* how many digits may follow once the range no longer restricts them */
    MAX_DIGITS = DBL_MAX_10_EXP + 2 * FREE_DIGITS, /* of any double written out, on either side */
};

/* A magnitude written out with no point, and no zero at the end of its fraction. */
typedef struct {
    char digits[MAX_DIGITS + 1];
    int whole, count; /* digits before the point, and in all */
} written;

static written write_out(long double value, bool integer)
{
    written w;
    if (integer || value == 0) {
        w.whole = w.count = snprintf(w.digits, sizeof w.digits, "%.0Lf", fabsl(value));
        return w;
    }
    const rq_decimal decimal = rq_shortest_decimal((double)value);
    const int places = RQ_MAX(-decimal.exponent, 0);
    w.count = snprintf(w.digits, sizeof w.digits, "%0*llu%.*d", places + 1, decimal.digits,
                       RQ_MAX(decimal.exponent, 0), 0);
    w.whole = w.count - places;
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

static rq_place magnitudes(builder *b, long double least, long double most)
{
    if (least > most || least > DBL_MAX)
        return RQ_NEVER;
    const bool bounded = most <= DBL_MAX;
    const written low = write_out(least, b->integer),
                  high = write_out(bounded ? most : 0, b->integer);
    const int longest = bounded ? high.whole : RQ_MAX(low.whole + 1, FREE_DIGITS);
    const written one = {"1", 1, 1}; /* the least start of any longer number */
    rq_place any = RQ_NEVER;
    for (int whole = low.whole; whole <= longest && !b->grammar->full; whole++)
        any = rq_grammar_either(b->grammar, any,
                                digits_from(b, whole, 0, whole == low.whole ? &low : &one,
                                            bounded && whole == longest ? &high : NULL));
    return any;
}

static rq_place with_exponent(rq_grammar *grammar, rq_place digit, rq_place next)
{
    const rq_place digits = rq_grammar_repeat(grammar, digit, (rq_limits){1, 2}, next);
    rq_string starts[] = {{"e", 1}, {"e+", 2}, {"e-", 2}, {"E", 1}, {"E+", 2}, {"E-", 2}};
    return rq_grammar_either(grammar, next,
                             rq_grammar_choice(grammar, starts, RQ_COUNT(starts), digits));
}

rq_place rq_grammar_number(rq_grammar *grammar, rq_interval interval, bool integer, rq_place next)
{
    const long double least = integer ? ceill(interval.least) : interval.least;
    const long double most = integer ? floorl(interval.most) : interval.most;
    const rq_place digit = rq_grammar_byte(grammar, '0', '9', RQ_RETURN);
    if (!integer && isinf(least) && isinf(most))
        next = with_exponent(grammar, digit, next);
    builder b = {.grammar = grammar, .integer = integer, .next = next, .whole = {next}};
    if (!integer) {
        b.fraction = rq_grammar_repeat(grammar, digit, (rq_limits){0, FREE_DIGITS}, next);
        b.whole[0] = rq_grammar_either(
            grammar, next,
            rq_grammar_text(grammar, ".", rq_grammar_byte(grammar, '0', '9', b.fraction)));
    }
    if (b.whole[0] == RQ_NEVER)
        return RQ_NEVER;
    const rq_place negative = least < 0 ? magnitudes(&b, fmaxl(-most, integer), -least) : RQ_NEVER;
    return rq_grammar_either(grammar, magnitudes(&b, fmaxl(least, 0), most),
                             rq_grammar_text(grammar, "-", negative));
}
