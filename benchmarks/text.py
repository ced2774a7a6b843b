"""Real text: four topics of Debian's `fortunes`, in BERT's tokens.

It is tokenized once and saved in the working folder, since a job's container has no Hugging Face cache.
"""

import json
import random
from pathlib import Path
from typing import NamedTuple

from csrun.errors import UserError

FORTUNES = Path("/usr/share/games/fortunes")
TOPICS = ("computers", "science", "politics", "people")
TOKENIZER = "google-bert/bert-base-uncased"
VOCAB_SIZE, CLS, SEP, MASK = 30522, 101, 102, 103
TOKENS_FILE = "fortunes.json"


class Text(NamedTuple):
    tokens: list[int]  # without [CLS] and [SEP]
    topic: int


def tokenize() -> list[Text]:
    from tokenizers import Tokenizer

    if not all((FORTUNES / topic).is_file() for topic in TOPICS):
        raise UserError(f"The text workloads need {FORTUNES}. Install it with `apt-get install fortunes`.")
    try:
        tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    except Exception as error:  # the client has many kinds, for the network, the hub and its cache
        raise UserError(
            f"Cannot load the tokenizer {TOKENIZER}: {error}\nRun once with access to huggingface.co, "
            "or point HF_HOME at a cache that has it."
        ) from None
    return [
        Text(tokenizer.encode(fortune, add_special_tokens=False).ids, number)
        for number, topic in enumerate(TOPICS)
        for fortune in (FORTUNES / topic).read_text(errors="replace").split("\n%\n")
        if fortune.strip()
    ]


def save(texts: list[Text], folder: Path) -> None:
    (folder / TOKENS_FILE).write_text(json.dumps(texts))


def sample(count: int) -> list[Text]:
    """Draw from the saved texts, the same ones in every process."""
    saved = json.loads(Path(TOKENS_FILE).read_text())
    return [Text(*text) for text in random.Random(0).sample(saved, count)]
