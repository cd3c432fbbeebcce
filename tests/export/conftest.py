from tests.generate.conftest import checkpoint, source  # noqa: F401
