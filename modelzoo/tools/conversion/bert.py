"""The converters of BERT and RoBERTa for pre-training, and of BERT's classifier."""

import re
from typing import Any

import torch

from csrun.errors import UserError
from modelzoo.tools.conversion.base import ACTIVATIONS, ConfigKey, Converter, RawConfig, require_value
from modelzoo.tools.conversion.weight_names import WeightName, Weights

_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_MLM = "bert_mlm_head"
_MLM_OUTPUT = f"{_MLM}.classifier.ffn.0.linear_layer"
_TEXT_KEYS = {"vocab_file": "./data/vocab.txt", "max_sequence_length": 128}


def _encoder_names(zoo: str, hf: str) -> tuple[WeightName, ...]:
    zoo_tables, hf_tables = f"{zoo}.embedding_layer", f"{hf}.embeddings"
    zoo_layer, hf_layer = f"{zoo}.transformer_encoder.layers.*", f"{hf}.encoder.layer.*"
    return (
        WeightName(f"{zoo_tables}.word_embeddings", f"{hf_tables}.word_embeddings"),
        WeightName(f"{zoo_tables}.position_embeddings.embed", f"{hf_tables}.position_embeddings"),
        WeightName(f"{zoo_tables}.segment_embeddings", f"{hf_tables}.token_type_embeddings"),
        WeightName(f"{zoo}.embed_ln_f", f"{hf_tables}.LayerNorm"),
        WeightName(f"{zoo_layer}.self_attn.proj_q_dense_layer", f"{hf_layer}.attention.self.query"),
        WeightName(f"{zoo_layer}.self_attn.proj_k_dense_layer", f"{hf_layer}.attention.self.key"),
        WeightName(f"{zoo_layer}.self_attn.proj_v_dense_layer", f"{hf_layer}.attention.self.value"),
        WeightName(f"{zoo_layer}.self_attn.proj_output_dense_layer", f"{hf_layer}.attention.output.dense"),
        WeightName(f"{zoo_layer}.norm1", f"{hf_layer}.attention.output.LayerNorm"),
        WeightName(f"{zoo_layer}.ffn.ffn.0.linear_layer", f"{hf_layer}.intermediate.dense"),
        WeightName(f"{zoo_layer}.ffn.ffn.1.linear_layer", f"{hf_layer}.output.dense"),
        WeightName(f"{zoo_layer}.norm2", f"{hf_layer}.output.LayerNorm"),
        WeightName(f"{zoo}.pooler.pooler.ffn.0.linear_layer", f"{hf}.pooler.dense"),
    )


class _Encoder(Converter):
    model_type = "bert"
    hf_unused = r".*\.embeddings\.(position_ids|token_type_ids)"
    hf_fixed = {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False}
    config_keys: tuple[ConfigKey, ...] = (
        ConfigKey("vocab_size", "vocab_size", 30522),
        ConfigKey("max_position_embeddings", "max_position_embeddings", 512),
        ConfigKey("num_segments", "type_vocab_size", 2),
        ConfigKey("pad_token_id", "pad_token_id", 0),
        ConfigKey("hidden_size", "hidden_size", 768),
        ConfigKey("filter_size", "intermediate_size", 3072),
        ConfigKey("num_hidden_layers", "num_hidden_layers", 12),
        ConfigKey("num_heads", "num_attention_heads", 12),
        ConfigKey("encoder_nonlinearity", "hidden_act", "gelu", ACTIVATIONS),
        ConfigKey("layer_norm_epsilon", "layer_norm_eps", 1e-12),
        ConfigKey("dropout_rate", "hidden_dropout_prob", 0.1),
        ConfigKey("attention_dropout_rate", "attention_probs_dropout_prob", 0.1),
        ConfigKey("initializer_range", "initializer_range", 0.02),
    )
    handled_keys = "pooler_nonlinearity embedding_dropout_rate"

    def config_from_hf(self, hf: RawConfig, weights: Weights | None) -> RawConfig:
        return super().config_from_hf(hf, weights) | {"pooler_nonlinearity": "tanh"}

    def config_to_hf(self, zoo: Any) -> RawConfig:
        hf = super().config_to_hf(zoo)
        require_value("embedding_dropout_rate", zoo.dropout_or(zoo.embedding_dropout_rate), zoo.dropout_rate)
        if not getattr(zoo, "disable_nsp", False):
            require_value("pooler_nonlinearity", zoo.pooler_nonlinearity or zoo.encoder_nonlinearity, "tanh")
        hf["attention_probs_dropout_prob"] = zoo.dropout_or(zoo.attention_dropout_rate)
        return hf | {"type_vocab_size": zoo.segments or 1}

    def hf_zero_weights(self, zoo: Any) -> Weights:
        name = f"{self.model_type}.embeddings.token_type_embeddings.weight"
        return {} if zoo.segments else {name: torch.zeros(1, zoo.hidden_size)}

    def normalize_hf_name(self, stored: str) -> str:
        for old, new in _OLD_NORM_NAMES.items():
            stored = stored.replace(old, new)
        return re.sub(r"^(?=(embeddings|encoder|pooler)\.)", f"{self.model_type}.", stored)


class _Pretraining(_Encoder):
    model_class = "modelzoo.transformers.pytorch.bert.model:BertForPreTrainingModel"
    config_keys = (*_Encoder.config_keys, ConfigKey("share_embedding_weights", "tie_word_embeddings", True))
    handled_keys = f"{_Encoder.handled_keys} disable_nsp mlm_nonlinearity mlm_loss_weight"
    inputs = {"data_processor": "BertCSVDynamicMaskDataProcessor", "data_dir": "./data/{mode}", **_TEXT_KEYS}
    inputs |= {"max_predictions_per_seq": 20, "dynamic_mlm_scale": True}


class Bert(_Pretraining):
    model_names = ("bert",)
    note = "BertForPreTraining, whose pooler must have tanh, or with disable_nsp BertForMaskedLM."
    architecture = "BertForPreTraining"
    weight_names = (
        *_encoder_names("bert_encoder", "bert"),
        WeightName("bert_cls_head.classifier.ffn.0.linear_layer", "cls.seq_relationship"),
        WeightName(f"{_MLM}.mlm_transform.ffn.ffn.0.linear_layer", "cls.predictions.transform.dense"),
        WeightName(f"{_MLM}.mlm_transform.ln", "cls.predictions.transform.LayerNorm"),
        WeightName(f"{_MLM_OUTPUT}.bias", "cls.predictions.bias cls.predictions.decoder.bias"),
        WeightName(_MLM_OUTPUT, "cls.predictions.decoder"),
    )
    head_pattern = r"bert_(cls|mlm)_head\.|\.pooler\."

    def config_from_hf(self, hf: RawConfig, weights: Weights | None) -> RawConfig:
        has_pooler = weights is None or "bert.pooler.dense.weight" in weights
        return super().config_from_hf(hf, weights) | {"disable_nsp": not has_pooler}

    def config_to_hf(self, zoo: Any) -> RawConfig:
        hf = super().config_to_hf(zoo)
        activation = zoo.encoder_nonlinearity
        require_value("mlm_nonlinearity", zoo.mlm_nonlinearity or activation, activation)
        return hf | ({"architectures": ["BertForMaskedLM"]} if zoo.disable_nsp else {})


class Roberta(_Pretraining):
    model_names = ("roberta",)
    note = "RobertaForMaskedLM. It needs disable_nsp and mask_padding_in_positional_embed."
    model_type = "roberta"
    architecture = "RobertaForMaskedLM"
    weight_names = (
        *_encoder_names("bert_encoder", "roberta"),
        WeightName(f"{_MLM}.mlm_transform.ffn.ffn.0.linear_layer", "lm_head.dense"),
        WeightName(f"{_MLM}.mlm_transform.ln", "lm_head.layer_norm"),
        WeightName(f"{_MLM_OUTPUT}.bias", "lm_head.bias lm_head.decoder.bias"),
        WeightName(_MLM_OUTPUT, "lm_head.decoder"),
    )
    head_pattern = rf"{_MLM}\.|\.pooler\."
    handled_keys = f"{_Pretraining.handled_keys} mask_padding_in_positional_embed"

    # Hugging Face's max_position_embeddings includes the first pad_token_id + 1 rows, and the zoo's does not.
    def config_from_hf(self, hf: RawConfig, weights: Weights | None) -> RawConfig:
        zoo = super().config_from_hf({"vocab_size": 50265, "pad_token_id": 1, **hf}, weights)
        for key in ("max_position_embeddings", "pad_token_id"):
            if not isinstance(zoo[key], int):
                raise UserError(f"{key} is {zoo[key]!r}, but it should be a whole number.")
        zoo["max_position_embeddings"] -= zoo["pad_token_id"] + 1
        zoo["mask_padding_in_positional_embed"] = True
        return zoo | {"disable_nsp": True, "mlm_nonlinearity": "gelu"}

    def config_to_hf(self, zoo: Any) -> RawConfig:
        require_value("disable_nsp", zoo.disable_nsp, True)
        require_value("mask_padding_in_positional_embed", zoo.mask_padding_in_positional_embed, True)
        require_value("mlm_nonlinearity", zoo.mlm_nonlinearity or zoo.encoder_nonlinearity, "gelu")
        rows = zoo.max_position_embeddings + zoo.pad_token_id + 1
        return super().config_to_hf(zoo) | {"max_position_embeddings": rows}


class BertClassifier(_Encoder):
    model_names = ("bert-sequence-classifier", "bert/classifier", "bert-classifier")
    note = "BertForSequenceClassification, whose pooler must have tanh. From a pre-trained BERT, the encoder."
    model_class = (
        "modelzoo.transformers.pytorch.bert.fine_tuning.classifier.model:BertForSequenceClassificationModel"
    )
    architecture = "BertForSequenceClassification"
    weight_names = (*_encoder_names("bert", "bert"), WeightName("classifier", "classifier"))
    head_pattern = r"^model\.classifier\.|^cls\.|\.pooler\."
    config_keys = (
        *_Encoder.config_keys,
        ConfigKey("task_dropout", "classifier_dropout", None),
        ConfigKey("problem_type", "problem_type", None),
        ConfigKey("num_labels", "num_labels", 2),
    )
    inputs = {"data_processor": "SST2DataProcessor", "data_dir": "./data", **_TEXT_KEYS}

    def config_from_hf(self, hf: RawConfig, weights: Weights | None) -> RawConfig:
        zoo = super().config_from_hf(hf, weights)
        if "num_labels" not in hf and isinstance(hf.get("id2label"), dict):
            zoo["num_labels"] = len(hf["id2label"])
        usual = "regression" if zoo["num_labels"] == 1 else "single_label_classification"
        return zoo | {"problem_type": zoo["problem_type"] or usual}
