"""Lets a replay import the agent from a copy of an old commit, in place of the user's checkout."""

import sys
from pathlib import Path

from msgspec import Struct

from backtrail.errors import BacktrailError


class OldCode(Struct, frozen=True):
    checkout: str
    tree: str  # the copy

    def place_of(self, path: Path) -> Path:
        """Return the same place in the copy. A path outside the checkout stays as it is."""
        resolved = path.resolve()
        return (
            self.tree / resolved.relative_to(self.checkout)
            if resolved.is_relative_to(self.checkout)
            else path
        )

    def redirect_imports(self) -> None:
        """Point the entries of `sys.path` that are in the checkout, as an editable install's, at the copy."""
        sys.path[:] = [
            str(self.place_of(Path(each))) if self._holds(Path(each)) else each for each in sys.path
        ]

    def check_imports(self) -> None:
        """Raise if the agent came from elsewhere, since its old code would then not be what is tried."""
        modules = (
            module for name, module in sys.modules.copy().items() if name.partition(".")[0] != "backtrail"
        )
        names = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        files = [Path(name).resolve() for name in names if type(name) is str and Path(name).is_absolute()]
        own = Path(__file__).resolve().parent.parent
        todays = [each for each in files if not each.is_relative_to(own) and self._holds(each)]
        if todays or not any(file.is_relative_to(self.tree) for file in files):
            raise BacktrailError(
                f"{todays[0] if todays else 'the agent'} is not imported from the old commit. "
                "Put the folder that holds the agent's package on PYTHONPATH."
            )

    def _holds(self, path: Path) -> bool:
        """Tell whether a path is in the checkout, and the commit has its own version of it."""
        place = self.place_of(path)
        return place != path and place.exists() and place.resolve().is_relative_to(self.tree)
