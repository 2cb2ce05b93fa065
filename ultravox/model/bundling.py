"""Joins what a saved model's pipeline runs into the one file of code that its folder carries.

transformers loads remote code only from a flat folder. So the definitions that the four public classes reach are
written out in the order of their imports, and no two modules of this package may define the same name.
"""

import ast
import functools
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = "ultravox.model."
_PUBLIC = ("UltravoxConfig", "UltravoxModel", "UltravoxPipeline", "UltravoxProcessor")
_HEADER = '''"""An Ultravox config, model, processor and pipeline. `ultravox` joined this file from its source."""

import packaging.version
import transformers

if packaging.version.parse(transformers.__version__).release < ({numbers}):
    raise ImportError(
        f"This model needs transformers {oldest} or later, and {{transformers.__version__}} is installed. "
        "Run: pip install --upgrade 'transformers>={oldest}'"
    )
'''


@dataclass(frozen=True)
class _Definition:
    """A statement at the top level of a module, with the comments above it. An import has no `module`."""

    module: str | None
    text: str
    names: frozenset[str]
    uses: frozenset[str] = frozenset()


def _names_in(node: ast.AST, context: type) -> frozenset[str]:
    return frozenset(one.id for one in ast.walk(node) if isinstance(one, ast.Name) and isinstance(one.ctx, context))


def _imports(node: ast.Import | ast.ImportFrom) -> list[_Definition]:
    start = f"from {node.module} import" if isinstance(node, ast.ImportFrom) else "import"
    return [
        _Definition(None, f"{start} {ast.unparse(one)}", frozenset([one.asname or one.name.partition(".")[0]]))
        for one in node.names
    ]


def _read(module: str, seen: set[str]) -> list[_Definition]:
    """The module's definitions, after those of the modules that it imports."""
    if module in seen:
        return []
    seen.add(module)
    source = Path(__file__).parent.joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")
    (docstring, *body), lines, found = ast.parse(source).body, source.splitlines(), list[_Definition]()
    for earlier, node in zip([docstring, *body], body, strict=False):
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith(_PACKAGE):
            found += _read(str(node.module).removeprefix(_PACKAGE), seen)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            found += _imports(node)
        else:
            names = _names_in(node, ast.Store) if isinstance(node, ast.Assign | ast.AnnAssign) else frozenset()
            names |= {node.name} if isinstance(node, ast.FunctionDef | ast.ClassDef) else set()
            assert names, f"{module}, line {node.lineno}: a statement that defines nothing would be left out"
            text = "\n".join(lines[earlier.end_lineno : node.end_lineno]).strip("\n")
            found.append(_Definition(module, text, names, _names_in(node, ast.Load)))
    return found


@functools.cache
def bundle(oldest_transformers: str, unused: frozenset[str]) -> str:
    """`unused` names definitions that this model's config never reaches. What only they need is left out too."""
    definitions: dict[str, _Definition] = {}
    for one in _read("pipeline", set()):
        definitions.setdefault(one.text, one)
    needed, new = set[str](), set(_PUBLIC)
    while new:
        needed |= new
        new = {name for one in definitions.values() if one.names & new for name in one.uses} - needed - unused
    kept = [one for one in definitions.values() if one.names & needed]
    own = [name for one in kept if one.module for name in one.names]
    assert len(own) == len(set(own)), f"defined twice: {sorted({name for name in own if own.count(name) > 1})}"
    header = _HEADER.format(oldest=oldest_transformers, numbers=oldest_transformers.replace(".", ", "))
    parts, module = [header + "\n" + "\n".join(sorted(one.text for one in kept if one.module is None))], None
    for one in (one for one in kept if one.module):
        parts.append(one.text if one.module == module else f"# ---- {one.module} ----\n\n{one.text}")
        module = one.module
    return "\n\n\n".join(parts) + "\n"
