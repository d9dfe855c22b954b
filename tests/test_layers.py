"""The direction of imports. It is what keeps a method away from the true labels."""

import ast
import re
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "rslr"
# Lowest first. A module imports from its own folder and from earlier layers, never from its layer's other names.
LAYERS = [
    {"errors"},
    {"base"},
    {"settings"},
    {"methods", "tasks", "images", "networks"},
    {"pretrained"},
    {"problem"},
    {"training"},
    {"algorithm"},
    {"baselines", "plus"},
    {"config", "models"},
    {"datasets"},
    {"runs"},
    {"own", "paper", "course"},
    {"cli"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
MODULES = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("[!_]*.py")]


def imported_by(module):
    """The top-level names of the package that `module` imports, inside functions too."""
    package, names = ".".join(["rslr", *module.parent.parts]), set()
    for node in ast.walk(ast.parse((PACKAGE / module).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{origin}.{alias.name}" for alias in node.names}
    return {name.split(".")[1] for name in names if name.startswith("rslr.")} - {"__version__"}


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_a_module_imports_only_from_lower_layers(module):
    own = module.parts[0].removesuffix(".py")
    assert not {name for name in imported_by(module) - {own} if LEVEL[name] >= LEVEL[own]}


def test_the_true_labels_lie_above_every_method():
    from rslr.datasets.benchmark import Truth

    holder = Truth.__module__.split(".")[1]
    assert all(LEVEL[name] < LEVEL[holder] for name in ("algorithm", "baselines", "plus", "training", "problem"))


def test_every_name_in_the_docs_list_exists():
    rows = re.findall(r"^\| `(rslr.*?)` \| (.*?) \|", (PACKAGE.parent / "docs/python.md").read_text("utf-8"), re.M)
    names = [(module, name) for module, listed in rows for name in re.findall(r"`(\w+)`", listed)]
    assert len(names) > 30 and not [name for module, name in names if not hasattr(import_module(module), name)]


RELEASED_NAMES = {
    "rslr": "Config run Model RSLRPlusClassifier Method register",
    "rslr.baselines.catalogue": "BASELINES",
    "rslr.errors": "Collapsed InputError TrainingError",
    "rslr.methods": "BUDGET",
    "rslr.models": "LAYERS",
    "rslr.networks": "Predictor three_layer_head",
    "rslr.own.adapt": "adapt",
    "rslr.own.predict": "predict",
    "rslr.paper.grids": "Grid Study per_method",
    "rslr.paper.reproducing": "reproduce",
    "rslr.paper.studies": "table7",
    "rslr.plus.confusions": "Confusions",
    "rslr.plus.sampling": "sample_classes",
    "rslr.plus.settings": "PlusSettings",
    "rslr.settings": "BudgetSettings setting",
    "rslr.training": "sgd",
}


@pytest.mark.parametrize("module", RELEASED_NAMES)
def test_the_names_in_released_docs_stay_where_they_are(module):
    assert not [name for name in RELEASED_NAMES[module].split() if not hasattr(import_module(module), name)]
