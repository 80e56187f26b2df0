"""Install each tested Triton release into a folder of its own in .venv, for the tests."""

import subprocess
import sys
from pathlib import Path

from ckprof.instances.runtime.releases import RELEASE, TESTED

for release in TESTED:
    folder = Path(sys.prefix, "tritons", release)
    if release != RELEASE and not folder.exists():
        print(f"installing Triton {release} into {folder}", file=sys.stderr)
        # The folder gets its name only once it is whole.
        draft = folder.with_name(f"{release}.partial")
        options = ["--quiet", "--no-deps", "--no-compile", "--upgrade", "--target", str(draft)]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, f"triton=={release}.*"], check=True
        )
        draft.rename(folder)
