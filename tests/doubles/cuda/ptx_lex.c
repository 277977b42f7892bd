/* Tokens and literals. An instruction's name with all its modifiers is one token. */
#include <ctype.h>
#include <stdarg.h>

#include "ptx_float.h"
#include "ptx_parser.h"

void refuse(Parser *parser, CUresult status, const char *format, ...) {
    char *log = parser->loading->log;
    int used = sprintf(log, "ptxas application ptx input, line %u; error   : ", parser->previous_line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(log + used, sizeof parser->loading->log - used, format, arguments);
    va_end(arguments);
    parser->status = status;
    longjmp(parser->on_error, 1);
}

bool same_text(Text a, Text b) { return a.length == b.length && !memcmp(a.start, b.start, a.length); }

bool text_is(Text text, const char *word) {
    return !strncmp(text.start, word, text.length) && !word[text.length];
}

static bool is_word_character(char c) {
    return isalnum((unsigned char)c) || c == '_' || c == '$' || c == '%';
}

static const char *skip_blanks(Parser *parser, const char *at) {
    for (;;) {
        const char *end = at + 1;
        if (at[0] == '/' && at[1] == '/') {
            end = at + strcspn(at, "\n");
        } else if (at[0] == '/' && at[1] == '*') {
            end = strstr(at + 2, "*/");
            if (!end) INVALID(parser, "Unterminated comment");
            end += 2;
        } else if (!isspace((unsigned char)*at)) {
            return at;
        }
        for (; at < end; at++) {
            parser->line += *at == '\n';
            if (*at & 0x80) INVALID(parser, "Unexpected non-ASCII character on line %u", parser->line);
        }
    }
}

static const char *end_of_token(Parser *parser, const char *start) {
    const char *at = start + 1;
    if (*start == '"') {
        at += strcspn(at, "\"\n");
        if (*at != '"') INVALID(parser, "Unterminated string");
        return at + 1;
    }
    if (*start == '.') {
        while (is_word_character(*at)) at++;
    } else if (is_word_character(*start)) {
        bool decimal = isdigit((unsigned char)*start) && !(*start == '0' && isalpha((unsigned char)*at));
        for (;; at++) {
            bool exponent_sign = decimal && (*at == '+' || *at == '-') && tolower(at[-1]) == 'e';
            if (at[0] == ':' && at[1] == ':') at++;
            else if (!is_word_character(*at) && *at != '.' && !exponent_sign) break;
        }
    }
    return *start ? at : start;
}

Text take(Parser *parser) {
    Text taken = parser->token;
    parser->previous_line = parser->token_line;
    if (taken.start && !taken.length) INVALID(parser, "Unexpected end of input");
    const char *start = skip_blanks(parser, parser->rest);
    parser->rest = end_of_token(parser, start);
    parser->token = (Text){start, parser->rest - start};
    parser->token_line = parser->line;
    return taken;
}

Text take_name(Parser *parser) {
    Text name = take(parser);
    if (!is_word_character(*name.start) || isdigit((unsigned char)*name.start))
        INVALID(parser, "Expected a name, found '%.*s'", SHOW(name));
    return name;
}

bool accept(Parser *parser, const char *word) {
    if (!text_is(parser->token, word)) return false;
    take(parser);
    return true;
}

void expect(Parser *parser, const char *word) {
    if (!accept(parser, word)) INVALID(parser, "Expected '%s', found '%.*s'", word, SHOW(parser->token));
}

void skip_line(Parser *parser) {
    uint32_t line = parser->previous_line;
    while (parser->token.length && parser->token_line == line) take(parser);
}

bool at_number(const Parser *parser) {
    return isdigit((unsigned char)*parser->token.start) || *parser->token.start == '-';
}

uint64_t take_number(Parser *parser, Type type) {
    bool negative = accept(parser, "-");
    Text text = take(parser);
    char prefix = text.length > 2 && text.start[0] == '0' ? tolower(text.start[1]) : 0, *end;
    uint64_t bits;
    unsigned float_width = prefix == 'f' ? 32 : prefix == 'd' ? 64 : 0;
    if (float_width || prefix == 'b') {
        bits = strtoull(text.start + 2, &end, float_width ? 16 : 2);
    } else if (prefix != 'x' && strcspn(text.start, ".eE") < (size_t)text.length) {
        bits = double_bits(strtod(text.start, &end));
        float_width = 64;
    } else {
        bits = strtoull(text.start, &end, 0);
        end += *end == 'U';
    }
    if (end != text.start + text.length) INVALID(parser, "Expected a number, found '%.*s'", SHOW(text));

    if (float_width && type.kind != 'b' && !is_float(type))
        INVALID(parser, "'%.*s' is no integer", SHOW(text));
    if (!float_width) {
        bits = negative ? -bits : bits;
        if (type.kind == 'p') return bits != 0;
        return type.kind == 'f' && type.bits > 16 ? encode((int64_t)bits, type, 0)
                                                  : bits & mask_of(type.bits);
    }
    bits ^= (uint64_t)negative << (float_width - 1);
    return float_width == type.bits ? bits : encode(decode(bits, (Type){'f', float_width}, 0), type, 0);
}

int64_t take_offset(Parser *parser) {
    return accept(parser, "+") || text_is(parser->token, "-") ? take_number(parser, (Type){'s', 64}) : 0;
}

Type type_named(Text name) {
    static const struct { const char *name; Type type; } types[] = {
        {"pred", {'p', 1}}, {"b8", {'b', 8}},   {"b16", {'b', 16}}, {"b32", {'b', 32}}, {"b64", {'b', 64}},
        {"u8", {'u', 8}},   {"u16", {'u', 16}}, {"u32", {'u', 32}}, {"u64", {'u', 64}}, {"s8", {'s', 8}},
        {"s16", {'s', 16}}, {"s32", {'s', 32}}, {"s64", {'s', 64}}, {"f16", {'f', 16}}, {"f32", {'f', 32}},
        {"f64", {'f', 64}}, {"bf16", {'h', 16}},
    };
    for (size_t i = 0; i < LENGTH(types); i++)
        if (text_is(name, types[i].name)) return types[i].type;
    return (Type){0};
}
