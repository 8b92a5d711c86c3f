"""Texts on which a tokenizer that is nearly right gives itself away."""

import random

from ggufmake.llama.tokens import NORMAL
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.text import openings

PROBES = [
    "Hello world", " Hello world", "Hello  world ", "a", " ", "\n",
    "The quick brown fox, who wasn't tired, jumps; they'll say I'm SURE IT'S DONE, we've heard.",
    "camelCaseName XMLHttpRequest snake_case_name kebab-case HTTPServer2",
    "AIによって私達の暮らしはどのように変わりますか？",
    "USER: 東京タワーは333メートルです。\nASSISTANT: はい、そうです！",
    "ｶﾀｶﾅとカタカナ、ＡＢＣ１２３　全角の空白「括弧」…〜",
    "今天天气很好，我们去公园散步吧。", "안녕하세요, 오늘은 3월 15일입니다.",
    "Привет, мир! Сегодня 25 градусов.", "Γειά σου κόσμε", "مرحبا بالعالم ١٢٣", "שלום עולם", "नमस्ते दुनिया १२३",
    "สวัสดีชาวโลก", "Tiếng Việt có dấu", "naïve café Straße, ¿qué tal? l'été İstanbul", "cafe\u0301 か\u3099き\u3099",
    "1 12 123 1234 12345 123456 1234567 1234567890", "3.14159 1,000,000 -42 2024-01-15 10:30 0x1F v2.0 50%",
    "a1 b22 c333 4d 55ee x²  ½", "a  1   22\t333 \n4\n\n55", "   1", "price:  $100 (20€)",
    "a b  c   d    e        f" + " " * 30 + "g", "   leading and trailing   ", "\ta\t\tb \t c\t", "a\u00a0b\u2003c",
    "one\ntwo\n\nthree\n\n\n four \n \n  \n", "one\r\ntwo\r\n\r\nthree.\r\n  four\r", "end.\n\nNext!\n?\n",
    "def area(r):\n    if r <= 0:\n        return None  # no\n    return 3.14 * r**2\n",
    "for (int i = 0; i < n; ++i) {\n\tx[i] += y->z;\n}\n/* done */\n// end\n",
    '{"key": [1, 2.5, null], "url": "https://example.com/a/b?c=d&e=f#g"}',
    '<div class="a">x &amp; y</div>', "... --- === !!! ??? ``` ''' \"\"\" ___ ~~~ $+<=>^|", "wait...what?! (yes) [no]",
    "🙂 a🦙b 👍🏽 👨‍👩‍👧 🇯🇵 ✅ ❤️", "“quoted” ‘text’ — it’s ± 5 × 3 → ∞ ©",
]  # fmt: skip

# Short enough for a 7B model on a CPU, and with repeats that only working attention can predict.
LOGITS_TEXT = (
    "The lighthouse keeper, Marta Oyelaran, wrote 4817 in her log. Ships passed: red, green, blue, red, green, blue. "
    "def add(a, b): return a + b. At dawn the lighthouse keeper, Marta Oyelaran, wrote 4817 in her log."
)


def long_text() -> str:
    return "\n\n".join([LOGITS_TEXT, *openings.EVALUATION.texts])


def with_added_tokens(vocabulary: Vocabulary) -> list[str]:
    added = [token["content"] for number, token in vocabulary.added.items() if vocabulary.types[number] != NORMAL]
    sample = list(dict.fromkeys(added[:24] + added[-8:]))
    together = ["".join(added[start : start + 64]) for start in range(0, min(len(added), 2048), 64)]
    return [*together, *(f"{token}Hi{token} there {token}\n1" for token in sample)]


def from_vocabulary(vocabulary: Vocabulary, count: int = 400) -> list[str]:
    """Random runs of this model's own tokens. They find the merges that a wrong split would cut or allow."""
    chooser = random.Random(0)
    ordinary = sorted(set(vocabulary.known.values()) - set(vocabulary.added))
    glue = ["", "", "", " ", "  ", "\n", " \n", "1", "23", ".", "'s", "A"]
    texts = []
    for _ in range(count):
        pieces = vocabulary.tokenizer.decode_batch([[token] for token in chooser.choices(ordinary, k=6)])
        usable = [piece for piece in pieces if "\ufffd" not in piece and piece.replace("\n", "").isprintable()]
        texts.append("".join(piece + chooser.choice(glue) for piece in usable))
    return [text for text in texts if text]
