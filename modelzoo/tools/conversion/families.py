"""The models that can be converted."""

from csrun.errors import UserError
from csrun.user_input.spelling import did_you_mean
from modelzoo.tools.conversion.bert import Bert, BertClassifier, Roberta
from modelzoo.tools.conversion.family import Family
from modelzoo.tools.conversion.gpt2 import Gpt2
from modelzoo.tools.conversion.t5 import T5

FAMILIES = (Gpt2(), Bert(), Roberta(), BertClassifier(), T5())


def find_family(title: str) -> Family:
    known = {each: family for family in FAMILIES for each in family.titles}
    if family := known.get(title.lower().replace("_", "-")):
        return family
    hint = did_you_mean(title, known)
    raise UserError(f"There is no converter for the model {title}.{hint} There are {', '.join(known)}.")
