"""Support for code written against the Cerebras Model Zoo's releases 1.9 to 2.2.

Users reach these modules through `cerebras.modelzoo`, `cerebras.pytorch` and `cerebras_pytorch`. The import
paths of release 1.7 are csrun's own, in `modelzoo.common.pytorch`.
"""
