from tests.registry import registry

__all__ = ["registry"]
