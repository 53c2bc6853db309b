"""Builds the wheels of all platforms, on any of them: python -m building"""

import argparse
import subprocess
import sys
from pathlib import Path

from building.platforms import PLATFORMS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m building", description=__doc__)
    parser.add_argument("--platform", action="append", choices=PLATFORMS, help="default: all")
    parser.add_argument("--output", default="dist", help="the folder for the wheels; default: dist")
    given = parser.parse_args()
    project = Path(__file__).resolve().parents[1]
    for name in given.platform or PLATFORMS:
        print(f"Building for {name}", flush=True)
        options = [
            "--quiet",
            "--no-deps",
            f"--wheel-dir={given.output}",
            f"--config-settings=platform={name}",
        ]
        if failure := subprocess.call([sys.executable, "-m", "pip", "wheel", *options, str(project)]):
            sys.exit(failure)


if __name__ == "__main__":
    main()
