"""Where the outcomes were. Import them from fuser.contracts.outcomes."""

from fuser.contracts.findings import Findings
from fuser.contracts.outcomes import Cache, Folded, LayerOutcome, WeightOutcome

__all__ = ["Cache", "Findings", "Folded", "LayerOutcome", "WeightOutcome"]
