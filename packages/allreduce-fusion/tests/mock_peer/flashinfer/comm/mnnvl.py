class TorchDistBackend:
    def __init__(self, group=None):
        self._group = group
