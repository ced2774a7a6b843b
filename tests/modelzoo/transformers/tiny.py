"""Small tokenizers and models of Hugging Face, saved to folders."""

import tokenizers
import torch
import transformers

TEXT = (
    "the quick brown fox jumps over a lazy dog , and asks : what is red ? green is not user assistant system"
)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:\n{{ m.content | trim }} <stop>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def save_tokenizer(folder, template=TEMPLATE, form="<s> $A"):
    """Like Llama 2's, it marks the start of a text with a space and a BOS token."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    normalizers = tokenizers.normalizers
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = tokenizers.decoders.Replace("▁", " ")
    special = ["<s>", "</s>", "<unk>", "<pad>", "<mask>", "<stop>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=90, special_tokens=special, show_progress=False)
    core.train_from_iterator([*TEXT.split(), "\n"], trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        form, "<s> $A </s> $B:1", [("<s>", 0), ("</s>", 1)]
    )
    names = dict(
        zip(["bos_token", "eos_token", "unk_token", "pad_token", "mask_token"], special, strict=False)
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_model(folder, name, **config):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    model_class(model_class.config_class(vocab_size=90, pad_token_id=3, **config)).save_pretrained(folder)
    return save_tokenizer(folder, form="<s> $A" if "Llama" in name else "<s> $A </s>")
