"""Detection of card numbers, national ids, passwords and keys in text.

Every built-in pattern starts at a boundary or a fixed word and has a bounded lookahead, so scanning takes linear time.
"""

import re
import string
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple


class SecretSpan(NamedTuple):
    """The position and kind of a secret. If `is_certain` is false, the match may be ordinary data."""

    start: int
    end: int
    kind: str
    is_certain: bool = False


# `\b` is not sufficient: Chinese has no spaces around a number, and in JSON a line starts right after the "n" of `\n`.
_START = r"(?:(?<![A-Za-z\d_])|(?<=\\[nrt]))"
_END = r"(?![A-Za-z\d_])"
_GAP = r"(?:[ \u00a0\u2009\u202f]{1,2}|[-.\u2013]| - )"
_NUMBER = rf"(?=\d){_START}(?<!\d\.)(?<!(?<!\w)\+)"

_CARD_SHAPES = [
    re.compile(_NUMBER + _GAP.join(rf"\d{{{digits}}}" for digits in groups) + _END)
    for groups in (["13,19"], [4, 4, 4, 4], [4, 4, 4, 4, 3], [4, 6, "4,5"], [4, 4, 4, "1,3"])
]
_ISSUED_CARD = re.compile(
    r"4(?:\d{12}|\d{15}|\d{18})|(?:5[1-5]|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}|(?:35|5[06-8]|6\d)\d{14,17}"
)
# One long number in ten passes the checksum by chance, so the words around it count too.
_REFERENCE = re.compile(
    r"(?:(?<![A-Za-z])[A-Za-z]{2,5}-|[/#]|(?:(?<=[a-z])I[Dd]s?|(?i:(?<![a-z])(?:ids?|uid|order|invoice|tracking|ticket"
    r"|ref|reference|serial|imei|sku|ean(?:-?13)?|upc|gtin|isbn|barcode|code|item|product|customer|user|account|record"
    r"|message|transaction|booking|shipment|parcel)(?:[ _]?(?:number|no\.?))?(?: is)?)|订单号?是?|单号是?)"
    r"[\"'\\ :=#\[\uff1a]{0,6})\Z"
)
# Words that rule out a national id. They are fewer than for a card, since a customer or an account can be known by one.
_REFERENCE_TO_GOODS = re.compile(
    r"(?i)(?:(?<![a-z])(?:ord|inv|ref|sku|trk|txn|po)-|(?:(?<![a-z])(?:order|invoice|tracking|ticket|reference|serial|"
    r"imei)(?:[ _]?(?:number|no\.?|id))?(?: is)?|订单号?是?|单号是?)[\"'\\ :=#\uff1a]{0,6})\Z"
)
_CARD_WORD = re.compile(
    r"(?i)(?<![a-z])(?<!gift.)(?<!sim.)(?<!loyalty.)(?<!id.)(?<!library.)(?:(?:credit|debit|master)?cards?"
    r"(?![ _]?id)(?:number|num|no)?|visa|amex|cc(?:num)?|pan"
    r"|(?:kredit)?karte(?:nnummer)?|carte|tarjeta|cartão)(?![a-z])|卡"
)
_IBAN_START = re.compile(r"(?i)(?<![a-z\d])[a-z]{2}\d\d(?: ?[a-z\d]{4}){0,4} \Z")
_GROUPS_BEFORE = re.compile(r"(?:\d{4} ){0,4}\Z")
_GROUPS_AFTER = re.compile(r"(?: \d{2,4}(?![\d/])){0,4}")
_CARD_LENGTH = re.compile(r"(?<!\d)\d{15,16}(?!\d)")

_SEPARATOR = r"[\"'\\]{0,2}[ \t]{0,8}(?:=>|[:=\uff1a])[ \t]{0,8}"
_VALUE = (
    r"(?:\\?\"(?P<double>(?:[^\"\\\n]|\\[^\"\n]|\\\"(?![,}\s])){1,200})\\?\"|['`\u2018\u201c](?P<single>[^\n]{1,200}?)"
    r"['`\u2019\u201d](?!\w)|(?P<bare>(?!')(?:[^\s\"\\\u3000-\u303f\uff0c]|\\(?![nr]))+))"
)
_PASSWORD = r"pass(?:word|wd|phrase|code|wort)|pwd|mot de passe|contraseña|(?<![a-z])(?:pin(?: code| number)?|cv[vc]2?)"
_KEY = r"(?:api|access|secret|private|licen[cs]e)[ _-]?key|(?:api|access|auth|refresh|session|bot)[ _-]?token|_secret"
_NOT_A_CURSOR = "".join(
    rf"(?<!{word}.)" for word in ("page", "next", "cursor", "continuation", "pagination", "sync", "resume")
)
_LABELLED_SECRET = re.compile(
    rf"(?i)(?:(?P<password>{_PASSWORD}|密码)|{_KEY}|(?<![a-z])(?:secret|{_NOT_A_CURSOR}token)(?=[\"'\\]{{0,2}} ?[:=]))"
    rf"(?:(?P<link>{_SEPARATOR})|(?: (?:for|of|on|to)(?: \S{{1,40}}){{1,3}}?)? (?:is|was|ist|est|es)(?: now| still)?:? "
    rf"|(?P<loose> to | )|[是为]\uff1a? ?)(?={_VALUE})"
)
# What source code and templates have in the place of a secret: a call, an attribute, a type, or a variable.
_SOURCE_CODE = re.compile(
    r"[A-Za-z_][A-Za-z_.]*(?:\((?:\)|\Z|[a-z_.]+[,)=]?\Z|')|\[(?:\Z|'|[A-Za-z]+\]?\Z)|<[A-Za-z]+>)"
    r"|(?:self|this|os|settings|config|process|request|req|args|env)\.[A-Za-z_.]+\Z"
    r"|(?:Secret(?:Str|Bytes|String)|String|Text|bytes|(?i:varchar|undefined))\Z|\$\{|\{\{|\$[A-Z_]+\Z|<[a-z_ -]+>|=\Z"
)
_VARIABLE = re.compile(r"[A-Za-z_]+(?:\.[A-Za-z_]+)*")
# In India a PIN code is a postal code, which has six digits.
_POSTAL_CODE = re.compile(r"[1-9]\d{5}")
_POSSESSIVE = re.compile(r"(?i)(?:my|your|his|her|new|card|atm|upi|sim|bank) \Z")
_SECRET_FIELD = re.compile(rf"(?i)(?:(?P<password>{_PASSWORD}|密码)|{_KEY}|^secret)\Z")
_CREDENTIALS = re.compile(r"(?i)(?:bearer|basic|token|digest) \S+|(?=.*\d)\S{20,}")
# What follows "my password is" when it is not the password.
_PROSE = re.compile(
    r"(?i)[a-z]{2,}(?:ed|ing|ly)|[\u4e00-\u9fff]+|not?|an?|the|my|your|his|her|our|their|too|very|so|on|in|at|for|to|of"
    r"|it|that|this|what|also|just|now|still|never|always|about|due|being|wrong|(?:in)?correct|(?:in)?valid|right|weak"
    r"|strong|long|short|old|new|lost|gone|reset|set|sent|safe|(?:in)?secure|secret|empty|blank|fine|ok|okay|good|bad"
    r"|broken|stolen|forgotten|hidden|shown|known|unknown|kept|different|same|case(?:-sensitive)?|optional|mandatory"
    r"|easy|hard|null|none|true|false|str|string|something|one|only|all|out|up|there|here|active|(?:un)?available"
)
# A flag or a status under a secret's name, as in `secret: "no"` or `has_password: 1`.
_FLAG_VALUE = re.compile(
    r"(?i)[01yn]|yes|no|true|false|on|off|null|none|n/?a|(?:not |un)?set|(?:en|dis)abled|(?:not )?required|optional"
    r"|(?:in)?valid|expired|missing|unknown|redacted|[*\u2022-]+"
)
_FLAG_NAME = re.compile(r"(?:[Ii]s|[Hh]as|IS|HAS)(?:[ _-]|(?<=[a-z])(?=[A-Z]))")
_MASKED = re.compile(r"\[[a-z_ ]{1,30}[\] ]|\[(?:card|national)\Z")

_TOKENS = re.compile(
    r"(?:(?<![A-Za-z\d_-])|(?<=\\[nrt]))(?:"
    r"sk-(?=[A-Za-z_-]{0,80}\d|[a-z_-]{0,80}[A-Z])[\w-]{20,}|[sr]k_(?:live|test)_\w{10,}|whsec_\w{20,}|gh[pousr]_\w{30,}"
    r"|github_pat_\w{30,}|glpat-[\w-]{20,}|xox[abeprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z\d]{16}|AIza[\w-]{35}"
    r"|(?:hf|npm|gsk)_[A-Za-z\d]{30,}|pypi-[\w-]{50,}|SG\.[\w-]{20,}\.[\w-]{20,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
    re.ASCII,
)
_BEARER = re.compile(r"(?i)(?:bearer|authorization: basic) (?=[a-z]{0,80}[\d_.=-]\S)([\w.~+/=-]{12,})", re.ASCII)
_PRIVATE_KEY = re.compile(r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,8}-----.*?(?:-----END [A-Z ]+-----|\Z)")
# Every id and card has six digits close together, and every name of a secret has one of these stems.
# Most text has neither, and checking that is far quicker than running the patterns.
_SIX_DIGITS = re.compile(r"\d(?:\D{0,3}\d){5}")
_NAME_STEMS = ("pass", "pwd", "contrase", "pin", "cv", "密码", "key", "token", "secret")
_NAME_WORDS = re.compile(r"pass[wpc]|passe|pwd|contrase|pin(?![a-z])|cv[vc]|密码|key|token|secret")
_TOKEN_STEMS = (
    *("sk-", "k_live_", "k_test_", "whsec_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "xox"),
    *("AKIA", "ASIA", "AIza", "hf_", "npm_", "gsk_", "pypi-", "SG.", "eyJ"),
)
_URL_PASSWORD = re.compile(r"://[^\s:/@]{0,100}:([^\s/]{1,200})@")


def _passes_luhn_check(digits: str) -> bool:
    return sum(sum(divmod(int(digit) * (1 + index % 2), 10)) for index, digit in enumerate(reversed(digits))) % 10 == 0


def _is_valid_chinese_id(number: str) -> bool:
    total = sum(int(digit) * 2 ** (17 - index) for index, digit in enumerate(number[:17]))
    return "10X98765432"[total % 11] == number[17].upper()


def _is_valid_spanish_id(number: str) -> bool:
    return "TRWAGMYFPDXBNJZSQVHLCKE"[int(number[:8]) % 23] == number[-1]


_ID_NAMES = (
    r"ssn|social (?:security|insurance)|national (?:id(?:entity)?|insurance)|passport|aadhaa?r|tax(?:payer)? id"
    r"|id(?:entity)? card|driver'?s licen[cs]e"
)
_UK_ID = rf"(?=[A-Z]){_START}([A-CEGHJ-PR-TW-Z][A-CEGHJ-NPR-TW-Z](?: ?\d\d){{3}} ?[A-D]){_END}"
_LABELLED_ID = re.compile(
    rf"(?i)(?:(?<![a-z])(?:{_ID_NAMES})|身份证|护照)(?:[ _]?(?:number|no\.?|id)|号码?)?(?: is|是)?"
    rf"[\"'\\ :=#\uff1a]{{1,6}}(?!\d{{4}}-\d\d-\d\d{_END})([a-z]{{0,3}}\d(?:[ .-]?\d){{5,17}}[a-z]?){_END}"
)
_ID_STEMS = ("ssn", "social", "national", "passport", "aadha", "tax", "card", "licen", "身份证", "护照")
# Each entry is a pattern, a check of its match, and a shape such as `000-00-0000`. The pattern runs only on a text
# whose outline holds that shape.
_NATIONAL_ID_FORMATS: list[tuple[re.Pattern[str], Callable[[str], bool], str]] = [
    (re.compile(pattern), is_valid, outline)
    for pattern, is_valid, outline in (
        (rf"{_NUMBER}(?<!-)(?!000|666)(\d{{3}}-(?!00)\d\d-(?!0000)\d{{4}}){_END}(?!-\d)", bool, "000-00-0000"),  # US
        (rf"{_NUMBER}(\d{{6}}(?:19|20)\d\d[01]\d[0-3]\d{{4}}[\dXx]){_END}", _is_valid_chinese_id, "0" * 17),
        (rf"{_NUMBER}(?<!-)(\d{{8}}-?[A-Z]){_END}", _is_valid_spanish_id, "0" * 8),
        (rf"{_NUMBER}(\d{{3}}\.\d{{3}}\.\d{{3}}-\d\d){_END}", bool, "000.000.000-00"),  # Brazil
        (_UK_ID, bool, "AA"),
    )
]
_OUTLINE_TABLE = str.maketrans(string.digits + string.ascii_uppercase, "0" * 10 + "A" * 26)
_CARD_OUTLINE = re.compile(rf"0000(?=(?:{_GAP}?0){{9}})")


def _build_outline(text: str) -> str:
    """Return `text` with each digit replaced by 0, and each capital letter by A."""
    return (text if text.isascii() else re.sub(r"\d", "0", text)).translate(_OUTLINE_TABLE)


def _is_labelled_as_reference(text: str, start: int) -> bool:
    return bool(_REFERENCE.search(text, max(0, start - 30), start))


def _find_card_numbers(text: str, outline: str) -> Iterator[SecretSpan]:
    has_id_list: bool | None = None
    for outline_match in _CARD_OUTLINE.finditer(outline):
        match = _match_card_number(text, outline_match.start())
        if not match or _IBAN_START.search(text, max(0, match.start() - 30), match.start()):
            continue
        if _is_labelled_as_card(text, match):
            yield SecretSpan(*match.span(), "card number", is_certain=True)
        elif not match[0].isdecimal():
            if not _is_part_of_longer_number(text, match):
                yield SecretSpan(*match.span(), "card number")
        elif len(match[0]) in (15, 16) and not _is_labelled_as_reference(text, match.start()):
            has_id_list = _contains_id_list(text) if has_id_list is None else has_id_list
            if not has_id_list:
                yield SecretSpan(*match.span(), "card number")


def _match_card_number(text: str, start: int) -> re.Match[str] | None:
    for shape in _CARD_SHAPES:
        if match := shape.match(text, start):
            digits = "".join(str(int(character)) for character in match[0] if character.isdecimal())
            if _ISSUED_CARD.fullmatch(digits) and _passes_luhn_check(digits):
                return match
    return None


def _is_labelled_as_card(text: str, match: re.Match[str]) -> bool:
    """Return whether a word for a card follows the number, or precedes it with no other label in between."""
    start, end = match.span()
    preceding_text = re.split(r'\d{13}|",|\.\s', text[max(0, start - 50) : start])[-1]
    if _CARD_WORD.search(preceding_text):
        return not (match[0].isdecimal() and _is_labelled_as_reference(text, start))
    following_match = re.match(r"(?i) (?:is |was |\()(?:\w+ ){0,3}\w+", text[end : end + 40])
    return bool(following_match and _CARD_WORD.search(following_match[0]))


def _is_part_of_longer_number(text: str, match: re.Match[str]) -> bool:
    """Return whether the match is part of a longer number, such as a tracking number in groups of four.

    An adjacent year, security code or second card number does not count.
    """
    preceding_groups = _GROUPS_BEFORE.search(text, max(0, match.start() - 20), match.start())
    following_groups = _GROUPS_AFTER.match(text, match.end())
    return (
        5
        < sum(map(str.isdecimal, "".join(groups[0] for groups in (preceding_groups, following_groups) if groups)))
        < 15
    )


def _contains_id_list(text: str) -> bool:
    """Return whether most numbers of card length fail the Luhn check. The others then pass it only by chance."""
    numbers = [match[0] for match in islice(_CARD_LENGTH.finditer(text), 200)]
    return sum(map(_passes_luhn_check, numbers)) * 3 <= len(numbers) and not _CARD_WORD.search(text)


def _find_labelled_secrets(text: str) -> Iterator[SecretSpan]:
    """Yield the values that follow a label such as "password"."""
    position = 0
    while match := _LABELLED_SECRET.search(text, position):
        group_name = next(name for name in ("double", "single", "bare") if match[name])
        value = match[group_name].rstrip(".,;)}\\") if group_name == "bare" else match[group_name]
        # A long value is not read again for names inside it.
        position = match.end(group_name) if len(value) > 40 else match.end()
        if value and not _MASKED.match(value) and _is_secret_value(text, match, value, is_quoted=group_name != "bare"):
            yield SecretSpan(
                match.start(group_name),
                match.start(group_name) + len(value),
                "password" if match["password"] else "key",
            )


def _is_secret_value(text: str, match: re.Match[str], value: str, *, is_quoted: bool) -> bool:
    label = (match["password"] or "").lower()
    separator = match["link"] or ""
    if _FLAG_VALUE.fullmatch(value):
        return False
    if label.startswith(("pin", "cv")):
        is_postal_code = _POSTAL_CODE.fullmatch(value) and (match["loose"] or label == "pin code")
        return (
            value.isdecimal()
            and len(value) >= 3
            and not (is_postal_code and not _POSSESSIVE.search(text, max(0, match.start() - 6), match.start()))
        )
    if is_quoted:
        return not value.startswith(("${", "{{"))
    if separator and (_SOURCE_CODE.match(value) or (label == "pwd" and value.startswith("/"))):
        return False
    if (
        "=" in separator
        and _VARIABLE.fullmatch(value)
        and (separator == " = " or value.lower().endswith(label or "token"))
    ):
        return len(value) >= 32
    if match["loose"]:
        return len(value) >= 6 and bool(re.search(r"\d", value)) and not re.fullmatch(r"\d+[-/].*", value)
    if label:
        return not _PROSE.fullmatch(value.rstrip("!?")) or bool(separator and len(value) > 6)
    return len(value) >= 16 or (len(value) >= 6 and not value.isalpha())


def find_secrets(text: str) -> Iterator[SecretSpan]:
    """Yield the secrets in `text`. The spans are unordered and can overlap."""
    folded_text = text.casefold()
    if _SIX_DIGITS.search(text):
        outline = _build_outline(text)
        yield from _find_national_ids(text, folded_text, outline)
        yield from _find_card_numbers(text, outline)

    for may_match, pattern, kind, is_certain in (
        ("PRIVATE KEY" in text, _PRIVATE_KEY, "key", True),
        (any(map(text.__contains__, _TOKEN_STEMS)), _TOKENS, "key", True),
        ("bearer" in folded_text or "basic" in folded_text, _BEARER, "key", False),
        ("://" in text, _URL_PASSWORD, "password", False),
    ):
        if may_match:
            yield from (SecretSpan(*match.span(pattern.groups), kind, is_certain) for match in pattern.finditer(text))

    if any(map(folded_text.__contains__, _NAME_STEMS)) and _NAME_WORDS.search(folded_text):
        yield from _find_labelled_secrets(text)


def _find_national_ids(text: str, folded_text: str, outline: str) -> Iterator[SecretSpan]:
    id_formats = [(pattern, is_valid) for pattern, is_valid, shape in _NATIONAL_ID_FORMATS if shape in outline]
    if any(map(folded_text.__contains__, _ID_STEMS)):
        id_formats.append((_LABELLED_ID, bool))
    for pattern, is_valid in id_formats:
        for match in pattern.finditer(text):
            if is_valid(match[1]) and not _REFERENCE_TO_GOODS.search(text, max(0, match.start() - 30), match.start()):
                yield SecretSpan(*match.span(1), "national id")


def classify_field(name: str, value: str) -> str | None:
    """Return the kind of secret that a JSON field's `name` indicates for `value`, or None."""
    if name.lower() == "authorization":
        return "key" if _CREDENTIALS.fullmatch(value) else None
    name_match = _SECRET_FIELD.search(name)
    if not name_match or _FLAG_NAME.match(name) or _FLAG_VALUE.fullmatch(value):
        return None
    if (name_match["password"] or "").lower().startswith(("pin", "cv")) and not value.isdecimal():
        return None
    return "password" if name_match["password"] else "key"
