"""Whether this machine has what Triton needs to build a GPU kernel's launcher."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from clanker.console.log import log_to_stderr
from clanker.devices.fallbacks import warn_of_fallback


def missing_build_tools() -> str | None:
    """What is missing and how to get it, looked for where Triton looks."""
    missing = {}
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        missing[compilers[0]] = "gcc"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        missing["Python.h"] = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
    if not missing:
        return None
    names, packages = " and no ".join(missing), " ".join(missing.values())
    return f"this machine has no {names} (`apt-get install {packages}` fixes that)"


def warn_of_missing_build_tools() -> None:
    if missing := missing_build_tools():
        warn_of_fallback("uncompiled", missing)


if __name__ == "__main__":
    log_to_stderr()
    warn_of_missing_build_tools()
