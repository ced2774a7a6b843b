"""BERT's and RoBERTa's pre-training, and BERT's classifier."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from csrun.errors import UserError
from modelzoo.tools.conversion.family import ACTIVATIONS, Config, Family, Setting, require_ours
from modelzoo.tools.conversion.names import Name, Weights

_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_MLM = "bert_mlm_head"


def _encoder_names(ours: str, theirs: str) -> tuple[Name, ...]:
    our_layer, their_layer = f"{ours}.transformer_encoder.layers.*", f"{theirs}.encoder.layer.*"
    return (
        Name(f"{ours}.embedding_layer.word_embeddings", f"{theirs}.embeddings.word_embeddings"),
        Name(f"{ours}.embedding_layer.position_embeddings.embed", f"{theirs}.embeddings.position_embeddings"),
        Name(f"{ours}.embedding_layer.segment_embeddings", f"{theirs}.embeddings.token_type_embeddings"),
        Name(f"{ours}.embed_ln_f", f"{theirs}.embeddings.LayerNorm"),
        Name(f"{our_layer}.self_attn.proj_q_dense_layer", f"{their_layer}.attention.self.query"),
        Name(f"{our_layer}.self_attn.proj_k_dense_layer", f"{their_layer}.attention.self.key"),
        Name(f"{our_layer}.self_attn.proj_v_dense_layer", f"{their_layer}.attention.self.value"),
        Name(f"{our_layer}.self_attn.proj_output_dense_layer", f"{their_layer}.attention.output.dense"),
        Name(f"{our_layer}.norm1", f"{their_layer}.attention.output.LayerNorm"),
        Name(f"{our_layer}.ffn.ffn.0.linear_layer", f"{their_layer}.intermediate.dense"),
        Name(f"{our_layer}.ffn.ffn.1.linear_layer", f"{their_layer}.output.dense"),
        Name(f"{our_layer}.norm2", f"{their_layer}.output.LayerNorm"),
        Name(f"{ours}.pooler.pooler.ffn.0.linear_layer", f"{theirs}.pooler.dense"),
    )


def _inputs(processor: str, folder: str, **keys: Any) -> Mapping[str, Config]:
    return {
        f"{mode}_input": {
            "data_processor": processor,
            "data_dir": folder.format(mode=mode),
            "vocab_file": "./data/vocab.txt",
            "max_sequence_length": 128,
            **keys,
            "batch_size": 8,
            "shuffle": mode == "train",
        }
        for mode in ("train", "eval")
    }


class _Encoder(Family):
    model_type = "bert"
    their_unused = r".*\.embeddings\.(position_ids|token_type_ids)"
    their_fixed = {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False}
    settings: tuple[Setting, ...] = (
        Setting("vocab_size", "vocab_size", 30522),
        Setting("max_position_embeddings", "max_position_embeddings", 512),
        Setting("num_segments", "type_vocab_size", 2),
        Setting("pad_token_id", "pad_token_id", 0),
        Setting("hidden_size", "hidden_size", 768),
        Setting("filter_size", "intermediate_size", 3072),
        Setting("num_hidden_layers", "num_hidden_layers", 12),
        Setting("num_heads", "num_attention_heads", 12),
        Setting("encoder_nonlinearity", "hidden_act", "gelu", ACTIVATIONS),
        Setting("layer_norm_epsilon", "layer_norm_eps", 1e-12),
        Setting("dropout_rate", "hidden_dropout_prob", 0.1),
        Setting("attention_dropout_rate", "attention_probs_dropout_prob", 0.1),
        Setting("initializer_range", "initializer_range", 0.02),
    )
    handled = "pooler_nonlinearity embedding_dropout_rate"

    def to_ours(self, theirs: Config, weights: Weights | None) -> Config:
        return super().to_ours(theirs, weights) | {"pooler_nonlinearity": "tanh"}

    def to_theirs(self, ours: Any) -> Config:
        theirs = super().to_theirs(ours)
        require_ours(
            "embedding_dropout_rate", ours.dropout_or(ours.embedding_dropout_rate), ours.dropout_rate
        )
        if not getattr(ours, "disable_nsp", False):
            require_ours("pooler_nonlinearity", ours.pooler_nonlinearity or ours.encoder_nonlinearity, "tanh")
        theirs["attention_probs_dropout_prob"] = ours.dropout_or(ours.attention_dropout_rate)
        return theirs | {"type_vocab_size": ours.segments or 1}

    def their_padding(self, ours: Any) -> Weights:
        name = f"{self.model_type}.embeddings.token_type_embeddings.weight"
        return {} if ours.segments else {name: torch.zeros(1, ours.hidden_size)}

    def their_name(self, stored: str) -> str:
        for old, new in _OLD_NORM_NAMES.items():
            stored = stored.replace(old, new)
        return re.sub(r"^(?=(embeddings|encoder|pooler)\.)", f"{self.model_type}.", stored)


class _Pretraining(_Encoder):
    model_class = "modelzoo.transformers.pytorch.bert.model:BertForPreTrainingModel"
    settings = (*_Encoder.settings, Setting("share_embedding_weights", "tie_word_embeddings", True))
    handled = f"{_Encoder.handled} disable_nsp mlm_nonlinearity mlm_loss_weight"
    inputs = _inputs(
        "BertCSVDynamicMaskDataProcessor", "./data/{mode}", max_predictions_per_seq=20, dynamic_mlm_scale=True
    )


class Bert(_Pretraining):
    titles = ("bert",)
    note = "BertForPreTraining, whose pooler must have tanh, or with disable_nsp BertForMaskedLM."
    architecture = "BertForPreTraining"
    names = (
        *_encoder_names("bert_encoder", "bert"),
        Name("bert_cls_head.classifier.ffn.0.linear_layer", "cls.seq_relationship"),
        Name(f"{_MLM}.mlm_transform.ffn.ffn.0.linear_layer", "cls.predictions.transform.dense"),
        Name(f"{_MLM}.mlm_transform.ln", "cls.predictions.transform.LayerNorm"),
        Name(
            f"{_MLM}.classifier.ffn.0.linear_layer.bias", "cls.predictions.bias cls.predictions.decoder.bias"
        ),
        Name(f"{_MLM}.classifier.ffn.0.linear_layer", "cls.predictions.decoder"),
    )
    heads = r"bert_(cls|mlm)_head\.|\.pooler\."

    def to_ours(self, theirs: Config, weights: Weights | None) -> Config:
        has_pooler = weights is None or "bert.pooler.dense.weight" in weights
        return super().to_ours(theirs, weights) | {"disable_nsp": not has_pooler}

    def to_theirs(self, ours: Any) -> Config:
        theirs = super().to_theirs(ours)
        require_ours(
            "mlm_nonlinearity", ours.mlm_nonlinearity or ours.encoder_nonlinearity, ours.encoder_nonlinearity
        )
        return theirs | ({"architectures": ["BertForMaskedLM"]} if ours.disable_nsp else {})


class Roberta(_Pretraining):
    titles = ("roberta",)
    note = "RobertaForMaskedLM. It needs disable_nsp and mask_padding_in_positional_embed."
    model_type = "roberta"
    architecture = "RobertaForMaskedLM"
    names = (
        *_encoder_names("bert_encoder", "roberta"),
        Name(f"{_MLM}.mlm_transform.ffn.ffn.0.linear_layer", "lm_head.dense"),
        Name(f"{_MLM}.mlm_transform.ln", "lm_head.layer_norm"),
        Name(f"{_MLM}.classifier.ffn.0.linear_layer.bias", "lm_head.bias lm_head.decoder.bias"),
        Name(f"{_MLM}.classifier.ffn.0.linear_layer", "lm_head.decoder"),
    )
    heads = rf"{_MLM}\.|\.pooler\."
    handled = f"{_Pretraining.handled} mask_padding_in_positional_embed"

    # Their max_position_embeddings counts the rows up to the padding's, and ours does not.
    def to_ours(self, theirs: Config, weights: Weights | None) -> Config:
        ours = super().to_ours({"vocab_size": 50265, "pad_token_id": 1, **theirs}, weights)
        for key in ("max_position_embeddings", "pad_token_id"):
            if not isinstance(ours[key], int):
                raise UserError(f"{key} is {ours[key]!r}, but it should be a whole number.")
        ours["max_position_embeddings"] -= ours["pad_token_id"] + 1
        return ours | {
            "mask_padding_in_positional_embed": True,
            "disable_nsp": True,
            "mlm_nonlinearity": "gelu",
        }

    def to_theirs(self, ours: Any) -> Config:
        require_ours("disable_nsp", ours.disable_nsp, True)
        require_ours("mask_padding_in_positional_embed", ours.mask_padding_in_positional_embed, True)
        require_ours("mlm_nonlinearity", ours.mlm_nonlinearity or ours.encoder_nonlinearity, "gelu")
        rows = ours.max_position_embeddings + ours.pad_token_id + 1
        return super().to_theirs(ours) | {"max_position_embeddings": rows}


class BertClassifier(_Encoder):
    titles = ("bert-sequence-classifier", "bert/classifier", "bert-classifier")
    note = "BertForSequenceClassification, whose pooler must have tanh. From a pre-trained BERT, the encoder."
    model_class = (
        "modelzoo.transformers.pytorch.bert.fine_tuning.classifier.model:BertForSequenceClassificationModel"
    )
    architecture = "BertForSequenceClassification"
    names = (*_encoder_names("bert", "bert"), Name("classifier", "classifier"))
    heads = r"^model\.classifier\.|^cls\.|\.pooler\."
    settings = (
        *_Encoder.settings,
        Setting("task_dropout", "classifier_dropout", None),
        Setting("problem_type", "problem_type", None),
        Setting("num_labels", "num_labels", 2),
    )
    inputs = _inputs("SST2DataProcessor", "./data")

    def to_ours(self, theirs: Config, weights: Weights | None) -> Config:
        ours = super().to_ours(theirs, weights)
        if "num_labels" not in theirs and isinstance(theirs.get("id2label"), dict):
            ours["num_labels"] = len(theirs["id2label"])
        usual = "regression" if ours["num_labels"] == 1 else "single_label_classification"
        return ours | {"problem_type": ours["problem_type"] or usual}
