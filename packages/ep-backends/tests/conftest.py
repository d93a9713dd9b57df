import pytest
import variants


@pytest.fixture(autouse=True)
def _prepare_variant(request, monkeypatch):
    arguments = getattr(getattr(request.node, "callspec", None), "params", {})
    if "variant" in arguments:
        variants.prepare(monkeypatch, arguments["variant"], arguments["device"])
