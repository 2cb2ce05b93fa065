"""The floor plan that docs/architecture.md describes."""

import ast

from tests.runs import ROOT

PACKAGE = ROOT / "ultravox"
# A module imports from its own line and later ones.
ORDER = [
    {"__init__", "__main__", "train", "evaluate", "infer", "export", "prepare", "plan", "bench", "demo", "serve"},
    {"api"},
    {"benchmark", "publishing", "preparing", "planning", "serving"},
    {"training"},
    {"evaluation"},
    {"engine"},
    {"data"},
    {"runs"},
    {"runtime", "cli"},
    {"model"},
]
LEVELS = {name: level for level, names in enumerate(ORDER) for name in names}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_and_the_model_stands_alone():
    upward = []
    for file in PACKAGE.rglob("*.py"):
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in (name for name in imports(file) if name.startswith("ultravox.")):
            if LEVELS[name.split(".")[1]] < LEVELS[own]:
                upward.append((str(file.relative_to(PACKAGE)), name))
    assert upward == []


def test_in_training_only_the_run_and_its_setup_see_all_the_settings():
    files = [file.relative_to(PACKAGE / "training") for file in PACKAGE.glob("training/**/*.py")]
    seeing = {file.parts[0] for file in files if "TrainSettings" in (PACKAGE / "training" / file).read_text()}
    assert seeing == {"run.py", "setup"}
