"""The `modal` command as it runs on a laptop that has nothing else installed. Run as a script."""

import importlib.metadata
import os
import re
import runpy
import sys

HIDDEN_VARIABLE = "HIDDEN_MODULES"


def modules_that_modal_lacks():
    """Those installed here that `pip install modal` would not bring."""

    def normal(name):
        return re.sub(r"[-_.]+", "-", name).lower()

    brought = ["modal"]
    for name in brought:
        try:
            requirements = importlib.metadata.requires(name) or []
        except importlib.metadata.PackageNotFoundError:  # it is for another platform
            continue
        needed = {normal(re.match(r"[\w.-]+", r)[0]) for r in requirements if "extra ==" not in r}
        brought += needed - set(brought)
    owners = importlib.metadata.packages_distributions()
    others = {
        module for module, names in owners.items() if not set(map(normal, names)) & {*brought}
    }
    return sorted(others - {"clanker", "__pycache__", *sys.stdlib_module_names})


class Hider:
    """It stands in for the finder of installed modules, and finds fewer."""

    def __init__(self, finder, hidden):
        self.finder, self.hidden = finder, hidden

    def __getattr__(self, name):
        return getattr(self.finder, name)

    def find_spec(self, name, path=None, target=None):
        return None if name in self.hidden else self.finder.find_spec(name, path, target)


if __name__ == "__main__":
    from importlib.machinery import PathFinder

    del sys.path[0]  # this folder, whose files would shadow other modules
    hider = Hider(PathFinder, os.environ[HIDDEN_VARIABLE].split())
    for name in [name for name in sys.modules if name.partition(".")[0] in hider.hidden]:
        del sys.modules[name]  # in a fork, which was made with everything in sight
    sys.meta_path[sys.meta_path.index(PathFinder)] = hider
    runpy.run_module("modal", run_name="__main__", alter_sys=True)
