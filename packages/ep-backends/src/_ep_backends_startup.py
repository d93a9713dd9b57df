"""Python runs this when it starts, by way of the `.pth` file of the same name.

Programs ask for `deep_ep` before they load plugins, and trainers load none. So a finder waits for
that name. Until then it imports nothing, and without `MNNVL_ENGINE_PLUGIN` it finds nothing.
"""

import os
import sys


class DeepEpFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> object:
        if name != "deep_ep" or not os.environ.get("MNNVL_ENGINE_PLUGIN"):
            return None
        from ep_backends._engines._deep_ep_plugin import find_spec

        return find_spec(DeepEpFinder)


sys.meta_path.insert(0, DeepEpFinder)  # type: ignore[arg-type]
