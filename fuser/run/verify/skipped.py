"""What a model that was written with --skip-padding does not compute, and so is not compared."""

import numpy as np

from fuser.graph.padding import SkippedPadding
from fuser.run.engine import Arrays


def without_padding(
    outputs: Arrays, inputs: Arrays, mark: SkippedPadding | None, *, is_original: bool
) -> Arrays:
    """The original gets the zeros that the result must give. Both lose the rows that have no pooled value."""
    if mark is None or mark.mask not in inputs or not inputs[mark.mask].size:
        return outputs
    real, outputs = (inputs[mark.mask] != 0) == mark.shown, dict(outputs)
    is_defined = real.any(1) & real[:, list(mark.ends)].all(1)
    for name, output in outputs.items():
        if name in mark.outputs:
            batch, axes = mark.outputs[name]
            for axis in axes if is_original else ():
                own = [axis] if batch is None else [batch, axis]
                shaped = real.reshape(real.shape[-len(own) :] + (1,) * (output.ndim - len(own)))
                output = np.where(np.moveaxis(shaped, range(len(own)), own), output, np.zeros_like(output))
        elif not is_defined.all() and np.shape(output)[:1] == is_defined.shape:
            output = output.copy()
            output[~is_defined] = 0
        outputs[name] = output
    return outputs
