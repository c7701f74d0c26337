"""Where the source tree and the build tree are."""

import os
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("top_builddir", SOURCE))
STAGECTL = BUILD / "tools/stagectl/stagectl"
