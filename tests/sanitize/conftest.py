import json
import shutil
import sys
from types import SimpleNamespace

import pytest

from gpukit.cli.main import main
from tests.conftest import require


@pytest.fixture
def sanitize(nvcc, tmp_path, capfd):
    """Runs the command, and gives its status, stdout, stderr and saved report."""
    require(sys.platform == "linux" and shutil.which("cc"), "gpukit sanitize needs Linux and a C compiler")

    def run(*arguments):
        path = tmp_path / "report.json"
        path.unlink(missing_ok=True)
        with pytest.raises(SystemExit) as ending:
            main(["sanitize", "--report", str(path), *map(str, arguments)])
        out, err = capfd.readouterr()
        report = json.loads(path.read_text()) if path.exists() else None
        return SimpleNamespace(status=ending.value.code, out=out, err=err, report=report)

    return run
