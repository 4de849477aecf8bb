"""The keywords of a string's schema as regular expressions, for strings that stand outside JSON."""

import re
from typing import Any

HEX = "[0-9a-fA-F]"
DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"([0-9]{{4}}-{DAY}|[0-9]{{2}}(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29)"
HOURS = "([01][0-9]|2[0-3]):[0-5][0-9]"
TIME = rf"{HOURS}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{HOURS})"
LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,40}[a-zA-Z0-9])?"
OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
GROUP = f"{HEX}{{1,4}}"
CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
# Each matches the usual spellings of its format, and nothing that the format forbids.
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": f"P([0-9]+W|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({CLOCK})?|{CLOCK})",
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@({LABEL}\.)+[a-zA-Z]{{2,}}",
    "hostname": rf"{LABEL}(\.{LABEL}){{0,4}}",
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "ipv6": f"{GROUP}(:{GROUP}){{7}}|({GROUP}(:{GROUP}){{0,2}})?::({GROUP}(:{GROUP}){{0,3}})?",
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{HEX}{{2}})+(#[a-zA-Z0-9._~/?=&-]*)?",
}
ENFORCED_FORMATS = tuple(FORMATS)  # by llguidance, inside JSON
FORMATS |= {f"uuid{n}": f"{HEX}{{8}}-{HEX}{{4}}-{n}{HEX}{{3}}-[89ab]{HEX}{{3}}-{HEX}{{12}}" for n in range(1, 9)}

# Patterns that libraries write with lookarounds, which no automaton here has, by how they start.
GENERATED = {
    ("email", r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"): FORMATS["email"],
    ("duration", r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)"): FORMATS["duration"],
    ("hostname", r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}"): FORMATS["hostname"],
    ("emoji", r"^(?=[\s\S]*[\p{Extended_Pictographic}"): r"\p{Extended_Pictographic}+",
}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"  # pydantic's, followed by the digits
DIGITS = re.compile(r"\\d\{0,(\d{1,3})\}\\\.\\d\{0,(\d{1,3})\}0\*\$")


def without_lookarounds(pattern: str, format: Any) -> str:
    """A generated pattern in a narrower form that can be enforced. Any other is left as it is."""
    for (its_format, start), narrower in GENERATED.items():
        if format == its_format and pattern.startswith(start):
            return f"^({narrower})$"
    if pattern == DECIMAL + r"\d*\.?\d*$":
        return r"^[+-]?[0-9]+(\.[0-9]+)?$"
    if pattern.startswith(DECIMAL) and (digits := DIGITS.search(pattern)):
        whole, places = int(digits[1]), int(digits[2])
        return "^[+-]?" + (f"[0-9]{{1,{whole}}}" if whole else "0") + (rf"(\.[0-9]{{1,{places}}})?$" if places else "$")
    return pattern


def whole_matches(schema: dict[str, Any]) -> list[str]:
    """Patterns that a string must all match from end to end."""
    named = str(schema.get("format"))
    patterns = [FORMATS[named]] if named in FORMATS else []
    if "minLength" in schema or "maxLength" in schema:
        least, most = (schema.get(keyword, "") for keyword in ("minLength", "maxLength"))
        patterns.append(f"(?s:.{{{_count(least) or 0},{_count(most)}}})")
    return patterns + ([whole_match(str(schema["pattern"]))] if "pattern" in schema else [])


def whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere. Anchors are understood only at the very ends of a pattern."""
    if pattern.startswith("^") and pattern.endswith("$"):
        return pattern
    anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = pattern.removeprefix("^").removesuffix("$" if anchored else "")
    return f"{'' if pattern.startswith('^') else '(?s:.*)'}(?:{inner}){'' if anchored else '(?s:.*)'}"


def string_pattern(schema: dict[str, Any]) -> str | None:
    """One pattern for the keywords of a string, if one can say them all."""
    if "pattern" in schema:  # zod's patterns spell out their formats
        return str(schema["pattern"]) if schema.keys() <= {"pattern", "format"} else None
    patterns = whole_matches(schema) if schema.keys() <= {"format", "minLength", "maxLength"} else []
    return f"^(?:{patterns[0]})$" if len(patterns) == 1 else None


def _count(number: Any) -> str:
    return str(int(number) if isinstance(number, float) else number)
