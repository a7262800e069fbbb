import os
import site
import subprocess
import sysconfig
import venv

import pytest


class CleanPlace:
    """An empty folder, and an environment that sees this one's packages but installs only into itself."""

    def __init__(self, root):
        self.folder, prefix = root / "work", root / "environment"
        self.folder.mkdir()
        venv.create(prefix, symlinks=True)
        packages = sysconfig.get_path("purelib", vars={"base": str(prefix)})
        with open(f"{packages}/outer.pth", "w") as file:
            file.writelines(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
        for command, module in (("pip", "pip"), ("pytest", "pytest"), ("accel-plugins", "accel_plugins")):
            script = prefix / "bin" / command
            script.write_text(f'#!/bin/sh\nexec "{prefix}/bin/python" -m {module} "$@"\n')
            script.chmod(0o755)
        self._env = {
            **os.environ,
            "PATH": f"{prefix}/bin:{os.environ['PATH']}",
            # Nothing may be fetched. pip reads "0" as switching build isolation off.
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }

    def run(self, commands, **env):
        """Run shell commands, and return what they printed."""
        result = subprocess.run(
            ["sh", "-ec", commands],
            cwd=self.folder,
            env={**self._env, **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert result.returncode == 0, f"{commands}\n{result.stdout[-6000:]}"
        return result.stdout


@pytest.fixture
def clean_place(tmp_path):
    return CleanPlace(tmp_path)
