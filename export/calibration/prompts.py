"""The openings from which a model writes its own calibration text. None of them is in the check text."""

import random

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

CODE = (
    '"""Helpers to {job}."""\n\nimport',
    "// {Job}.\n#include <",
    "/** {Job}. */\nfunction",
    "# {Job}\ndef",
    "## How to {job}\n\n```",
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
    words = {"topic": topic, "Topic": topic[0].upper() + topic[1:], "job": job, "Job": job[0].upper() + job[1:]}
    return rng.choice(forms).format(**words, year=rng.randint(1750, 2020), number=rng.randint(2, 12))
