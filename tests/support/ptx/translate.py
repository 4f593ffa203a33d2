"""One PTX entry as C for `machine.h`. An opcode that matches no pattern in full is refused."""

from __future__ import annotations

import re
from typing import NamedTuple

from support.faults import Unsupported


class Program(NamedTuple):
    source: str
    param_types: list[str]
    #: Each instruction, with the line that it was compiled from.
    statements: list[str]


_INT = r"(?P<type>[su](?:16|32|64))"
_BITS = r"(?P<type>[bsu](?:16|32|64))"
_LOGIC = r"(?P<type>pred|b16|b32|b64)"
_ANY = r"(?P<type>pred|[bsuf](?:8|16|32|64))"
_F32 = r"(?P<ftz>\.ftz)?\.(?P<type>f32)"
_ORDER = "(?P<op>eq|ne|lt|le|gt|ge)"
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|"}
_OPERATORS.update(xor="^", eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">=")

#: Results, from operands read as the opcode's type (`a`, `b`, `c`) or as they are (`A` to `D`).
_EXACT = {
    rf"mov\.{_ANY}|cvta(\.to)?\.(global|local)\.u64": "{A}",
    rf"selp\.{_ANY}": "{C} & 1 ? {A} : {B}",
    rf"(?P<op>add|sub)\.{_INT}": "{A} {op} {B}",
    rf"(?P<op>and|or|xor)\.{_LOGIC}": "{A} {op} {B}",
    rf"not\.{_LOGIC}": "~{A}",
    rf"mul\.(lo|wide)\.{_INT}": "(u64){a} * {b}",
    rf"mad\.(lo|wide)\.{_INT}": "(u64){a} * {b} + {C}",
    rf"mul\.hi\.{_INT}": "(s128){a} * {b} >> {width}",
    rf"(?P<op>div|rem)\.{_INT}": "{a} {op} divisor({at}, {b})",
    rf"neg\.{_INT}": "-{A}",
    rf"abs\.{_INT}": "{a} < 0 ? -{A} : {A}",
    rf"min\.{_INT}": "MIN({a}, {b})",
    rf"max\.{_INT}": "MAX({a}, {b})",
    rf"shl\.{_BITS}": "(u32){B} < 64 ? {A} << {B} % 64 : 0",
    rf"shr\.{_BITS}": "(s128){a} >> MIN((u32){B}, 64)",
    r"shf\.l\.wrap\.(?P<type>b32)": "({B} << 32 | {a}) << {c} % 32 >> 32",
    r"shf\.r\.wrap\.(?P<type>b32)": "({B} << 32 | {a}) >> {c} % 32",
    rf"popc\.{_BITS}": "__builtin_popcountll({a})",
    rf"bfe\.{_INT}": "field({a}, {B}, {C}, ({type})-1 < 0)",
    rf"bfi\.{_BITS}": "insert({A}, {B}, {C}, {D})",
    r"prmt\.b32": "permute({A}, {B}, {C})",
    rf"setp\.{_ORDER}\.{_BITS}": "{a} {op} {b}",
    r"cvt\.(?P<to>[su]\d+)\.(?P<type>[su]\d+)": "({to}){a}",
    rf"cvt\.rn\.f32\.{_INT}": "bits({a}, 0)",
    r"cvt\.rzi(?P<ftz>\.ftz)?\.s32\.(?P<type>f32)": (
        "isnan({a}) ? 0 : (s32)fmax(fmin({a}, 2147483647.0), -2147483648.0)"
    ),
    r"cvt\.f32\.f16": "bits(from_half({A}), 0)",
    r"cvt\.rn\.f16\.(?P<type>f32)": "to_half({a})",
    r"cvt\.rn\.f16x2\.(?P<type>f32)": "(u32)to_half({a}) << 16 | to_half({b})",
    rf"(?P<op>add|sub|mul|div)\.rn{_F32}": "bits({a} {op} {b}, {ftz})",
    rf"(?P<op>add|sub){_F32}": "bits({a} {op} {b}, {ftz})",
    rf"fma\.rn{_F32}": "bits(fmaf({a}, {b}, {c}), {ftz})",
    rf"neg{_F32}": "bits(-{a}, {ftz})",
    rf"abs{_F32}": "bits(fabsf({a}), {ftz})",
    r"(min|(?P<max>max))(?P<ftz>\.ftz)?(?P<nan>\.NaN)?\.(?P<type>f32)": (
        "bits(extreme({a}, {b}, {max}, {nan}), {ftz})"
    ),
    rf"setp\.{_ORDER}{_F32}": "!isunordered({a}, {b}) && {a} {op} {b}",
    rf"setp\.{_ORDER}u{_F32}": "isunordered({a}, {b}) || {a} {op} {b}",
    rf"setp\.(num|(?P<nan>nan)){_F32}": "isunordered({a}, {b}) == {nan}",
}

#: A GPU may give other bits for these. ptxas may fuse a multiply that names no rounding.
_APPROXIMATE = r"(mul|\w+\.(full|approx))(\.ftz)?\.f32"

#: Instructions that are not one expression, and the methods that translate them.
_METHODS = {
    rf"ld\.param\.{_ANY}": "param",
    rf"(?P<verb>ld|st)(\.(?P<space>global|shared|local)(::cta)?)?(\.nc)?(\.v[24])?\.{_ANY}": "move",
    r"(atom|red)\.global\.gpu\.(relaxed|acq_rel)\.(?P<op>add|min|max|and|or|xor)\." + _BITS: "atom",
    r"(?P<verb>ld|st)matrix\.sync\.aligned\.m8n8\.x[124](?P<trans>\.trans)?\.shared\.b16": "matrix",
    r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32": "shuffle",
    r"redux\.sync\.(?P<op>add|min|max|and|or|xor)\.(?P<type>[bsu]32)": "reduce",
    r"vote\.sync\.ballot\.b32": "ballot",
    r"bar\.sync|bar\.warp\.sync|bra|bra\.uni|ret": "control",
}

_NAMES = {
    "%tid.x": "(u64)t->id",
    "%laneid": "(u64)lane",
    "global_smem": "(u64)SHARED_BASE",
    "__local_depot0": "(u64)t->local",
    **{f"%ctaid.{name}": f"ctaid[{axis}]" for axis, name in enumerate("xyz")},
    **{f"%nctaid.{name}": f"job->grid[{axis}]" for axis, name in enumerate("xyz")},
}

_TOKEN = re.compile(
    r"\.loc\s+(?P<file>\d+)\s+(?P<line>\d+)[^\n]*|(?P<label>[$\w]+):(?!:)|[{}]|(?P<text>\S[^;]*);"
)


def _combined(op: str, a: str, b: str) -> str:
    return f"{op.upper()}({a}, {b})" if op in ("min", "max") else f"{a} {_OPERATORS[op]} {b}"


def _items(operand: str) -> list[str]:
    return operand.strip("{}").split(",")


def _word(kind: str) -> str:
    """The integer type that moves a value of any type."""
    return kind.replace("f", "b")


class _Translator:
    def __init__(self, params: list[str]) -> None:
        self.params = params
        self.declared = {"_"}
        self.slots: dict[str, int] = {}
        self.at = 0

    def value(self, operand: str) -> str:
        if operand in _NAMES:
            return _NAMES[operand]
        if re.fullmatch(r"0[fd][0-9A-Fa-f]+", operand):
            return f"0x{operand[2:]}ul"
        if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|0|[1-9]\d*)U?", operand):
            return f"{int(operand.rstrip('U'), 0) % 2**64}ul"
        if not {operand, operand.rstrip("0123456789")} & self.declared:
            raise Unsupported(f"operand {operand}")
        return f"t->r[{self.slots.setdefault(operand, len(self.slots))}]"

    def address(self, operand: str) -> str:
        return " + ".join(map(self.value, operand.strip("[]").split("+")))

    def statement(self, text: str) -> str:
        guard = re.match(r"@(!?)(\S+)\s+", text)
        if guard:
            body = self.statement(text[guard.end() :])
            return f"if ({guard[1]}({self.value(guard[2])} & 1)) {{ {body} }}"
        opcode, *rest = text.split()
        operands = re.findall(r"\{.*?\}|[^,]+", "".join(rest))
        if re.fullmatch(r"mov\.b(16|32|64)", opcode) and "{" in text:
            return self.repack(int(opcode[5:]), *map(_items, operands))
        for pattern, action in (*_EXACT.items(), *_METHODS.items()):
            found = re.fullmatch(pattern, opcode)
            if found and pattern in _METHODS:
                return str(getattr(self, action)(found, *operands))
            if found:
                return self.formula(action, found.groupdict(), *operands)
        inexact = re.fullmatch(_APPROXIMATE, opcode)
        raise Unsupported(f"{opcode} is {'approximate' if inexact else 'not modelled'}")

    def formula(self, template: str, parts: dict[str, str], target: str, *sources: str) -> str:
        kind = parts.get("type") or "b64"
        fields: dict[str, object] = {**parts, "at": self.at, "width": kind[1:]}
        fields.update({flag: int(bool(parts.get(flag))) for flag in ("ftz", "max", "nan")})
        fields["op"] = _OPERATORS.get(parts.get("op", ""))
        for name, raw in zip("abcd", map(self.value, sources)):
            fields[name] = f"real({raw}, {fields['ftz']})" if kind == "f32" else f"({kind}){raw}"
            fields[name.upper()] = raw
        if len(sources) != len(set(re.findall(r"\{([a-d])\}", template.lower()))):
            raise Unsupported(f"{len(sources)} operands")
        return f"{self.value(target)} = {template.format(**fields)};"

    def repack(self, width: int, targets: list[str], sources: list[str]) -> str:
        give, take = width // len(sources), width // len(targets)
        parts = (f"(u64)(u{give}){self.value(x)} << {i * give}" for i, x in enumerate(sources))
        writes = (f"{self.value(x)} = all >> {i * take};" for i, x in enumerate(targets))
        return f"{{ u64 all = {' | '.join(parts)}; {' '.join(writes)} }}"

    def param(self, found: re.Match[str], target: str, source: str) -> str:
        name, _, offset = source.strip("[]").partition("+")
        word = f"job->params[{self.params.index(name)}] >> 8 * {offset or 0}"
        return f"{self.value(target)} = ({_word(found['type'])})({word});"

    def move(self, found: re.Match[str], first: str, second: str) -> str:
        loads = found["verb"] == "ld"
        where, registers = (second, _items(first)) if loads else (first, _items(second))
        size, way = f"{len(registers)} * sizeof *p", "READ" if loads else "WRITE"
        space = found["space"] or "local"
        pointer = f"in_{space}({self.at}, {self.address(where)}, {size}, {way})"
        form = "{1} = p[{0}];" if loads else "p[{0}] = {1};"
        copies = (form.format(*pair) for pair in enumerate(map(self.value, registers)))
        return f"{{ {_word(found['type'])} *p = {pointer}; {' '.join(copies)} }}"

    def atom(self, found: re.Match[str], *operands: str) -> str:
        target, where, source = ("_", *operands)[-3:]
        kind = found["type"]
        pointer = f"in_global({self.at}, {self.address(where)}, sizeof *p, WRITE)"
        new = _combined(found["op"], "old", f"({kind}){self.value(source)}")
        return f"{{ {kind} *p = {pointer}, old = *p; *p = {new}; {self.value(target)} = old; }}"

    def exchange(self, mask: str, offer: str) -> str:
        return f"EXCHANGE({self.at}, {self.value(mask)}, {offer});"

    def matrix(self, found: re.Match[str], first: str, second: str) -> str:
        loads = found["verb"] == "ld"
        where, registers = (second, _items(first)) if loads else (first, _items(second))
        code = self.exchange("-1", self.address(where))
        for i, register in enumerate(map(self.value, registers)):
            for half in (0, 1):
                cell = f"*matrix_cell({self.at}, lane, {i}, {half}, {int(bool(found['trans']))})"
                part = f"((u16 *)&{register})[{half}]"
                code += f" {part} = {cell};" if loads else f" {cell} = {part};"
        return code

    def shuffle(self, found: re.Match[str], target: str, a: str, b: str, c: str, mask: str) -> str:
        result = f"shuffle(SHFL_{found['mode']}, lane, {self.value(b)}, {self.value(c)})"
        return f"{self.exchange(mask, self.value(a))} {self.value(target)} = {result};"

    def reduce(self, found: re.Match[str], target: str, source: str, mask: str) -> str:
        kind, total = found["type"], self.value(target)
        step = _combined(found["op"], f"({kind}){total}", f"({kind})offers[i]")
        loop = f"{total} = offers[0]; for (int i = 1; i < LANES; i++) {total} = {step};"
        return f"{self.exchange(mask, self.value(source))} {loop}"

    def ballot(self, found: re.Match[str], target: str, source: str, mask: str) -> str:
        total = self.value(target)
        loop = f"{total} = 0; for (int i = 0; i < LANES; i++) {total} |= (offers[i] & 1) << i;"
        return f"{self.exchange(mask, self.value(source))} {loop}"

    def control(self, found: re.Match[str], *operands: str) -> str:
        if found[0] == "ret":
            return "t->waits = FINISHED; t->resume = -1; return;"
        if found[0] == "bar.warp.sync":
            return self.exchange(operands[0], "0")
        if found[0] == "bar.sync":
            if operands != ("0",):
                raise Unsupported("named barriers")
            return f"WAIT(FOR_BLOCK, {self.at});"
        check = f'if (t->executed > job->patience) FAIL({self.at}, "endless loop");'
        return f"{check} goto {operands[0]};"


def translate(ptx: str) -> Program:
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx))
    ptx = re.sub(r"//.*|\.pragma\s.*", "", ptx)
    entry = re.search(r"\.entry\s+\w+\s*\((.*?)\)[^{]*\{(.*?)(\n\}|\}\Z)", ptx, re.DOTALL)
    if not entry or ptx.count(".entry") > 1:
        raise Unsupported("anything but one entry")
    params = [param.split() for param in entry[1].split(",") if param.strip()]
    translator = _Translator([param[-1] for param in params])
    lines, statements, origin, uncounted, local_bytes = [], [], "", 0, 0
    for token in _TOKEN.finditer(entry[2]):
        text, code = " ".join((token["text"] or "").split()), ""
        if token["file"]:
            origin = f"{files.get(token['file'])}:{token['line']}"
        elif token["label"] and not re.match(r"\$L__(tmp|func)", token["label"]):
            code = f"{token['label']}:;"
        elif text.startswith(".reg "):
            translator.declared.update(re.findall(r"[ ,]([%\w]+)", text))
        elif depot := re.fullmatch(r"\.local .* \.b8 __local_depot0\[(\d+)\]", text):
            local_bytes = int(depot[1])
        elif text:
            translator.at, uncounted = len(statements), uncounted + 1
            statements.append(f"`{text}` from {origin}")
            try:
                code = translator.statement(text)
            except Unsupported as error:
                raise Unsupported(f"{error}: {statements[-1]}") from None
        if uncounted and re.search(r":;|goto|return", code):  # a basic block ends
            code, uncounted = f"t->executed += {uncounted}; {code}", 0
        lines.append(code)
    body = "\n".join(filter(None, lines))
    stops = re.findall(r"(?:EXCHANGE\(|FOR_BLOCK, )(\d+)", body)
    source = (
        f"#define REGISTERS {len(translator.slots)}\n#define LOCAL_BYTES {local_bytes}\n"
        '#include "machine.h"\n'
        "static void advance(Thread *t) {\nint lane = t->id % LANES;\nswitch (t->resume) {\n"
        + "".join(f"case {at}: goto resume_{at};\n" for at in stops)
        + f'}}\n{body}\nFAIL({translator.at}, "ran past the end");\n}}\n'
    )
    return Program(source, [param[1].lstrip(".") for param in params], statements)
