"""What each runtime runs correctly and fast, as data. docs/reference/profiles.md gives the format."""

from fuser.targets.profile import Profile
from fuser.targets.profile_files import SHIPPED, load_profile
from fuser.targets.schema import STANDARD_ATTENTION, Form, LayerForm, OperatorSupport

__all__ = ["SHIPPED", "STANDARD_ATTENTION", "Form", "LayerForm", "OperatorSupport", "Profile", "load_profile"]
