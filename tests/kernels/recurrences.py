"""Seeded cases of Recurrence, and its one-node model."""

import numpy as np

from fuser.layers.recurrence.signature import STARTS, In, Settings
from tests.kernels.layers import layer_model


def recurrence_model(inputs, shapes=False, **attributes):
    ordered = {index.name.lower(): inputs.get(index.name.lower()) for index in In}
    types = [inputs["query"].dtype, inputs.get("past", inputs["query"]).dtype]
    return layer_model("Recurrence", ordered, types, shapes, **attributes)


def random_recurrence(seed, **given):
    """The inputs and attributes of a Recurrence in which every option is drawn independently."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    dtype = given.pop("dtype", pick("float32", "float32", "float16"))
    batch, tokens = given.pop("batch", pick(1, 2, 3)), given.pop("tokens", pick(1, 1, 2, 5, 23, 70))
    key_heads, value_size = pick(1, 2), pick(1, 5, 16, 40, 64, 100)
    form = {"heads": key_heads * pick(1, 2, 3), "key_heads": key_heads, "key_size": pick(1, 6, 16, 35, 64)}
    form |= {"value_size": value_size, "scale": pick(1.0, 0.25), "channel_decay": pick(0, 0, 0, 1)}
    flags = "delta values_first softplus beta_sigmoid unit_query unit_key gate_first gate_sigmoid"
    form |= {name: pick(0, 1) for name in flags.split()}
    form |= {
        "unit_epsilon": pick(0.0, 0.125),
        "unit_floor": pick(0.0, 0.0, 1.5),
        "beta_scale": pick(1.0, 1.5),
    }
    form |= {name: pick(0, 0, 3) for name in STARTS.values()} | {"epsilon": 0.0625} | given
    form.setdefault(
        "norm_size", form["value_size"] * pick(0, 1, form["heads"] // form["key_heads"], form["heads"])
    )
    form.setdefault("stepped", 0 if form["channel_decay"] else pick(0, 1))
    form |= pick({}, {"step_min": 0.25, "step_max": 0.75})
    settings, inputs = Settings(**form), {}

    # Short keys, and steps and rates of about 1 at most, keep the state from growing.
    for index in (In.QUERY, In.KEY, In.VALUE, *(x for x in (In.DECAY, In.BETA, In.GATE) if pick(0, 1, 1))):
        shape = batch, tokens, settings.start(index) + settings.width(index) + pick(0, 2)
        x = rng.uniform(-1, 1, shape) * (settings.key_size**-0.5 if index is In.KEY else 1)
        is_gate = index in (In.DECAY, In.BETA)
        inputs[index.name.lower()] = (abs(x) if is_gate else x).astype(
            pick(dtype, "float32") if is_gate else dtype
        )
    if pick(0, 1, 1):
        inputs["past"] = rng.standard_normal((batch, *settings.state)).astype(pick(dtype, "float32"))
    if pick(0, 0, 1):
        inputs["mask"] = (rng.random((batch, tokens + pick(0, 4))) < 0.7).astype(
            pick("bool", "int32", "int64")
        )
    rows = {name: rng.uniform(0.5, 1.5, settings.width(In.VALUE)) for name in ("skip", "gain") if pick(0, 1)}
    if "decay" in inputs and pick(0, 1):
        rows["decay_bias"] = rng.uniform(0, 0.2, settings.width(In.DECAY))
    if "decay" in inputs or pick(0, 1):
        rows["decay_scale"] = -np.exp(rng.uniform(-4, 4, settings.heads * pick(1, 1, 1, settings.key_size)))
    if form.setdefault("broadcast", pick(0, 0, 0, 1)):
        for name, x in list(inputs.items())[1:]:
            axes = {"past": 4, "mask": 1}.get(name, 2)
            inputs[name] = x[tuple(slice(pick(1, None, None)) for _ in range(axes))].copy()
        inputs["query"] = inputs["query"][: pick(1, None)]
    return inputs | {name: row.astype("float32") for name, row in rows.items()}, form
