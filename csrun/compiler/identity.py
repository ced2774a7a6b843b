"""Import these names from csrun.compiler.cache."""

from csrun.compiler.cache import Fingerprint, fingerprint

__all__ = ["Fingerprint", "fingerprint"]
