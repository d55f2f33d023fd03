import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric.pipeline.sentences import SentenceSplitter

seeded = settings(derandomize=True, deadline=None, max_examples=200)


def split(chunks):
    splitter = SentenceSplitter()
    return [sentence for chunk in chunks for sentence in splitter.feed(chunk)] + splitter.flush()


def chunkings(text):
    cuts = st.lists(st.integers(0, len(text))).map(lambda cuts: [0, *sorted(cuts), len(text)])
    return cuts.map(lambda cuts: [text[start:end] for start, end in itertools.pairwise(cuts)])


SPACED = [
    "Pi is 3.14, roughly.",
    "Really?!",
    'She said "stop."',
    "Ask Dr. Lee or J. S. Bach, e.g. at example.com.",
    "1. Boil the water.",
    "It was in 1999.",
    "So do I.",
    "It is 20°C.",
    "Well...",
    "**Done.**",
    "यह ठीक है।",
]
UNSPACED = ["你好，世界。", "圆周率是3.14吗？", "「行こう！」", "円周率は３．１４です．", "そうですか。"]


@seeded
@given(st.data())
def test_known_sentences_come_back_however_the_text_is_chunked(data):
    spaced = st.tuples(st.sampled_from(SPACED), st.sampled_from([" ", "  ", "\n", "\r\n\r\n"]))
    unspaced = st.tuples(st.sampled_from(UNSPACED), st.just(" "))
    written = data.draw(st.lists(spaced | unspaced))
    chunks = data.draw(chunkings("".join(sentence + space for sentence, space in written)))
    assert [sentence.text for sentence in split(chunks)] == [sentence for sentence, _ in written]


@seeded
@given(st.data())
def test_chinese_and_japanese_need_no_space(data):
    written = data.draw(st.lists(st.sampled_from(UNSPACED)))
    assert [sentence.text for sentence in split(data.draw(chunkings("".join(written))))] == written


@seeded
@given(st.data())
def test_any_text_splits_the_same_in_any_chunks_and_loses_nothing(data):
    text = data.draw(st.text('aDr13. \n\r!?"。！」．好\u2028') | st.text())
    sentences = split(data.draw(chunkings(text)))
    assert sentences == split([text])
    assert "".join(gap + words for gap, words in sentences) == text.rstrip()
    assert all(words and words == words.strip() for _, words in sentences)


@pytest.mark.parametrize(
    ("text", "sentence"),
    [("Hello. W", "Hello."), ("好。再", "好。"), ("好吗?好", "好吗?"), ("A heading\n", "A heading")],
)
def test_a_sentence_is_given_up_before_the_text_ends(text, sentence):
    assert [whole.text for whole in SentenceSplitter().feed(text)] == [sentence]
