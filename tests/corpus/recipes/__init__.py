"""How each case of the corpus is made. Triton reads the environment when it is imported, so that is set here."""

import os
import sys
import tempfile
from pathlib import Path

CORPUS = Path(__file__).resolve().parents[1]
SCRATCH = tempfile.TemporaryDirectory()
os.environ["TRITON_CACHE_DIR"] = SCRATCH.name
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
sys.path.insert(0, str(CORPUS / "sources"))
