"""Where the outcomes were. Import them from fuser.contracts.outcomes."""

from fuser.contracts.findings import Findings
from fuser.contracts.outcomes import Cache, Folded, Kernel, LayerOutcome, WeightOutcome

__all__ = ["Cache", "Findings", "Folded", "Kernel", "LayerOutcome", "WeightOutcome"]
