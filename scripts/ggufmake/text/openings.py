"""Beginnings for a model to continue. The two lists share none, and any stretch mixes subjects and scripts."""

from dataclasses import dataclass


class UserMessage(str):
    """A user's message, which goes through the chat template."""


@dataclass(frozen=True)
class Openings:
    seed: int
    texts: tuple[str, ...]


CALIBRATION = Openings(
    seed=1,
    texts=(
        "The history of the city begins with",
        UserMessage("Explain how vaccines train the immune system."),
        'def merge_intervals(intervals):\n    """',
        "日本の四季は、昔から人々の暮らしに",
        "She had not opened the letter, although",
        UserMessage("Write a JavaScript function that debounces another function, and explain it."),
        "Die Energiewende stellt viele Gemeinden vor",
        "Theorem. Every bounded sequence of real numbers",
        UserMessage("请介绍一下长江对中国经济的意义。"),
        "Shares fell sharply on Tuesday after",
        "#include <stdlib.h>\n\nstruct node {",
        UserMessage("A train covers 210 km in 2.5 hours. How long does it need for 350 km? Show your steps."),
        "La cocina de cada región refleja",
        "Abstract. We study the effect of",
        UserMessage("Write a short story about a lighthouse keeper who loses the key."),
        "В начале девятнадцатого века",
        "To replace the brake pads, first",
        "SELECT customers.name, SUM(",
        UserMessage("初めて東京を訪れる人に、三日間の旅程を提案してください。"),
        "The court held that the agreement",
        "Le conseil municipal a décidé hier",
        UserMessage("What are the arguments for and against a four-day working week?"),
        '{\n  "name": "weather-service",\n  "version":',
        "Honestly, I wasn't expecting much from this phone, but",
        "人工智能的发展可以追溯到",
        UserMessage("Draft a polite email that asks a supplier to correct an invoice."),
        "Ingredients:\n- 2 cups of",
        "use std::collections::HashMap;\n\nfn",
        UserMessage("¿Cuál es la diferencia entre el clima y el tiempo?"),
        "The patient, a 54-year-old man, presented with",
        "한국의 전통 가옥은",
        UserMessage("Compare TCP and UDP in a table, then say when to use each."),
        "In the second half, the visitors",
        "<!DOCTYPE html>\n<html lang=",
        "تعد اللغة العربية من",
        UserMessage("I can't sleep before exams. What could help?"),
        "The album was recorded in",
        "A floresta amazônica abriga",
        UserMessage("Solve 3x^2 - 12x + 9 = 0 and check the answer."),
        "#!/bin/bash\nset -euo pipefail\n",
        "Philosophers have long disagreed about whether",
        "भारत में मानसून का",
        UserMessage("Translate into French and German: The museum is closed on Mondays."),
        "| Year | Population | Change |\n|---|---|---|\n|",
        "Il Rinascimento nacque a Firenze",
        UserMessage("Write a poem about the first snow."),
        "Q: Why does my laptop fan keep running?\nA:",
        "public class OrderService {\n    private",
    ),
)

EVALUATION = Openings(
    seed=2,
    texts=(
        "The river rises in the mountains of",
        UserMessage("Why do we have seasons? Explain it to a teenager."),
        "import csv\nfrom pathlib import Path\n\n\ndef",
        "Nobody in the village remembered when",
        "江戸時代の商人たちは、",
        "Researchers announced on Friday that",
        UserMessage("Write a Python class for a bank account, with tests."),
        "Les premières bibliothèques publiques",
        "Born in 1887 to a family of",
        UserMessage("A shop cuts a price of $80 by 15%, then adds 8% tax. Work out the total."),
        "When choosing a mortgage, it helps to",
        "中国古代的造纸术",
        "In chemistry, a catalyst",
        UserMessage("Plan a week of cheap vegetarian dinners."),
        "package main\n\nimport (",
        "El aumento del turismo ha provocado",
        "The film received mixed reviews, with critics",
        UserMessage("健康的な朝食について、理由とともに教えてください。"),
        "Proof. Suppose, for a contradiction, that",
        "Dear neighbours,\n\nAs some of you know,",
        "Wer ein Musikinstrument lernen möchte,",
        UserMessage("Summarize the causes of the First World War."),
        "export async function fetchUser(",
        "The species is found in",
        "Изучение иностранных языков помогает",
        UserMessage("Tell a bedtime story about a fox who is afraid of the dark."),
        "Section 4. The tenant shall",
        "Last weekend we finally hiked",
        UserMessage("Quels conseils donneriez-vous pour un entretien d'embauche ?"),
        "template <typename T>\nclass",
        "서울의 대중교통은",
        UserMessage("What is the difference between a process and a thread?"),
    ),
)
