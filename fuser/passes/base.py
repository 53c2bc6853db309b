"""Where the contract was. Import it from fuser.contracts.passes."""

from fuser.contracts.passes import Job, Pass

__all__ = ["Job", "Pass"]
