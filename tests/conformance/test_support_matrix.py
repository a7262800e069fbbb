import os
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_is_what_the_plugins_declare_today():
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("ACCEL_PLUGINS_SIM")
    }
    page = subprocess.check_output([sys.executable, DOCS / "support_matrix.py"], env=environment, text=True)
    assert page == (DOCS / "support-matrix.md").read_text(), (
        "python docs/support_matrix.py > docs/support-matrix.md"
    )
