"""The candidates of an embedding that is dequantized after its Gather."""

from fuser.targets import Profile
from fuser.weights.chains import ChainSource
from matchers.graph.dag import Dag
from matchers.weights.consumers.use import OUTPUT, Site, Use
from matchers.weights.routes import Route


class RowsSource(ChainSource):
    """Its node is the last step, which gives the float rows."""

    def __init__(self, dag: Dag, profile: Profile, rows: Route) -> None:
        last = rows.value.producer()
        assert last is not None
        super().__init__(dag, profile, Site(last, OUTPUT, rows.stack, is_consumer=True, route=rows))
        self._rows = rows

    def _use(self) -> Use:
        return Use("gather", self._rows.indices, (0,), (1,), column_axis=None, rank=self._rows.rank)
