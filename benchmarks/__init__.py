"""Timings. They use the tests' rig, and everything stays on loopback."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
