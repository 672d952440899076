import io
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tiny
from runtime import generate as cli
from runtime.checkpoint.load import load_model
from runtime.decoding.conversation import Conversation
from runtime.decoding.loop import Decoding, generate, stream
from runtime.decoding.sampling import Sampler, Sampling, pick
from runtime.engines.engine import Engine
from runtime.engines.pytorch.eager import EagerEngine

PLAIN = Decoding(speculate=False)


class Minimal(Engine):
    """Has only `run`, as a .pte's engine does, and keeps the width of each call."""

    def __init__(self, decoder, draft_cost=1.0):
        self.inner, self.context, self.draft_cost, self.calls = EagerEngine(decoder), decoder.context, draft_cost, []

    def run(self, tokens):
        self.calls.append(len(tokens))
        self.inner.rewind(self.position)
        return self.inner.feed(tokens)


class Reciter(Engine):
    """Goes through a given text, so that a test decides how much repeats."""

    context, draft_cost, cost = 4096, 0.15, 0.0

    def __init__(self, text):
        self.text = torch.tensor(text)

    def run(self, tokens):
        self.cost += 1 + self.draft_cost * (len(tokens) - 1) if self.position else 0
        return torch.eye(tiny.TOKENS)[self.text[self.position + 1 :][: len(tokens)]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tiny.write_checkpoint(tmp_path_factory.mktemp("plain")))


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder, 128)


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def type_in(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_greedy_text_is_that_of_transformers(tmp_path):
    model = load_model(str(tiny.write_checkpoint(tmp_path)), 64)
    prompt = [0, *model.tokenizer.encode("Once")]
    ours = list(generate(EagerEngine(model.decoder), model.tokenizer, prompt, 30))
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    theirs = reference.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)[0, len(prompt) :].tolist()
    assert ours == [token for token in theirs if token not in (1, 3)]
    assert len(ours) > 5 and tiny.margin(model.decoder, prompt, ours) > tiny.FLOAT_MARGIN


def test_a_padding_row_is_never_generated(checkpoint):
    model = load_model(checkpoint, 64)
    model.decoder.lm_head.weight[tiny.TOKENS :] *= 10
    assert model.decoder(torch.tensor([[0, 9]]))[0, -1].argmax() >= tiny.TOKENS
    assert max(generate(EagerEngine(model.decoder), model.tokenizer, [0, 9], 20)) < tiny.TOKENS


def test_streaming_never_splits_a_character(checkpoint):
    tokenizer = load_model(checkpoint, 64).tokenizer
    assert list(stream(tokenizer, tokenizer.encode("a"), tokenizer.encode("é€!"))) == ["é", "€", "!"]


def test_draws_follow_the_distribution():
    probabilities = torch.tensor([0.5, 0.0, 0.2, 0.3, 0.0])
    drawn = pick(probabilities.expand(20_000, -1), torch.rand(20_000, generator=torch.Generator().manual_seed(0)))
    assert torch.bincount(drawn, minlength=5) / len(drawn) == pytest.approx(probabilities, abs=0.015)
    assert not torch.isin(drawn, torch.tensor([1, 4])).any()


def test_a_bundle_says_on_the_emulator_what_its_checkpoint_says(echo_bundle, command):
    arguments = "--chat", "--prompt", tiny.ECHO_PROMPT, "--max-new-tokens", 6
    status, compiled, note = command(cli, echo_bundle, *arguments)
    assert (status, compiled) == command(cli, echo_bundle / "quantized", *arguments)[:2]
    assert compiled.strip() and "on the emulator" in note


def test_a_prompt_past_the_context_is_refused(checkpoint, command):
    status, _, error = command(cli, checkpoint, "--prompt", "x" * 40, "--max_seq_len", 16)
    assert status == 2 and "41 tokens" in error


def test_a_bundle_whose_tokenizer_was_changed_is_not_run(bundle, command, tmp_path):
    shutil.copytree(bundle[0], tmp_path / "copy")
    (tmp_path / "copy" / "quantized" / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    status, _, error = command(cli, tmp_path / "copy", "--prompt", "a")
    assert status == 2 and "chat_template.jinja is missing or is not the file" in error


def test_a_damaged_program_is_not_run(bundle, command, tmp_path):
    copy = shutil.copytree(bundle[0], tmp_path / "copy")
    (copy / "emulator.pte").write_bytes((copy / "emulator.pte").read_bytes()[:-9])
    status, _, error = command(cli, copy, "--prompt", "Hello")
    assert status == 2 and "not the file that was exported" in error


@given(seed=st.integers(0, 999), width=st.integers(2, 5), limit=st.integers(1, 12), stops=st.integers(2, 40))
def test_beam_search_is_that_of_transformers(model, reference, seed, width, limit, stops):
    prompt, tokenizer = tiny.random_tokens(1, 5, seed=seed), replace(model.tokenizer, stop_ids=tuple(range(stops)))
    options = {"max_new_tokens": limit, "num_beams": width, "eos_token_id": list(range(stops)), "pad_token_id": 0}
    theirs = [token for token in reference.generate(prompt, **options)[0, 5:].tolist() if token >= stops]
    for engine in (EagerEngine(model.decoder), Minimal(model.decoder)):
        assert list(generate(engine, tokenizer, prompt[0].tolist(), limit, Decoding(beams=width))) == theirs


def test_beam_search_is_that_of_transformers_when_a_token_has_no_row(folder, tmp_path, command):
    source, words = shutil.copytree(folder, tmp_path / "source"), tiny.byte_tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<image>"]})
    words.save_pretrained(source)
    reference = transformers.AutoModelForCausalLM.from_pretrained(source)
    for prompt in ("Once", "We go"):
        ids = words(prompt, return_tensors="pt").input_ids
        expected = reference.generate(ids, max_new_tokens=6, num_beams=3, pad_token_id=1)[0, ids.shape[1] :]
        text = command(cli, source, "--prompt", prompt, "--num_beams", 3, "--max_new_tokens", 6)[1]
        assert text == words.decode(expected, skip_special_tokens=True) + "\n"


@given(
    seed=st.integers(0, 999),
    temperature=st.floats(0.2, 3),
    top_k=st.none() | st.integers(1, 50),
    top_p=st.none() | st.floats(0.01, 0.99),
    penalty=st.just(1.0) | st.floats(0.5, 2),
)
def test_chances_are_those_of_transformers(seed, temperature, top_k, top_p, penalty):
    logits, prompt = 3 * torch.randn(1, 40, generator=torch.Generator().manual_seed(seed)), list(range(0, 40, 3))
    theirs = transformers.RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([prompt]), logits)
    theirs = transformers.TemperatureLogitsWarper(temperature)(None, theirs)
    theirs = transformers.TopKLogitsWarper(top_k)(None, theirs) if top_k else theirs
    theirs = transformers.TopPLogitsWarper(top_p)(None, theirs) if top_p else theirs
    sampler, counts = Sampler(Sampling(temperature, top_k, top_p, seed, penalty), prompt), torch.zeros(40)
    for _ in range(1000):
        sampler.seen = set(prompt)
        counts[sampler.choose(logits[0])] += 1
    expected = 1000 * theirs[0].softmax(-1)
    assert not counts[expected == 0].any() and ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


def test_a_penalised_greedy_text_is_that_of_transformers(model, reference):
    prompt, decoding = [0, *model.tokenizer.encode("Once")], Decoding(Sampling(repetition_penalty=1.5))
    theirs = reference.generate(torch.tensor([prompt]), max_new_tokens=30, repetition_penalty=1.5)[0, 5:].tolist()
    ours = list(generate(EagerEngine(model.decoder), model.tokenizer, prompt, 30, decoding))
    assert ours == [token for token in theirs if token not in (1, 3)]
    assert ours != list(generate(EagerEngine(model.decoder), model.tokenizer, prompt, 30))


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.15, seed=1), Sampling(0.3, top_k=2, seed=2)])
def test_speculation_changes_neither_the_text_nor_the_cache(model, sampling):
    tokenizer, saved, wasted = replace(model.tokenizer, stop_ids=(1,)), 0, 0
    for seed in range(4):
        prompt = tiny.random_tokens(3, seed=seed).tolist() * 9
        slow, fast = Minimal(model.decoder, 0.1), Minimal(model.decoder, 0.1)
        expected = list(generate(slow, tokenizer, prompt, 200, Decoding(sampling, speculate=False)))
        assert list(generate(fast, tokenizer, prompt, 200, Decoding(sampling))) == expected
        assert fast.held == slow.held and set(slow.calls[1:]) <= {1}
        saved, wasted = saved + len(slow.calls) - len(fast.calls), wasted + sum(fast.calls) - sum(slow.calls)
    assert saved > 0 and wasted > 0


@given(text=st.lists(st.sampled_from([5] * 30 + [6] * 8 + [1]), min_size=40, max_size=90), limit=st.integers(1, 90))
def test_drafts_respect_stop_tokens_and_the_limit(model, text, limit):
    engine = Reciter(text * 2 + [1] * 20)
    expected = (text[20:] + text + [1])[: (text[20:] + text + [1]).index(1)][:limit]
    assert list(generate(engine, model.tokenizer, text[:20], limit)) == expected
    assert engine.position == 20 + len(expected) - (len(expected) == limit)


def test_speculation_gains_on_an_edited_copy_and_costs_little_on_text_that_never_follows_through(model):
    def speedup(prompt, answer):
        engine = Reciter(prompt + answer + [1] * 20)
        assert list(generate(engine, model.tokenizer, prompt, 999)) == answer
        return len(answer) / engine.cost

    text = tiny.random_tokens(200).tolist()
    assert speedup(text, [9 if at % 50 == 49 else token for at, token in enumerate(text)]) > 2.5
    noise = (tiny.random_tokens(600) % 8 + 10).tolist()  # short phrases recur all the time, and predict nothing
    assert speedup(noise[:200], noise[200:]) > 0.98


def test_an_engine_on_which_drafts_do_not_pay_gets_none(model):
    engine = Minimal(model.decoder)
    assert len(list(generate(engine, model.tokenizer, [7, 8, 9] * 9, 60))) > 20
    assert set(engine.calls[1:]) == {1}


@pytest.mark.parametrize("stop", [1, 3])
def test_every_stop_token_ends_the_text(model, stop):
    assert list(generate(Reciter([0, 7, 8, stop, 9, 9]), model.tokenizer, [0], 5, PLAIN)) == [7, 8]


@pytest.mark.parametrize("decoding", [Decoding(Sampling(5.0)), Decoding(beams=3)])
def test_no_way_of_choosing_gives_a_padding_row(checkpoint, decoding):
    model = load_model(checkpoint, 64)
    model.decoder.lm_head.weight[tiny.TOKENS :] *= 10
    endless = replace(model.tokenizer, stop_ids=())
    assert max(generate(EagerEngine(model.decoder), endless, [0, 9], 20, decoding)) < tiny.TOKENS


@pytest.mark.parametrize("decoding", [PLAIN, Decoding(beams=2)])
def test_a_chat_reads_only_what_is_new_and_says_what_a_fresh_cache_says(model, decoding):
    talk, engine = Conversation(model.tokenizer, 128, chat=True, system="Hm"), Minimal(model.decoder)
    earlier = 0
    for text in ("Hi", "And?", "So"):
        prompt, engine.calls = talk.encode(text, talk.turns), []
        "".join(talk.reply(engine, text, 4, decoding))
        assert talk.answer == list(generate(EagerEngine(model.decoder), model.tokenizer, prompt, 4, decoding))
        assert engine.calls[0] <= len(prompt) - earlier
        earlier = len(prompt)
    assert [message["role"] for message in talk.turns] == ["user", "assistant"] * 3


def test_a_chat_from_stdin_goes_on_past_the_context_until_one_message_cannot_fit(folder, command, monkeypatch):
    type_in(monkeypatch, b"Hi\n\nMore\n" + b"x" * 60 + b"\n" + b"x" * 90)
    status, _, log = command(cli, folder, "--chat", "--max_new_tokens", 3, "--max_seq_len", 100)
    assert status == 2 and "but the context holds 100" in log and "turns dropped to make room: 2" in log
    assert log.count(" written in ") == 3 and log.count("were in the cache") == 2


def test_the_oldest_whole_turns_go_and_no_answer_is_cut_while_one_is_left(tmp_path):
    model = load_model(str(tiny.write_checkpoint(tmp_path, printable=True)), 200)
    talk, engine = Conversation(model.tokenizer, 200, chat=True, system="Be brief"), EagerEngine(model.decoder)
    words, turns, dropped = tiny.byte_tokenizer(), [], 0

    def prompt(first):
        messages = [{"role": "system", "content": "Be brief"}, *turns[2 * first :]]
        return words.apply_chat_template(messages, add_generation_prompt=True).input_ids

    for number, limit in enumerate([9] * 8 + [90, 9, 120, 9]):
        answer = "".join(talk.reply(engine, f"Turn {number}", limit))
        turns.append({"role": "user", "content": f"Turn {number}"})
        dropped += talk.dropped
        assert len(answer) == limit and list(engine.held) == prompt(dropped) + talk.answer[:-1]
        assert not talk.dropped or len(prompt(dropped - 1)) + limit > 150  # no more than frees a quarter besides
        turns.append({"role": "assistant", "content": answer})
    assert dropped > 8


@pytest.mark.parametrize("beams", [1, 2])
def test_a_full_context_stops_the_text_and_says_so(folder, command, beams):
    status, _, log = command(cli, folder, "--prompt", "Once", "--max_seq_len", 8, "--num_beams", beams)
    assert status == 0 and "5 tokens read and 4 written" in log and "The context is full" in log


def test_the_seed_decides_the_text(folder, command):
    texts = [command(cli, folder, "--prompt", "a", "--top-p", 0.9, "--seed", seed)[1] for seed in (1, 1, -2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--prompt"),
        (["--prompt", "a", "--temperature", "nan"], "--temperature"),
        (["--prompt", "a", "--top_k", 0], "--top_k"),
        (["--prompt", "a", "--top_p", 1.5], "--top_p"),
        (["--prompt", "a", "--top_k", 5, "--num_beams", 2], "--num_beams"),
        (["--prompt", "a", "--system", "b"], "--chat"),
        (["--prompt", "\udcff"], "UTF-8"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_loading(folder, command, flags, cause):
    status, out, error = command(cli, folder, *flags)
    assert (status, out) == (2, "") and cause in error and len(error.splitlines()) == 1
