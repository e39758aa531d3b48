"""Find the numbers in plain text or LaTeX and parse their exact values, excluding parts of expressions."""

import math
import re
from fractions import Fraction
from unicodedata import normalize

from errorbar.checks.normalization import remove_invisible

_MAX_CHARS = 1000
_DASHES = "-−–\N{FULLWIDTH HYPHEN-MINUS}\N{NON-BREAKING HYPHEN}\N{HYPHEN}\N{FIGURE DASH}"
_MINUS = re.escape(_DASHES)
_SCALE_WORDS = {"hundred": 100, "thousand": 10**3, "lakh": 10**5, "crore": 10**7}
_SCALE_WORDS |= {"million": 10**6, "billion": 10**9, "bn": 10**9, "trillion": 10**12}
_SCALE_CHARACTERS = {"百": 100, "千": 10**3, "천": 10**3} | dict.fromkeys("万萬만", 10**4)
_SCALE_CHARACTERS |= dict.fromkeys("亿億억", 10**8)
# Only after a currency sign: 300K is also a temperature, and 8m a length.
_CURRENCY_SCALES = {"k": 10**3, "m": 10**6, "mm": 10**6, "mn": 10**6, "b": 10**9, "t": 10**12}
_SCALES = _SCALE_WORDS | _SCALE_CHARACTERS | {"k": 10**3}
_SCALE = "|".join(_SCALES)

_ONE_CHARACTER_FRACTION = re.compile(r"(\d ?)?([¼-¾⅐-⅞])")
_SUPERSCRIPT_EXPONENT = re.compile(r"(?<=10)[⁻⁺]?[⁰¹²³⁴-⁹]+")
_WIDE_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_THOUSANDS_SEPARATOR = re.compile(
    r"[{,\\_'\u2019\u066c\u00a0\u2009\u202f](?<=\d.)(?:,\}|\\!|(?<=\\),|(?<![{\\]))(?=\d{3}(?!\d))"
)
_SCALED_CURRENCY = re.compile(rf"([$€£¥₹]\d[\d,.]*+)((?i:{'|'.join(_CURRENCY_SCALES)}))\b")
_POWER_OF_TEN = re.compile(
    rf"(?:(?<=\d) ?[x×*·⋅] ?|(?<![\d.,^]))10(?:\^|\*\*)(?:([{_MINUS}+]?\d++)|[{{(]([{_MINUS}+]?\d++)[}})])"
)

# A numeral includes all digits joined to it, so that no part of 1.2.3, 3:30 or 2^8 matches by itself.
_NUMERAL = re.compile(
    rf"""
    (?=[{_MINUS}.\d])
    (
        (?: (?<![A-Za-z\d)%{_MINUS}]) [{_MINUS}] (?:\\?[$€£¥₹])? )?    # a dash after a word is a hyphen
        (?: \d++\ (?=\d++/\d) )?                                       # the integer part of 1 1/2
        (?:
            (?<![A-Za-z]) [1-9]\d{{0,2}}+ (?: \ \d{{3}} (?![\d/]) )++  # 7 450
            | (?: (?<![A-Za-z\d.])\. )? \d++
        )
        (?: (?: [.,/:x×_'\u066b\uff0e] | [eE][{_MINUS}+]? | \^\{{?-? ) \d++ | (?<=[.,]\d{{3}}) \ \d{{3}}\b )*+
        [⁰¹²³⁴-⁹⁻₀-₉]*+
        (?:
            [^\S\n]? (?i: {"|".join(_SCALE_WORDS)} ) (?i:s)? \b
            | k\b (?!/)
            | \ ? [{"".join(_SCALE_CHARACTERS)}] (?![克米瓦卡帕焦赫分])   # 千克 is a unit, the kilogram
        ){{0,3}}+
    )
    """,
    re.VERBOSE,
)
_IDENTIFIER_PREFIX = re.compile(r"(?<=[A-Za-z^])|(?<=\^\{)|(?<=[A-Za-z]_)|(?<=[A-Za-z]_\{)")

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?: \d{3})+)|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,3})?"
_PARSABLE_NUMERAL = re.compile(
    rf"(-)?(?:(\d+) (?=\d+/))?({_DECIMAL})(?:/({_DECIMAL}))?((?:\s?(?:{_SCALE})s?){{0,3}})"
)
_ASCII_TRANSLATION = str.maketrans(_DASHES + "\u066b\uff0e", "-" * len(_DASHES) + "..", "\\$€£¥₹")


def find_numerals(text: str) -> list[str]:
    """Return the numerals in `text`, excluding digits in an identifier or unit (H2O, m^2).

    A numeral in a larger quantity, such as √13, includes its context, so `parse_numeral` rejects it.
    """
    text = _simplify_notation(text)
    return [expand_to_quantity(text, *match.span()) for match in _find_matches(text)]


def find_last_numeral(text: str) -> str | None:
    """Return the last of `find_numerals(text)` without expanding the others."""
    text = _simplify_notation(text)
    matches = _find_matches(text)
    return expand_to_quantity(text, *matches[-1].span()) if matches else None


def _find_matches(text: str) -> list[re.Match[str]]:
    return [match for match in _NUMERAL.finditer(text) if not _IDENTIFIER_PREFIX.match(text, match.start())]


def _simplify_notation(text: str) -> str:
    text = _THOUSANDS_SEPARATOR.sub(",", remove_invisible(text))
    if "\\" in text:
        text = simplify_latex(text)
    if not text.isascii():
        text = _WIDE_SPACE.sub(" ", text)
        text = _ONE_CHARACTER_FRACTION.sub(
            lambda match: _format_mixed_number(match[1], normalize("NFKC", match[2])), text
        )
        text = _SUPERSCRIPT_EXPONENT.sub(lambda match: f"^{normalize('NFKC', match[0])}", text)
        text = text.replace("\N{FRACTION SLASH}", "/")
    if "10^" in text or "10**" in text:
        text = _POWER_OF_TEN.sub(_format_exponent, text)
    return _SCALED_CURRENCY.sub(_format_currency_scale, text)


def _format_exponent(match: re.Match[str]) -> str:
    mantissa = "1" if match[0].startswith("10") else ""
    return f"{mantissa}e{match[1] or match[2]}"


def _format_currency_scale(match: re.Match[str]) -> str:
    scale = _CURRENCY_SCALES[match[2].casefold()]
    return f"{match[1]} {next(word for word, value in _SCALE_WORDS.items() if value == scale)}"


def _format_mixed_number(digit_before: str | None, fraction: str) -> str:
    return f"{digit_before[0]} {fraction}" if digit_before else fraction


def parse_numeral(numeral: str) -> Fraction | None:
    """Return the exact value of `numeral`, or `None` if it is not one number, such as 1.2.3, 3,5 or 1/0."""
    parts = (
        _PARSABLE_NUMERAL.fullmatch(numeral.translate(_ASCII_TRANSLATION).lower())
        if len(numeral) <= _MAX_CHARS
        else None
    )
    if parts is None:
        return None
    minus, integer_part, numerator, denominator, scales = parts.groups()
    value = _parse_decimal(numerator)
    if denominator:
        divisor = _parse_decimal(denominator)
        if not divisor:
            return None
        value = int(integer_part or 0) + value / divisor
    if scales:
        value *= math.prod(_SCALES[scale] for scale in re.findall(_SCALE, scales))
    return -value if minus else value


def _parse_decimal(text: str) -> Fraction:
    return Fraction(text.replace(",", "").replace(" ", ""))


_SYMBOLS = {"times": "×", "cdot": "×", "div": "÷", "pm": "±", "mp": "±", "sqrt": "√", "pi": "π", "infty": "∞"}
_SYMBOLS |= dict.fromkeys(("le", "leq", "leqslant", "lt"), "≤") | dict.fromkeys(("ne", "neq"), "≠")
_SYMBOLS |= dict.fromkeys(("ge", "geq", "geqslant", "gt"), "≥") | {"approx": "≈", "degree": "°"}
_SYMBOLS |= dict.fromkeys(("left", "right", "displaystyle"), "") | dict.fromkeys(("quad", "qquad"), "  ")

_FONT = re.compile(r"( ?)\\(?:text(?:bf|it|rm)?|math(?:bf|it|rm)|mbox|bm|boldsymbol) ?\{([^{}]*+)\}")
_SPACING = re.compile(r"(?:\\[,;: ]|(?<=\d)~)++")
_DEGREES = re.compile(r"\^(?:\\circ|\{\\circ\})")
_ARGUMENT = r" *+(?:\{ *+(-?\d++(?:[.,]\d++)*+) *+\}|(\d))"
_FRACTION = re.compile(rf"(?:(\d) ?)?\\[cdt]?frac{_ARGUMENT}{_ARGUMENT}(?!\d)")
_SPACED_SIGN = re.compile(r"(?<=[=${(\[]) *+- ++(?=\d|\\[cdt]?frac)")
_COMMAND = re.compile(r"\\([A-Za-z]++)(?=(\d)?)")


def simplify_latex(text: str) -> str:
    r"""Return `text` with numeric fractions as `3/4`, operators as symbols, and no font or spacing commands.

    Other commands, such as `\log` and `\frac{x}{2}`, are kept.
    """
    text = (
        _FONT.sub(lambda match: match[2] if match[2][:1] == " " else match[1] + match[2], text)
        .replace("\\!", "")
        .replace("\\*", "*")
    )
    text = _DEGREES.sub("°", _SPACING.sub(" ", text))
    text = _SPACED_SIGN.sub(" -", text)
    return _COMMAND.sub(_replace_command, _FRACTION.sub(_replace_fraction, text))


def _replace_fraction(match: re.Match[str]) -> str:
    integer_part, numerator, denominator = match[1], match[2] or match[3], match[4] or match[5]
    fraction = f"{numerator}/{denominator}".replace("-", "")
    if (numerator + denominator).count("-") == 1:
        return f"{integer_part} × -{fraction}" if integer_part else f"-{fraction}"
    return f"{integer_part} {fraction}" if integer_part else fraction


def _replace_command(match: re.Match[str]) -> str:
    # Without the space, the digit in \log2 would be part of a name.
    return _SYMBOLS.get(match[1], f"{match[0]} " if match[2] else match[0])


_CONTEXT_LENGTH = 48

_GREEK = r"[α-λν-ω]"  # Without mu, which is a unit prefix.
_VARIABLE = r"(?<![A-Za-z'\u2019<\\/])[a-z]"
_SYMBOLIC = rf"(?:{_VARIABLE}|\d[a-z]|{_GREEK}|\bpi|[}}²³∞]|[√^]\ ?\d+|[a-z\d]\([^()]*\))"
_OPERAND = rf"(?:[\d)%]|{_SYMBOLIC})"
_FUNCTION = r"(?:sqrt|cbrt|log(?:_?\d+|_\{\w+\}|[₀-₉]+)?|ln|exp|(?:arc)?(?:sin|cos|tan)h?|mod)"
_CJK_NUMERAL = "[一二三四五六七八九十百千万萬亿億兆만억천]"
# LaTeX commands that leave the value of an adjacent number unchanged.
_NEUTRAL_COMMAND = (
    r"(?:boxed|fbox|text[a-z]*|math[a-z]+|mbox|underline|(?:[Ll]ong)?[Rr]ightarrow|to|implies|therefore|sim"
    r"|begin|end|mu|Omega|circ|[lc]?dots|checkmark|(?:black)?square|euro|pounds|n[A-Z]?[a-z]*)(?![A-Za-z])"
)

_QUANTITY_PREFIX = re.compile(
    rf"""
    (?:
        (?: [√∛∜±∓×÷⋅≤≥≠∫^] | √\[\d+\] | \b{_FUNCTION} | \\(?!{_NEUTRAL_COMMAND})[A-Za-z]+
          | (?i: \b(?:root|log|logarithm|square|cube|power|half|third|quarter)\ of | \b(?:negative|minus) )
          | {_OPERAND} (?: \ ?[+/·] | \ \* (?=\ ) | \*\*?(?!\ ) ) | \w\ \+(?=\ ) | [A-Za-z][+/]
          | \d\ \(?(?:in\ )?base | \d\ (?: [x:] | times | plus | over | divided\ by )
          | {_SYMBOLIC} \ ?[-−–] | {_VARIABLE} \ ?[<>]=? | != | \+/?-
          | [(\[{{] \ ?-?[\d./]+ (?:,\ ?-?[\d./]+)* ,
          | \d\ ?(?: hundred | thousand | [mb]illion ) (?=\ \d*$)
        ) \ * (?: [(\[{{|] \ * )* (?: \\?[$€£¥₹] )?
        | (?: [\d)}}] | {_VARIABLE} ) (?: \( | _?\{{ ) \ * | [\d)}}] _ | \d [~\uff5e\u301c]
        | (?: \d\ ?{_CJK_NUMERAL}+ \ ? | 分之 | [负負] | 根号 | {_GREEK} )
    )\Z
    """,
    re.VERBOSE,
)
# A minus sign after one of these is a subtraction.
_MINUEND = re.compile(rf"{_SYMBOLIC} ?\Z")
_QUANTITY_SUFFIX = re.compile(
    rf"""
    [)\]}}]* (?:
        \ * (?: [√∛∜±∓×÷⋅∞] | {_GREEK} | pi\b | {_FUNCTION}\b | \\(?!{_NEUTRAL_COMMAND})[A-Za-z]+ )
        | \^ | [⁰¹²³⁴-⁹ⁿ₀-₉\u0305\u0307] | _[{{\d] | \.(?: \\(?:overline|bar|dot) | \(\d )
        | (?: \+ | \ \+\ ? ) [\w(\\√]
        | \ ?[-−*/·]\ ? (?: [abcnxyzi]\b(?![-'\ ][a-z]) | \(?[√π] | pi\b | {_FUNCTION}\b )
        | [*/]\( | \ [*/]\ \( | !! | [~\uff5e\u301c]\d
    )
    | (?! x\ (?:faster|slower|more|less|higher|lower|larger|smaller|bigger|cheaper|as)\b )
      (?: [abeijnqrxyzKMB] | xy ) (?![A-Za-z]) | \([a-z][-+)\ ]
    | \ ?{_CJK_NUMERAL} (?![克米瓦卡帕焦赫分共])
    | (?i: [-\ ] (?:
        squared | cubed | factorial | to\ the\ power | and\ (?:a|one|two|three)[-\ ](?:half|third|quarter)s?
        | halves | thirds | fourths | fifths | tenths | hundredths | thousandths
        | (?:hundred|thousand|[mb]illion|trillion|quadrillion|milliard|mill[oó]n|milh)\w*
        | mil | mln | mio | mrd | млн | млрд | тыс\w* | миллион\w*
    ) \b )
    """,
    re.VERBOSE,
)
# The last component of a measurement in mixed units, as in 3 hours 20 minutes.
_MAJOR_UNIT = re.compile(
    r"\d ?(?:years?|days?|h|hours?|hrs?|m|min|minutes?|feet|foot|ft|pounds?|lbs?|dollars?|[°'\u2032])"
    r",? ?(?:and )?\Z"
)
_MINOR_UNIT = re.compile(
    r""" ?(?:(?:month|hour|minute|min|second|sec|ounce|cent)s?\b|(?:inch|inches|oz|cm)\b|['"\u2032\u2033])"""
)


def expand_to_quantity(text: str, start: int, end: int) -> str:
    """Return the numeral `text[start:end]`, with any adjacent text that changes its value."""
    context_start = max(0, start - _CONTEXT_LENGTH, text.rfind("\n", max(0, start - _CONTEXT_LENGTH), start))
    before = _QUANTITY_PREFIX.search(text, context_start, start)
    if not before and text[start] in "-−–":
        before = _MINUEND.search(text, context_start, start)
    after = _QUANTITY_SUFFIX.match(text, end, end + _CONTEXT_LENGTH)
    if not before and not after and (minor_unit := _MINOR_UNIT.match(text, end)):
        before = _MAJOR_UNIT.search(text, context_start, start)
        after = minor_unit if before else None
    return text[before.start() if before else start : after.end() if after else end]
