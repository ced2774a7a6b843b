"""The keys of `train_input` and `eval_input` for T5's data processors."""

from pydantic import Field, NonNegativeInt, PositiveInt

from modelzoo.transformers.data_processing.loading import Folders, LoaderConfig

MAX_SEQUENCE_LENGTH = 1 << 20


class Seq2SeqInputConfig(LoaderConfig):
    src_data_dir: Folders = Field(
        description="A folder with `meta.dat` and the files that it lists, or several"
    )
    src_vocab_file: str = Field(description="The vocabulary, with one word piece a line")
    src_max_sequence_length: int = Field(ge=2, le=MAX_SEQUENCE_LENGTH, description="Tokens of the encoder")
    tgt_max_sequence_length: int = Field(ge=2, le=MAX_SEQUENCE_LENGTH, description="Tokens of the decoder")
    extra_ids: NonNegativeInt | None = Field(
        None, description="Sentinels, whose ids follow the vocabulary's. If unset, `model.extra_ids`"
    )
    do_lower: bool = Field(False, description="Put the text's word pieces in lower case")

    oov_token: str = Field("<unk>", description="Stands for a word piece that is not in the vocabulary")
    eos_token: str = Field("</s>", description="Ends the encoder's input and the labels")
    sos_token: str | None = Field(
        None,
        description="Starts the decoder's input. If unset, `<s>` if the vocabulary has it, else the padding",
    )
    pad_token: str | None = Field(
        None,
        description="Fills short sequences. If unset, `<pad>` if the vocabulary has it, else `oov_token`",
    )
    input_pad_id: NonNegativeInt | None = Field(None, description="Pads the inputs in place of `pad_token`")
    labels_pad_id: NonNegativeInt | None = Field(None, description="Pads the labels in place of `pad_token`")
    dynamic_loss_weight: bool | None = Field(
        None,
        description="Give each batch a `loss_weight`: its examples divided by its labels. If unset, true in "
        "training with `mlm_loss_scaling: precomputed_num_masked`",
    )
    shuffle_seed: int | None = Field(
        None,
        description="Seeds the order and the spans. If unset, the run's seed in training and 0 in evaluation",
    )

    def gives_loss_weight(self, default: bool) -> bool:
        return default if self.dynamic_loss_weight is None else self.dynamic_loss_weight


class T5InputConfig(Seq2SeqInputConfig):
    pack_sequences: bool = Field(
        False, description="Join neighbouring documents before cutting them, so that there is less padding"
    )
    num_documents_to_concatenate: PositiveInt = Field(128, description="How many `pack_sequences` joins")


class TransformerInputConfig(Seq2SeqInputConfig):
    no_effect = frozenset({"pack_sequences", "num_documents_to_concatenate"})

    tgt_data_dir: Folders | None = Field(None, description="Where to look first for the target files")
    tgt_vocab_file: str | None = Field(
        None, description="The targets' vocabulary. If unset, `src_vocab_file`"
    )
