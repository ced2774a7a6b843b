from csrun.compiler.cache import Fingerprint, fingerprint  # noqa: F401  # ALIAS
