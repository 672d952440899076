from dataclasses import replace
from html.parser import HTMLParser

from export.report.page import write_report
from runtime.bundle import read_manifest


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_it_gives_the_figures_of_the_manifest_and_fetches_nothing(bundle):
    page, manifest = Page(bundle[0]), bundle[1]
    text, read = manifest["check"]["text"], manifest["target"]["traffic"]["kv_forward"]["read_total"]
    figures = [f"{text['kl']:.4f}", f"{text['reference_perplexity']:.2f}", f"{read / 1e6:.1f}"]
    figures += [f"{value:.4f}" for value in manifest["verification"]["kl"].values()]
    for fact in [
        "Checked and verified",
        "not run on a phone",
        "runtime.deploy OUT",
        *figures,
        *manifest["solved"]["stages"],
    ]:
        assert fact in page.text
    assert page.tags.count("i") == 2 + 5  # a bar for each layer, and for each 32 of 160 positions
    assert not {"src", "href"} & page.attributes and "script" not in page.tags


def test_what_a_model_writes_stays_text(bundle, tmp_path):
    manifest, markup = read_manifest(bundle[0]), '</div><script>alert(1)</script><img src="x">{{ 7 * 7 }}'
    answers = manifest.check.chat.answers
    answers[0] = replace(answers[0], text=markup, reference=markup)
    solved = replace(manifest.solved, origin=replace(manifest.solved.origin, name=markup))
    write_report(tmp_path, replace(manifest, source=markup, solved=solved))
    page = Page(tmp_path)
    assert page.text.count(markup) >= 3 and not {"script", "img"} & set(page.tags)


def test_the_verdict_says_what_was_not_done(bundle, tmp_path):
    manifest = read_manifest(bundle[0])
    for missing, reason in ((["verification"], "was not run"), (["verification", "target"], "No program")):
        write_report(tmp_path, replace(manifest, **dict.fromkeys(missing)))
        assert "Not verified" in Page(tmp_path).text and reason in Page(tmp_path).text
    write_report(tmp_path, replace(manifest, failure="The cause.", files={}))
    assert "Do not ship this. The cause." in Page(tmp_path).text and "runtime.deploy" not in Page(tmp_path).text


def test_a_checkpoint_that_is_lowered_again_keeps_its_models_name(bundle, tmp_path):
    manifest = read_manifest(bundle[0])
    write_report(tmp_path, replace(manifest, source="quantized"))
    assert f"<h1>{manifest.source}</h1>" in (tmp_path / "report.html").read_text()
