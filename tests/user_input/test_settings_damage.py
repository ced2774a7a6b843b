"""Params and site files that are damaged, mistyped, untidy or absurd."""

import copy
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from csrun.config.schema import check_params
from csrun.errors import UserError
from csrun.launch.site.file import Site, flatten, load_site_file
from csrun.user_input.keys import CEILINGS
from csrun.user_input.yaml_file import read_yaml
from modelzoo.common.registry import registry
from tests.damage import damage, outcome, quick, randoms

ROOT = Path(__file__).parents[2]
FOLDERS = {"fc_mnist": "fc_mnist/pytorch", **{n: f"transformers/pytorch/{n}" for n in ("gpt2", "bert", "t5")}}
WRONG = [None, True, -1, 0, 10**9, 10**99, 0.5, float("nan"), float("inf"), "", "x", "~nobody-here/a", "[/a"]
wrong_values = st.recursive(
    st.sampled_from(WRONG),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WRONG), inner, max_size=2),
    max_leaves=3,
)


def params_file(model):
    return ROOT / "modelzoo" / FOLDERS[model] / "configs/params.yaml"


def checked(model, params):
    return check_params(params, registry.get_model_class(model).config_class).params


def read_site(path):
    return flatten(load_site_file(str(path)).site)


def keys_in(section, prefix=()):
    """Every key that is set or has a default, as a path."""
    for key, value in section.items():
        yield (*prefix, key)
        if isinstance(value, dict):
            yield from keys_in(value, (*prefix, key))


def with_value(settings, path, value):
    settings = section = copy.deepcopy(settings)
    for key in path[:-1]:
        section = section.setdefault(key, {})
    section[path[-1]] = value
    return settings


@pytest.mark.parametrize("model", FOLDERS)
def test_any_value_of_any_key_of_the_params_is_taken_or_explained(model):
    params = read_yaml(params_file(model))
    keys = list(keys_in(checked(model, params)))

    @quick(60)
    @given(randoms, wrong_values)
    def check(random, value):
        try:
            assert checked(model, with_value(params, random.choice(keys), value))["runconfig"]["mode"]
        except UserError as error:
            assert len(str(error)) < 5000

    check()


@quick(120)
@given(st.sampled_from([*flatten(Site()), "container", "logging"]), wrong_values)
def test_any_value_of_any_key_of_a_site_is_taken_or_explained(tmp_path, key, value):
    (path := tmp_path / "site.yaml").write_text(
        yaml.safe_dump(with_value({}, key.split("."), value), sort_keys=False)
    )
    site = outcome(lambda: read_site(path), path)
    assert site is None or site.keys() == flatten(Site()).keys()


@quick(200)
@given(
    st.lists(
        st.sampled_from([*"[]{}:,-?#'\"\n |>", "a", "1", ": ", "&a ", "*a", "<<", "!!int ", "!!set ", "="])
    )
)
def test_any_text_is_settings_or_one_message(tmp_path, words):
    (path := tmp_path / "params.yaml").write_text("a: " + "".join(words))
    assert isinstance(outcome(lambda: read_yaml(path), path), dict | None)


@quick(50)
@given(randoms)
def test_a_damaged_file_is_read_or_explained(tmp_path, random):
    (path := tmp_path / "site.yaml").write_bytes(damage((ROOT / "admin/slurm.yaml").read_bytes(), random))
    assert isinstance(outcome(lambda: read_site(path), path), dict | None)
    path.write_bytes(damage(params_file("fc_mnist").read_bytes(), random))
    if (params := outcome(lambda: read_yaml(path), path)) is not None:
        try:
            assert checked("fc_mnist", params)["model"]
        except UserError as error:
            assert str(error).startswith(("The params", "runconfig"))


@quick(30)
@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r", "  \n", "\n\n", " # a note\n"]),
    st.sampled_from(["", "---\n", "\n\n"]),
    st.sampled_from(["", "  "]),
)
def test_an_untidy_file_gives_the_clean_result(tmp_path, encoding, end, start, indent):
    for clean, read in ((params_file("gpt2"), read_yaml), (ROOT / "admin/slurm.yaml", read_site)):
        text = start + end.join(indent + line for line in clean.read_text().splitlines())
        (tmp_path / "untidy.yaml").write_bytes(text.encode(encoding))
        assert read(tmp_path / "untidy.yaml") == read(clean)


@pytest.mark.parametrize(
    ("model", "key"),
    [
        ("gpt2", "model.num_hidden_layers"),
        ("gpt2", "runconfig.num_stages"),
        ("gpt2", "runconfig.num_workers_per_csx"),
        ("bert", "train_input.num_workers"),
        ("bert", "model.vocab_size"),
        ("t5", "model.d_model"),
        ("t5", "optimizer.grad_accum_steps"),
        ("fc_mnist", "train_input.batch_size"),
    ],
)
def test_an_absurd_size_is_refused(model, key):
    with pytest.raises(UserError, match=f"{key} is 1000000000, but it should be (at most|less than)"):
        checked(model, with_value(read_yaml(params_file(model)), key.split("."), 10**9))


def test_every_ceiling_is_stated():
    rows = (ROOT / "docs/limits.md").read_text().splitlines()
    assert [
        key
        for key, ceiling in CEILINGS.items()
        if not any(f"`{key}`" in r and f"{ceiling:,}" in r for r in rows)
    ] == []
