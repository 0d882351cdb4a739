"""Adds the one thing that pyproject.toml cannot declare: a .pth file at the top of site-packages."""

import os

from setuptools import setup
from setuptools.command.build_py import build_py

START_UP_HOOK = "lsaccel_startup.pth"


class BuildWithStartUpHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable build throws build_lib away; its wheel is packed from install_lib.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file(START_UP_HOOK, os.path.join(folder, START_UP_HOOK))


setup(cmdclass={"build_py": BuildWithStartUpHook})
