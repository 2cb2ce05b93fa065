"""The floor plan that docs/architecture.md describes."""

import ast

from tests.runs import ROOT

PACKAGE, TESTS = ROOT / "ultravox", ROOT / "tests"
# Samples of what releases stored, and the tests that need an environment of their own.
OWN_FOLDERS = {"finetuning", "formats", "gguf", "gpu", "xla"}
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


def test_publishing_imports_nothing_of_training():
    names = [name for file in (PACKAGE / "publishing").rglob("*.py") for name in imports(file)]
    assert [name for name in names if name.startswith("ultravox.training")] == []


def test_no_test_imports_a_test_module():
    names = [(file.name, name) for file in TESTS.rglob("*.py") for name in imports(file) if name.startswith("tests.")]
    assert [(file, name) for file, name in names if ".test_" in name] == []


def test_each_folder_of_tests_names_a_folder_of_the_package():
    folders = {file.parent.relative_to(TESTS) for file in TESTS.rglob("test_*.py")}
    assert {str(folder) for folder in folders if not (PACKAGE / folder / "__init__.py").exists()} == OWN_FOLDERS
