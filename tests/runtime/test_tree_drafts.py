import shutil
from itertools import product
from math import prod

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from export import api
from export.calibration.drafts import draft_table
from runtime.decoding.tree_drafts import TreeDrafter
from runtime.model.draft_table import DraftTable, likely_tokens
from runtime.system.errors import Refusal


@given(text=st.lists(st.integers(0, 3), min_size=1, max_size=40), width=st.integers(1, 12), depth=st.integers(0, 3))
def test_a_tree_is_the_likeliest_nodes_of_all(text, width, depth):
    drafter = TreeDrafter(DraftTable(), text)

    def chance(path):
        return prod(drafter.chances((*text, 0, *path[:at])[-3:]).get(token, 0) for at, token in enumerate(path))

    every = sorted(chance(path) for length in range(depth + 1) for path in product(range(4), repeat=length))
    tree, paths = drafter.draft(0, width, depth), [()]
    for token, parent in list(zip(*tree, strict=True))[1:]:
        paths.append((*paths[parent], token))
    assert list(map(chance, paths)) == pytest.approx([each for each in every[::-1] if each][:width])


def test_a_rejected_branch_is_learnt_from():
    drafter = TreeDrafter(DraftTable(), [1, 2, 1, 3])
    tree = drafter.draft(1, 3, 1)
    logits = torch.zeros(3, 20)
    logits[tree.child(0, 2), 17] = 9
    drafter.review(logits, [0])
    assert 17 in drafter.draft(2, 4, 1).tokens


def test_the_table_holds_what_the_model_predicts_after_a_phrase(checkpoint):
    model, text = api.load(checkpoint, 16), torch.tensor([[7, 8, 9]])
    seen, weights = draft_table(model, text.repeat(2, 1)).followers((7, 8, 9))
    top = tiny.transformers_logits(checkpoint, text)[0, -1, : tiny.TOKENS].topk(8)
    expected = dict(zip(top.indices.tolist(), (2 * (2 * top.values).softmax(-1)).tolist(), strict=True))
    likeliest = max(weights, key=weights.get)
    assert seen == 2 and weights[likeliest] == pytest.approx(expected[likeliest], abs=0.1)
    assert expected[likeliest] > 0.9 * max(expected.values())


def test_the_table_that_the_solvers_pass_gives_is_that_of_a_pass_of_its_own(checkpoint, monkeypatch):
    monkeypatch.setattr("export.precision.fast_dtype", lambda device: torch.float32)
    tables = [tiny.quantized(checkpoint, backend="xnnpack").drafts]
    monkeypatch.setattr("export.weights.fitting.Fitting.already_read", lambda *_: None)
    tables.append(tiny.quantized(checkpoint, backend="xnnpack").drafts)
    assert len(tables[0].rows) > 100 and (tables[0].rows == tables[1].rows).mean() > 0.99


@given(seed=st.integers(0, 99), vocabulary=st.integers(8, 3000))
def test_the_likeliest_tokens_are_those_of_a_full_ranking(seed, vocabulary):
    logits = torch.randperm(3 * vocabulary, generator=torch.Generator().manual_seed(seed)).view(3, -1).float()
    assert torch.equal(likely_tokens(logits)[0], logits.topk(8).indices)


def test_the_users_calibration_text_stays_out_of_the_table(checkpoint):
    model = api.load(checkpoint, 128)
    recipe = api.Recipe(effort="none", max_seq_len=128, calibration_prompt="QZXJ" * 2000)
    table, secret = api.quantize(model, recipe).drafts, tuple(model.tokenizer.encode("QZX"))
    assert len(table.rows) > 100 and len(secret) == 3 and table.followers(secret).seen == 0


@pytest.mark.parametrize("damage", ["cut short", "a token beyond the vocabulary"])
def test_a_damaged_table_is_refused(bundle, tmp_path, damage):
    path = shutil.copytree(bundle[0] / "quantized", tmp_path / "copy") / "drafts.npy"
    if damage == "cut short":
        path.write_bytes(path.read_bytes()[:-5])
    else:
        np.save(path, np.load(path) | 2**30)
    with pytest.raises(Refusal, match=r"drafts\.npy is damaged"):
        api.load(path.parent)
