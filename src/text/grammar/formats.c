#include "text/grammar/formats.h"

#define DAY_OF_YEAR                                                                                \
    "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define DATE "(" YEAR "-" DAY_OF_YEAR "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" MINUTE ")"
#define SOME "\\d{1,9}"
#define HOURS "T(" SOME "H(" SOME "M(" SOME "S)?)?|" SOME "M(" SOME "S)?|" SOME "S)"
#define DAYS "(" SOME "Y(" SOME "M(" SOME "D)?)?|" SOME "M(" SOME "D)?|" SOME "D)"

#define HEX "[\\da-fA-F]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(more) "(" GROUP "(:" GROUP "){0," #more "})?"
#define GAP(before, more) "|(" GROUP ":){" #before "}:" GROUPS(more)
#define IPV6                                                                                       \
    "((" GROUP ":){7}" GROUP "|(" GROUP ":){7}:|::(ffff:)?" IPV4 "|::" GROUPS(6) GAP(1, 5)         \
        GAP(2, 4) GAP(3, 3) GAP(4, 2) GAP(5, 1) GAP(6, 0) ")"
/* Two hyphens as a label's third and fourth characters would announce Punycode. */
#define LABEL "(?!(.*\\.)?[^.]{2}--)(?!(.*\\.)?[^.]{64})"
#define WORDS "[a-zA-Z\\d]+(-+[a-zA-Z\\d]+)*"
#define HOSTNAME LABEL WORDS "(\\." WORDS ")*"
#define MAILBOX "[\\w!#$%&'*+/=?^`{|}~-]+"
#define EMAIL MAILBOX "(\\." MAILBOX ")*@(" WORDS "\\.)+[a-zA-Z]{2,}"

/* RFC 3986. `more` are further characters that need no escape. */
#define URI_CHARACTER(more) "([\\w.~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define AUTHORITY(more)                                                                            \
    "//(" URI_CHARACTER(":" more) "*@)?(" URI_CHARACTER(more) "*|\\[" IPV6 "\\])(:\\d{1,5})?"
#define PATH(more) "(/" URI_CHARACTER(":@/" more) "*)?"
#define QUERY(more) "(\\?" URI_CHARACTER(":@/?" more) "*)?(#" URI_CHARACTER(":@/?" more) "*)?"
#define SCHEME "[a-zA-Z][a-zA-Z\\d+.-]*:"
#define ROOTLESS(more) URI_CHARACTER(":@" more) "+"
#define URI(more) SCHEME "(" AUTHORITY(more) "|/?" ROOTLESS(more) ")" PATH(more) QUERY(more)
#define REFERENCE(more)                                                                            \
    "((" SCHEME ")?(" AUTHORITY(more) "|/" ROOTLESS(more) ")|" SCHEME ROOTLESS(                    \
        more) "|" URI_CHARACTER("@" more) "+)" PATH(more) QUERY(more) "|/?" QUERY(more)
#define LETTERS "\\u00a0-\\ud7ff"
#define VARIABLE "\\w+(\\*|:[1-9]\\d{0,2})?"
#define POINTER "(/([^~]|~[01])*)?"

/* Regular expressions are no regular language: this has groups two deep, and plain ranges. */
#define ESCAPE "\\\\[dDwWsSnrt!-/:-@[-^`{-~]"
#define CLASS "\\[\\^?([a-m]-[m-z]|[A-M]-[M-Z]|[0-4]-[4-9]|[^-[\\]\\\\^]|" ESCAPE ")+-?\\]"
#define REPEAT "(([*+?]|\\{(\\d{1,3},?|[01],[1-9]|\\d,[1-9]\\d{1,2})\\})[?]?)?"
#define EXPRESSION(group) "(([^*+?()[\\]{}|^$\\\\]|" ESCAPE "|" CLASS group ")" REPEAT "|[|^$])*"
#define NESTED(inner) "|\\((\\?:)?" inner "\\)"

enum { DNS_LENGTH = 253 };

static const rq_string_format FORMATS[] = {
    {"date", "^" DATE "$", RQ_UNLIMITED},
    {"time", "^" TIME "$", RQ_UNLIMITED},
    {"date-time", "^" DATE "T" TIME "$", RQ_UNLIMITED},
    {"duration", "^P(" DAYS "(" HOURS ")?|" HOURS "|" SOME "W)$", RQ_UNLIMITED},
    {"uuid", "^" HEX "{8}(-" HEX "{4}){3}-" HEX "{12}$", RQ_UNLIMITED},
    {"email", "^" EMAIL "$", RQ_UNLIMITED},
    {"idn-email", "^" EMAIL "$", RQ_UNLIMITED},
    {"hostname", "^" HOSTNAME "$", DNS_LENGTH},
    {"idn-hostname", "^" HOSTNAME "$", DNS_LENGTH},
    {"ipv4", "^" IPV4 "$", RQ_UNLIMITED},
    {"ipv6", "^" IPV6 "$", RQ_UNLIMITED},
    {"uri", "^" URI("") "$", RQ_UNLIMITED},
    {"iri", "^" URI(LETTERS) "$", RQ_UNLIMITED},
    {"uri-reference", "^(" REFERENCE("") ")$", RQ_UNLIMITED},
    {"iri-reference", "^(" REFERENCE(LETTERS) ")$", RQ_UNLIMITED},
    {"uri-template",
     "^([\\w.~!$&()*+,;=:@/?#-]|%" HEX HEX "|\\{[+#./;?&]?" VARIABLE "(," VARIABLE ")*\\})*$",
     RQ_UNLIMITED},
    {"json-pointer", "^" POINTER "$", RQ_UNLIMITED},
    {"relative-json-pointer", "^(0|[1-9][1-9]*0?)(#|" POINTER ")$", RQ_UNLIMITED},
    {"regex", "^" EXPRESSION(NESTED(EXPRESSION(NESTED(EXPRESSION(""))))) "$", RQ_UNLIMITED},
};

const rq_string_format *rq_string_format_find(const char *name)
{
    for (size_t i = 0; i < RQ_COUNT(FORMATS); i++)
        if (!strcmp(name, FORMATS[i].name))
            return &FORMATS[i];
    return NULL;
}
