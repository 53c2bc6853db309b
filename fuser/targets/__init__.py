"""What each runtime runs correctly and fast, as data. docs/targets.md describes the file format."""

from fuser.targets.forms import Form
from fuser.targets.loading import SHIPPED, load_profile, shipped
from fuser.targets.profile import Profile

__all__ = ["SHIPPED", "Form", "Profile", "load_profile", "shipped"]
