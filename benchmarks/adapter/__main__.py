"""Whether a fine-tune's strict output format survives an export.

    python -m benchmarks.adapter train ADAPTER
    python -m export.llama --model ADAPTER -X -o OUT
    python -m benchmarks.adapter score OUT

The LoRA turns an order into one line of fixed form. It is scored on items, towns and phrasings that it never saw.
"""

import argparse
import random
import re

import torch

from runtime import defaults
from runtime.cli import terminal
from runtime.decoding.conversation import Conversation
from runtime.engines.runnable import Runnable

# Written by a model for this project. The last HELD_OUT of each list are not trained on.
ITEMS = "lamps chairs pencils bottles tables hammers plates towels boxes cables ropes candles spoons mirrors blankets"
TOWNS = "Paris Berlin Madrid Tokyo Dublin Cairo Sydney Boston Vienna Oslo Toronto Athens Lisbon Denver Prague"
PHRASINGS = (
    "Please send {count} {item} to {town}.",
    "Our {town} shop needs {count} {item}.",
    "Can you ship {item} to {town}? We want {count}.",
    "{count} {item}, delivery in {town}",
    "I am in {town} and would like to buy {count} {item}.",
    "Order for {town}: {item}, {count} pieces.",
    "Hello! Could we get {count} more {item} here in {town}, please?",
    "The {town} office has run out of {item}. Make it {count}.",
    "We'd love {count} of your {item}, sent to {town}.",
)
HELD_OUT = 3
ANSWER, FORM = "ORDER|{item}|{count}|{town}|END", re.compile(r"ORDER\|[a-z]+\|\d+\|[A-Z][a-z]+\|END")
STEPS, BATCH, CASES = 150, 16, 60


def cases(count, unseen):
    rng, part = random.Random(unseen), slice(-HELD_OUT, None) if unseen else slice(-HELD_OUT)
    for _ in range(count):
        order = {"item": rng.choice(ITEMS.split()[part]), "town": rng.choice(TOWNS.split()[part])}
        order["count"] = rng.randrange(2, 100)
        yield rng.choice(PHRASINGS[part]).format(**order), ANSWER.format(**order)


def train(base, folder):
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    device, words = "cuda" if torch.cuda.is_available() else "cpu", AutoTokenizer.from_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).to(device)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 5e-4)
    examples = cases(STEPS * BATCH, unseen=False)
    for _ in range(STEPS):
        tokens, labels = [], []
        for _ in range(BATCH):
            question, answer = next(examples)
            chat = [{"role": "user", "content": question}]
            prompt = words.encode(words.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
            tokens.append(torch.tensor(prompt + words.encode(answer + words.eos_token)))
            labels.append(tokens[-1].index_fill(0, torch.arange(len(prompt)), -100))
        pad = torch.nn.utils.rnn.pad_sequence
        model(pad(tokens, True).to(device), labels=pad(labels, True, -100).to(device)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


@torch.no_grad()
def score(source):
    model, in_form, right = Runnable(source), 0, 0
    with model.start() as engine:
        for question, expected in cases(CASES, unseen=True):
            answer = "".join(Conversation(model.tokenizer, model.context, chat=True).reply(engine, question, 32))
            in_form, right = in_form + bool(FORM.fullmatch(answer)), right + (answer == expected)
        print(f"Of {CASES} answers {engine.label}, {in_form} have the form, and {right} are right.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=("train", "score"))
    parser.add_argument("folder")
    parser.add_argument("--model", default=defaults.MODEL, help="to train")
    args = parser.parse_args()
    terminal.quiet()
    if args.job == "train":
        train(args.model, args.folder)
    else:
        score(args.folder)


if __name__ == "__main__":
    main()
