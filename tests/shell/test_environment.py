"""docs/environment.md lists every variable that the source reads."""

import ast
import fnmatch
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Names that reach `os.environ` through a table or a helper are known by their families.
FAMILIES = r"(OFFLOOM|OMPI?|G?OMP|ACC|ROC[MR]|HIP|HSA|CUDA|LD|XDG|MPI|MV2|PMIX?|SLURM)_[A-Z0-9_]*[A-Z0-9]"
READS = (
    r"""(?:environ(?:ment)?(?:\.get\(|\[)|getenv\()"([A-Z_0-9]+)"|"([A-Z_0-9]+)" (?:not )?in os\.environ"""
)
TYPES = {"CUDA_MEMCPY2D"}


def variables():
    for path in (ROOT / "src").rglob("*.[pc]*"):
        if path.suffix in (".py", ".c"):
            text = path.read_text()
            yield from ("".join(groups) for groups in re.findall(READS, text))
            for node in ast.walk(ast.parse(text)) if path.suffix == ".py" else ():
                if isinstance(node, ast.Constant) and re.fullmatch(FAMILIES, str(node.value)):
                    yield node.value


def test_every_variable_is_listed():
    listed = re.findall(r"`([A-Z][A-Z0-9_]*[A-Z0-9*])`", (ROOT / "docs/environment.md").read_text())
    found = set(variables()) - TYPES
    assert {"OMP_NUM_TEAMS", "CC", "OFFLOOM_RUN_TOOL"} <= found
    assert {name for name in found if not any(fnmatch.fnmatch(name, each) for each in listed)} == set()
    assert {name for name in listed if name.startswith("OFFLOOM_") and "*" not in name} <= found
