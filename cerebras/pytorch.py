"""An import path of the Cerebras Model Zoo. `modelzoo.compat.aliases` maps it to csrun's modules."""

from modelzoo.compat.aliases import install_alias

install_alias(__name__)
