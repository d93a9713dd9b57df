"""Python imports this at start-up, so vLLM's spawned workers get the stand-ins too."""

import absent_packages  # noqa: F401
import older_torch  # noqa: F401
import one_gpu  # noqa: F401
