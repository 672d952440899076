"""The openings from which a model writes its own calibration text. None of them is in a check text."""

import random
from dataclasses import replace
from typing import NamedTuple

from eval.data.chats import encode, shortened
from eval.data.documents import Chat
from eval.languages import ENGLISH
from export.calibration import library
from export.calibration.mix import Form, Kind
from runtime.tokenizer.tokenizer import Tokenizer

PASSAGE_TOKENS = 48  # of a passage, from which the model goes on
ANY_TOKEN = 0.4  # the share of prose that opens with a random token

TOPICS = (
    "the Roman Empire", "photosynthesis", "jazz", "the stock market", "volcanoes", "chess", "the French Revolution",
    "black holes", "vaccines", "football", "climate change", "the printing press", "sourdough bread",
    "machine learning", "Antarctica", "opera", "the human heart", "railways", "poetry", "electric cars",
    "ancient Egypt", "prime numbers", "whales", "the Olympic Games", "inflation", "Buddhism", "film making",
    "earthquakes", "the internet", "gardening", "the Second World War", "DNA", "architecture", "elections",
    "the Moon", "rock music", "Japan", "contract law", "video games", "rivers", "sleep", "the navy", "Shakespeare",
    "hurricanes", "databases", "baseball", "medieval castles", "television", "Brazil", "chemistry", "migration",
    "cricket", "painting", "aircraft", "India", "dinosaurs",
)  # fmt: skip

JOBS = (
    "sort a list", "parse a date", "read a CSV file", "reverse a string", "find the largest number", "count words",
    "search a tree", "download a page", "multiply matrices", "validate an email address", "merge two dictionaries",
    "cache results",
)  # fmt: skip

PROSE = (
    "The history of {topic}",
    "{Topic}\n\n",
    "In {year},",
    "Born in {year},",
    "{Topic}, according to a report published on",
    "Chapter {number}\n\n",
    "Abstract: We study {topic}",
    "I have been thinking about {topic}, and",
    '"What do you know about {topic}?" she',
    "The town was founded in {year} and",
    "Released in {year}, the",
    "During the {year} season,",
    "Critics of {topic} have",
    "Question {number}: ",
)

QUESTIONS = (
    "Explain {topic} in simple words.",
    "What should I know about {topic}?",
    "Write a short story about {topic}.",
    "List {number} facts about {topic}.",
    "Write an email to a colleague about {topic}.",
    "Why do people care about {topic}?",
    "Write a Python function to {job}.",
    "What is {year} divided by {number}? Show your work.",
    "Translate into French: I like reading about {topic}.",
    "Hi! Can you help me plan a talk on {topic}?",
)


def fill(forms: tuple[str, ...], rng: random.Random) -> str:
    topic, job = rng.choice(TOPICS), rng.choice(JOBS)
    words = {"topic": topic, "Topic": topic[0].upper() + topic[1:], "job": job}
    return rng.choice(forms).format(**words, year=rng.randint(1750, 2020), number=rng.randint(2, 12))


class Opening(NamedTuple):
    ids: list[int]
    is_chat: bool = False


class Openings:
    """Draws those of one kind of text, for samples of `length` tokens."""

    def __init__(self, kind: Kind, tokenizer: Tokenizer, length: int) -> None:
        self.kind, self.tokenizer, self.length = kind, tokenizer, length
        self.documents = library.documents(kind, tokenizer)

    def draw(self, rng: random.Random) -> Opening:
        tokenizer, (form, name) = self.tokenizer, self.kind
        if form is Form.ANSWERS:
            made_up = name == ENGLISH and rng.random() < 0.5
            question = fill(QUESTIONS, rng) if made_up else rng.choice(library.lists(name)["questions"])
            if not tokenizer.can_chat:
                return Opening(tokenizer.prefix + tokenizer.encode(f"{question}\n"))
            return self.asking(Chat([{"role": "user", "content": question}]))
        if form is Form.PROSE:
            if rng.random() < ANY_TOKEN:  # text can start anywhere, and its first token becomes the attention sink
                return Opening([*tokenizer.prefix, int(len(tokenizer) * rng.random() ** 3)])  # low ids are common
            return Opening(tokenizer.prefix + tokenizer.encode(fill(PROSE, rng)))
        document = rng.choice(self.documents)
        if isinstance(document, str):
            ids = tokenizer.encode(document)
            start = rng.randrange(max(1, len(ids) - PASSAGE_TOKENS))
            return Opening(tokenizer.prefix + ids[start : start + PASSAGE_TOKENS])
        answers = [at for at, message in enumerate(document.messages) if message["role"] == "assistant"]
        return self.asking(replace(document, messages=document.messages[: rng.choice(answers)]))

    def asking(self, chat: Chat) -> Opening:
        """Some templates alone would fill a sample. A prompt loses its middle, to leave half of it for the answer."""
        ids = encode(chat, self.tokenizer, ask=True)
        most = self.length // 2
        return Opening(ids if len(ids) <= most else shortened(ids, len(ids), most), is_chat=True)
