"""Stand-ins for an onnxruntime that crashes. The child process imports them from here."""

import os

from fuser.run.engine import Engine


class AbortsWhenOptimizing(Engine):
    def __init__(self, model, settings):
        if settings.optimize:
            os.abort()
        super().__init__(model, settings)


class AbortsWhenRunning(Engine):
    def run(self, *_):
        os.abort()
