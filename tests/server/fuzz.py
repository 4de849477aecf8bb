"""Random requests for every route that takes a body. A case is decided by its number alone.

Bodies follow the server's own OpenAPI document, so a new route or field is covered without a change here. Most are
valid and reach the engine. The others have one value swapped, or their bytes damaged.
"""

import json
import random

TEXTS = [
    *("", " ", "a", "Hello", "The rain\n", "é", "😀", "\u2028", "\0", "\r\n", '"', "\\", "{", "{{ x }}", "%s", "null"),
    *("<|im_end|>", "<think>", "</think>", "<tool_call>", '{"a": 1}', "[1]", "-1", "weather", "a" * 300),
]
NUMBERS = [0, 1, -1, 2, 127, 128, 129, 287, 288, 2047, 2048, 2**31, 2**63 - 1, 2**63, -(2**63) - 1, 10**30]
NUMBERS += [0.5, -0.0, 1.0, 1e-7, 1e-45, 5e-324, 1e38, 1e308, -1e308]
NAMES = ["a", "b", "weather", "", "a b", "é", '"', "$ref", "type", "a/b~c"]
SCHEMAS = ("parameters", "json", "guided_json", "format")
CAPS = ("max_tokens", "max_output_tokens", "n_predict")
ATOMS = [*"ab0 .é😀^$", r"\d", r"\w", r"\s", r"\b", r"\1", r"\p{L}", r"\x00", r"\n", "[a-z]", "[^a]", r"[^\s\S]", "()"]
REPEATS = ["*", "+", "?", "*?", "++", "{0}", "{2}", "{1,3}", "{3,1}", "{50,}", "{1000}", "{200000}", "{99999999999}"]
KEYWORDS = {
    "integer": ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"],
    "number": ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"],
    "string": ["minLength", "maxLength"],
    "array": ["minItems", "maxItems"],
    "object": ["minProperties", "maxProperties"],
}


def routes(document):
    """The shape of each route's body, by path."""
    bodies = {path: methods.get("post", {}).get("requestBody") for path, methods in document["paths"].items()}
    return {path: body["content"]["application/json"]["schema"] for path, body in bodies.items() if body}


def case(document, number):
    """A path, and the bytes of a body."""
    fuzzer = Fuzzer(document, number)
    shapes = routes(document)
    path = fuzzer.choice([*shapes, "/v1/chat/completions", "/v1/chat/completions", "/v1/completions"])
    return path, fuzzer.body(shapes[path])


class Fuzzer(random.Random):
    def __init__(self, document, seed):
        super().__init__(seed)
        self.shapes = document["components"]["schemas"]

    def chance(self, share):
        return self.random() < share

    def some(self, make, most=3):
        return [make() for _ in range(self.randint(1, most))]

    def body(self, shape):
        body = self.fitting(shape)
        fields = self.resolved(shape)["properties"]
        body |= {cap: self.randint(1, 12) for cap in CAPS if cap in fields}
        if "stream" in fields:
            body["stream"] = self.chance(0.3)
        for names, share in ((("prompt", "messages"), 0.9), (("tools",), 0.2), (("structured_outputs",), 0.2)):
            if (known := sorted(fields.keys() & names)) and not body.keys() & names and self.chance(share):
                name = self.choice(known)
                body[name] = self.fitting(fields[name], name)
        if self.chance(0.3):
            body = self.mutated(body)
        data = json.dumps(body, ensure_ascii=self.chance(0.5)).encode()
        if self.chance(0.04):
            at = self.randrange(len(data))
            damage = self.choice([b"", b"\xff", b"\\ud800", b"NaN", b"1e999", b"[" * 500, b"9" * 5000])
            data = data[:at] + damage + data[at + self.choice([0, 1, len(data)]) :]
        return data

    def resolved(self, shape):
        return self.shapes[shape["$ref"].rpartition("/")[2]] if "$ref" in shape else shape

    def fitting(self, shape, name=""):
        """A value of that shape. `name` is its field's, and picks a generator for what a shape cannot describe."""
        shape = self.resolved(shape)
        if forms := shape.get("anyOf") or shape.get("oneOf"):
            return self.fitting(self.choice([form for form in forms if form.get("type") != "null"]), name)
        if "const" in shape or "enum" in shape:
            return self.choice(shape.get("enum") or [shape["const"]])
        if properties := shape.get("properties"):
            share = min(0.6, 2.5 / len(properties))
            chosen = [key for key in properties if key in shape.get("required", ()) or self.chance(share)]
            return {key: self.fitting(properties[key], key) for key in chosen}
        match shape.get("type"):
            case "object" | "string" | None if "schema" in name or name in SCHEMAS:
                return json.dumps(self.schema()) if shape.get("type") == "string" else self.schema()
            case "object" | "string" if name == "structural_tag":
                return json.dumps(self.structural_tag()) if shape["type"] == "string" else self.structural_tag()
            case "object" if name == "logit_bias":
                return {str(self.randrange(290)): self.choice([-100, -1, 0.5, 100]) for _ in range(3)}
            case "object":
                return {self.choice([*NAMES, "enable_thinking", "messages"]): self.junk() for _ in range(2)}
            case "array":
                return self.some(lambda: self.fitting(shape.get("items", {}), name))
            case "string":
                return self.text(name)
            case "integer" | "number" if self.chance(0.1):
                return self.choice(NUMBERS)
            case "integer":
                return self.randint(int(shape.get("minimum", 0)), int(min(shape.get("maximum", 5), 5)))
            case "number":
                return self.uniform(shape.get("minimum", 0), shape.get("maximum", 1))
            case "boolean":
                return self.chance(0.6)
        return self.junk()

    def text(self, name):
        if "regex" in name:
            return self.regex()
        if "grammar" in name or name in ("ebnf", "definition"):
            return self.grammar()
        usual = {"model": "model", "name": "weather", "arguments": '{"a": 1}'}
        return usual[name] if name in usual and self.chance(0.85) else "".join(self.some(lambda: self.choice(TEXTS)))

    def structural_tag(self):
        begin = self.choice(["<f>", "<f>", "<think>", ""])
        triggers = [begin[: self.randint(1, 3)]]
        end = self.choice(TEXTS)
        if self.chance(0.5):
            return {"structures": [{"begin": begin, "schema": self.schema(), "end": end}], "triggers": triggers}
        tag = {"begin": begin, "content": {"type": "json_schema", "json_schema": self.schema()}, "end": end}
        return {"type": "structural_tag", "format": {"type": "triggered_tags", "triggers": triggers, "tags": [tag]}}

    def junk(self, depth=2):
        if depth and self.chance(0.3):
            items = [self.junk(depth - 1) for _ in range(self.randint(0, 3))]
            return items if self.chance(0.5) else {self.choice(NAMES): item for item in items}
        return self.choice([None, True, False, self.choice(TEXTS), self.choice(NUMBERS), self.choice(NUMBERS)])

    def mutated(self, value):
        """With one value, at any depth, dropped, repeated or swapped for junk."""
        if not isinstance(value, dict | list) or not value or self.chance(0.05):
            return self.junk()
        key = self.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        if self.chance(0.1) and key not in CAPS:
            del value[key]
        elif isinstance(value, list) and self.chance(0.1):
            value *= 20
        else:
            value[key] = self.mutated(value[key])
        return value

    def regex(self, depth=3):
        if not depth or self.chance(0.25):
            return self.choice(ATOMS) if self.chance(0.97) else self.choice("()[]{}\\|*/")
        a = self.regex(depth - 1)
        b = self.regex(depth - 1)
        group = self.choice(["(", "(", "(?:", "(?i:", "(?=", "(?P<n>"])
        return self.choice([a + b, f"{a}|{b}", f"{group}{a}){b}", f"({a}){self.choice(REPEATS)}"])

    def grammar(self):
        """Lark or GBNF, with rules that may recurse, be empty or be missing."""
        first, sign = self.choice([("start", ":"), ("root", " ::=")])

        def item():
            pattern = f"/{self.regex(1)}/" if first == "start" else self.choice(["[a-z]", "[^a]", "."])
            atom = self.choice([first, "x", "y", json.dumps(self.choice(TEXTS)), '"a"', pattern, pattern])
            return atom + (self.choice(REPEATS) if self.chance(0.2) else "")

        rules = [first, "x", "y"][: self.choice([2, 3, 3, 3])]
        return "\n".join(f"{rule}{sign} {' | '.join(self.some(lambda: ' '.join(self.some(item))))}" for rule in rules)

    def schema(self):
        definitions = {name: self.subschema(2) for name in "xy"}
        if self.chance(0.03):
            length = self.choice([30, 1000])
            definitions |= {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(length)}
            definitions |= {"x": {"$ref": "#/$defs/d0"}, f"d{length}": self.subschema(1)}
        return self.subschema(3, "object" if self.chance(0.6) else None) | {"$defs": definitions}

    def subschema(self, depth, kind=None):
        def inner():
            return self.subschema(depth - 1) if depth and self.chance(0.9) else self.choice([{}, True, False])

        kind = kind or self.choice([*KEYWORDS, "boolean", "null", "enum", "$ref", "anyOf", "allOf", "oneOf"])
        if kind == "$ref":
            return {kind: self.choice(["#", "#/$defs/x", "#/$defs/x", "#/$defs/y", "#/$defs/none", "#/type", ""])}
        if kind in ("enum", "anyOf", "allOf", "oneOf"):
            return {kind: self.some(self.junk if kind == "enum" else inner)}
        schema = {"type": kind if self.chance(0.9) else [kind, "null"]}
        for keyword in KEYWORDS.get(kind, ()):
            if self.chance(0.15):
                schema[keyword] = self.choice(NUMBERS) if self.chance(0.4) else self.randint(0, 5)
        if kind == "object":
            schema["properties"] = {name: inner() for name in self.sample(NAMES, self.randint(0, 3))}
            schema["required"] = [name for name in schema["properties"] if self.chance(0.6)]
            schema["additionalProperties"] = self.choice([False, False, inner()])
        elif kind == "array":
            schema |= {"items": inner()} if self.chance(0.8) else {"prefixItems": self.some(inner)}
        elif kind == "string" and self.chance(0.4):
            schema |= self.choice([{"pattern": self.regex()}, {"format": self.choice(["date", "email", "uuid", "x"])}])
        if self.chance(0.03):
            schema[self.choice(["not", "if", "const", "default", "patternProperties", "x-guidance"])] = self.junk()
        return schema
