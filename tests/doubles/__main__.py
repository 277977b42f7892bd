"""Puts the doubles' libraries in one folder, so that any program can run on them through LD_LIBRARY_PATH."""

import shutil
import sys

from tests.doubles import build

built = 0
for double in build.cuda_double, build.hsa_double, build.hip_double:
    try:
        [library] = double().glob("lib*")
    except build.MissingTool as missing:
        print(f"{double.__name__} is left out: {missing}", file=sys.stderr)
        continue
    target = build.FOLDER / library.name
    target.unlink(missing_ok=True)  # a process may have the old one mapped
    print(shutil.copy(library, target))
    built += 1
sys.exit(not built)
