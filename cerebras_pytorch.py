"""An import path of the Cerebras Model Zoo. `modelzoo.common.aliases` says where it leads."""

from modelzoo.common.aliases import stand_in

stand_in(__name__)
