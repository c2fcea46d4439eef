import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONFIGS = ROOT / "configs"
SHARED_DATA = Path(os.environ.get("NODULENET_TEST_DATA") or ROOT.parent / "shared" / "data")
RELEASE_1 = ROOT / "tests/releases/f96997d"
