"""The candidates of an embedding that is dequantized after its Gather."""

from fuser.passes.weights.chains import ChainSource
from fuser.targets import Profile
from matchers.graph.dag import Dag
from matchers.weights.consumers.use import OUTPUT, Site, Use
from matchers.weights.rows import GatheredRows, TableCone


class RowsSource(ChainSource):
    """Its node is the last step, which gives the float rows."""

    def __init__(self, dag: Dag, profile: Profile, rows: GatheredRows) -> None:
        last = None if rows.output is None else rows.output.producer()
        assert rows.output is not None and last is not None
        super().__init__(
            dag, profile, Site(last, OUTPUT, rows.output, is_consumer=True), TableCone(dag, rows)
        )
        self._ids = rows.ids

    def _use(self) -> Use:
        *leading, last = range(len(self.cone.lower().shape))
        return Use("gather", self._ids, tuple(leading), (last,), column_axis=None, rank=len(leading))
