"""The version gates, the release record and the API reference. See docs/contributing.md."""
